"""What it means for two tensors to match."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from trainexport.verify.norms import computable, gap, is_inexact, norm, overall_norm
from trainexport.verify.sides import Call, Port, Values, with_role
from trainexport.verify.tolerances import TOLERANCES

_PRECISION = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "complex64": 2.0**-23}
_FLOAT64_PRECISION = 2.0**-52
# The roles that are compared, in the order in which a step computes them, and what a message calls their tensors.
_NAMES = {
    "loss": "the {}",
    "output": "the {}",
    "pending": "the new value of {!r}",
    "gradient": "the gradient of {!r}",
    "metric": "the result's {}",
    "state": "{!r} after the update",
}


@dataclass(frozen=True)
class Difference:
    """``allowed`` is the error that would have passed. No rounding could explain a ``certain`` difference."""

    port: Port
    problem: str
    allowed: float = 0.0
    certain: bool = False

    def __str__(self) -> str:
        role, key = self.port
        return f"{_NAMES[role].format(key)} {self.problem}"


def gradient_allowance(gradient: np.ndarray, overall: float) -> float:
    """The norm of the error that a gradient may have, given the ``overall`` norm of all gradients."""
    floor = TOLERANCES.gradient_floor * overall
    return TOLERANCES.relative * norm(gradient) + floor * _floor_share(gradient)


def _floor_share(array: np.ndarray) -> float:
    return 1.0 if array.dtype.name in _PRECISION else TOLERANCES.float64_floors


def value_floor(value: np.ndarray) -> float:
    """The norm of the error that a value may have if it is zero but for rounding."""
    return TOLERANCES.value_floor * math.sqrt(value.size) * _floor_share(value)


def _value_allowance(value: np.ndarray) -> float:
    return TOLERANCES.relative * norm(value) + value_floor(value)


def _update_allowance(new: np.ndarray, old: np.ndarray) -> float:
    last_bits = TOLERANCES.last_bits * _PRECISION.get(new.dtype.name, _FLOAT64_PRECISION)
    underflow = float(np.finfo(computable(new).dtype).tiny) * math.sqrt(new.size)
    return TOLERANCES.relative * norm(gap(new, old)) + last_bits * max(norm(new), norm(old)) + underflow


class Judge:
    """Compares results with the ``expected`` ones, which a reference gave for the ``call``."""

    def __init__(self, call: Call, expected: Values, trained: Collection[str]) -> None:
        self.expected, self._start = expected, call.state
        self._buffers = with_role(call.given | expected, "pending").keys() - set(trained)
        self._roles = _NAMES.keys() - ({"gradient", "pending"} if call.entry == "step" else set())
        self._overall = overall_norm(expected)

    def _allowance(self, port: Port, expected: np.ndarray) -> float:
        role, key = port
        if role == "gradient":
            return gradient_allowance(expected, self._overall)
        if role == "state" and key not in self._buffers:
            return _update_allowance(expected, self._start[key])
        return _value_allowance(expected)

    def _compare(self, port: Port, found: np.ndarray, expected: np.ndarray, slack: float) -> Difference | None:
        if found.shape != expected.shape:
            return Difference(port, f"has shape {list(found.shape)}, and should have {list(expected.shape)}")
        if not is_inexact(expected):
            return None if np.array_equal(found, expected) else Difference(port, "is not the same")
        error = gap(found, expected)
        odd = ~np.isfinite(error)
        if odd.any() and not np.array_equal(computable(found)[odd], computable(expected)[odd], equal_nan=True):
            return Difference(port, "has NaN or an infinity on one side only", certain=True)
        if (size := norm(error)) == 0 or size <= (allowed := self._allowance(port, expected) + slack):
            return None
        return Difference(port, f"is off by {size:.3g}, where rounding allows {allowed:.3g}", allowed)

    def differences(self, found: Values, slack: Mapping[Port, float] | None = None) -> list[Difference]:
        """Earliest first. State that a side leaves out is unchanged, and a gradient must be on both sides."""
        listed = []
        for port in self.expected | found:
            role, key = port
            if role not in self._roles:
                continue
            unchanged = self._start.get(key) if role in ("pending", "state") else None
            own, wanted = found.get(port, unchanged), self.expected.get(port, unchanged)
            if role == "state" and port not in self.expected:
                continue  # the reference has no opinion, as eager has none of a rate that the check has set
            if own is not None and wanted is not None:
                listed.append(self._compare(port, own, wanted, slack.get(port, 0.0) if slack else 0.0))
            elif role in ("gradient", "pending", "state"):
                listed.append(Difference(port, "is missing" if own is None else "should not exist", certain=True))
        return sorted(filter(None, listed), key=lambda each: list(_NAMES).index(each.port[0]))

    def is_rounding(self, difference: Difference, found: Values, exact: Values) -> bool:
        """Whether the tensor is about as near to the ``exact`` float64 result as the reference's own is."""
        port = difference.port
        comparable = (port in each and each[port].shape == self.expected[port].shape for each in (found, exact))
        if difference.certain or not all(comparable):
            return False
        if not is_inexact(exact[port]):
            return np.array_equal(found[port], exact[port])
        error, own_error = gap(found[port], exact[port]), gap(self.expected[port], exact[port])
        signal = gap(exact[port], self._start[port[1]]) if port[0] == "state" else exact[port]
        if norm(own_error) > norm(signal):
            return norm(error) <= difference.allowed + TOLERANCES.pure_noise * norm(own_error)
        if norm(error) > difference.allowed + TOLERANCES.own_rounding * norm(own_error):
            return False
        own_scale_error = max(_along(own_error, signal), norm(own_error) / math.sqrt(signal.size))
        allowed = max(TOLERANCES.own_rounding_scale * norm(signal), TOLERANCES.own_rounding * own_scale_error)
        return _along(error, signal) <= difference.allowed + allowed


def _along(error: np.ndarray, signal: np.ndarray) -> float:
    """The part of an error that is a multiple of the signal."""
    finite = np.isfinite(error) & np.isfinite(signal)
    return abs(np.vdot(signal[finite], error[finite])) / norm(signal) if norm(signal) else 0.0
