"""What it means for two tensors to match."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from trainexport.builder.capture.encode import Port

RELATIVE = 5e-4  # a twentieth of the 1% error that the check must catch
_WORDS = {"loss": "the {}", "output": "the {}", "gradient": "the gradient of {!r}", "pending": "the new value of {!r}"}


def norm(tensor: Tensor) -> float:
    """Over the finite entries."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    found = float(
        torch.linalg.vector_norm(tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.double())
    )
    return found if found < float("inf") else float(torch.linalg.vector_norm(tensor.double().nan_to_num(0.0, 0.0, 0.0)))


def difference(found: Tensor, expected: Tensor, allowed: float, scale: float) -> str | None:
    """How two tensors differ, if by more than ``allowed``. Integers must be equal, and so must NaNs and infinities."""
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)}, and eager's has {list(expected.shape)}"
    if not (expected.is_floating_point() or expected.is_complex()):
        return None if torch.equal(found.to(expected.dtype), expected) else "differs from eager's"
    gap = found - expected
    if (
        not gap.sum().isfinite()
        and not (gap.isfinite() | (found == expected) | (found.isnan() & expected.isnan())).all()
    ):
        return "is finite where eager's is not, or the reverse"
    error = norm(gap)
    return None if error <= allowed else f"differs from eager's by {error:.3g}, where its norm is {scale:.3g}"


def first_mismatch(found: Mapping[Port, Tensor], expected: Mapping[Port, Tensor], precise: bool = False) -> str | None:
    """The first tensor that differs, in words. A gradient that one side lacks counts as a mismatch.

    Some gradients are pure rounding noise, so each has a floor that is tied to the norm of them all.
    """
    norms = {port: norm(tensor) for port, tensor in expected.items()}
    overall = sum(size**2 for (role, _), size in norms.items() if role == "gradient") ** 0.5
    noise = 1e-10 if precise else 5e-7
    for port in _in_order({**expected, **found}):
        role, key = port
        name = _WORDS[role].format(key)
        if port not in found or port not in expected:
            return f"{name} exists only in {'eager' if port in expected else 'the graph'}"
        allowed = RELATIVE * norms[port] + noise * (overall if role == "gradient" else 1e-2)
        if problem := difference(found[port], expected[port], allowed, norms[port]):
            return f"{name} {problem}"
    return None


def _in_order(ports: Iterable[Port]) -> list[Port]:
    return sorted(ports, key=lambda port: list(_WORDS).index(port[0]))
