"""Finding values of the state's scalars at which conditions hold, by trying many at once.

A side of a branch for which no values are found is not traced, and becomes a guard. So a miss here can cause a
refusal, but never a wrong result.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import reading
from trainexport.capture.decisions.terms import Term

Condition = tuple[Term, bool]  # a term, and whether it must be true or false
Samples = dict[str, Tensor]  # vectors of one length, by key

_EVERY_COUNT_TO = 2**14
_ENDLESS = 1e8  # a counter that gets this far is taken to have no end


@dataclass(frozen=True)
class Range:
    """The values that a scalar may have. ``usual`` is one that it is known to take."""

    low: float
    high: float
    whole: bool
    usual: float

    @classmethod
    def only(cls, value: float) -> "Range":
        return cls(value, value, float(value).is_integer(), value)

    @classmethod
    def anything(cls, dtype: torch.dtype, usual: float = 0) -> "Range":
        if dtype == torch.bool:
            return cls(0, 1, True, usual)
        return cls(-math.inf, math.inf, not dtype.is_floating_point, usual)

    @classmethod
    def of(cls, values: np.ndarray) -> "Range":
        """Rounded outwards, so that a range can grow only a few times."""
        values = np.nan_to_num(values.astype(np.float64), posinf=math.inf, neginf=-math.inf)
        low, high, usual = float(values.min()), float(values.max()), float(values[0])
        if bool((values == values.round()).all()):
            return cls(low if low > -_ENDLESS else -math.inf, high if high < _ENDLESS else math.inf, True, usual)
        return cls(0 if low >= 0 else -math.inf, math.inf, False, usual)

    def union(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high), self.whole and other.whole, self.usual)


@functools.cache
def _distances(whole: bool) -> Tensor:
    """Small ones first, as the first sample that fits becomes the state that a path is checked from."""
    if not whole:
        return torch.cat([torch.logspace(0, -9, 900, dtype=torch.float64), torch.logspace(0, 6, 600).double()])
    round_numbers = [lead * 10**power for power in range(2, 8) for lead in range(100, 1000)]
    round_numbers += [lead * 2**power for power in range(10, 26) for lead in range(16, 32)]
    near = torch.tensor(sorted(round_numbers)).unsqueeze(1) + torch.arange(-2, 3)
    return torch.cat([torch.arange(_EVERY_COUNT_TO), near.flatten()]).double()


def _candidates(allowed: Range, literals: Collection[float]) -> Tensor:
    distances, usual = _distances(allowed.whole), allowed.usual
    steps = (-2, -1, 0, 1, 2) if allowed.whole else (0,)
    near = [each * times + step for each in sorted(literals) for times in (1, 2) for step in steps]
    first, last = (torch.tensor(each, dtype=torch.float64) for each in ([usual], [0, allowed.low, *near]))
    if allowed.whole:
        found = torch.cat([first, usual + distances, last.round(), distances, -distances])
        found = found[found.isfinite()]
    else:
        found = torch.cat([first, distances, last[last.isfinite()], -distances])
    found = found[(found >= allowed.low) & (found <= allowed.high)]
    return found if len(found) else first


def _where(samples: Samples, conditions: Sequence[Condition]) -> Samples:
    known: dict[Term, Tensor] = {}
    kept = torch.ones(len(next(iter(samples.values()))), dtype=torch.bool)
    for term, wanted in conditions:
        kept &= term.evaluate(samples, known).bool() == wanted
    return {key: values[kept] for key, values in samples.items()}


def _paired(columns: Samples) -> Samples:
    """Scalars that move in step, and then scalars that are unrelated, with small values the likeliest."""
    count, generator = 2 * _EVERY_COUNT_TO, torch.Generator().manual_seed(0)
    found = {}
    for key, values in columns.items():
        in_step = torch.arange(count).clamp(max=len(values) - 1)
        at_random = (len(values) ** torch.rand(count, generator=generator)).long() - 1
        anywhere = torch.randint(len(values), (count,), generator=generator)
        found[key] = values[torch.cat([in_step, at_random, anywhere])]
    return found


def solve(keys: Collection[str], conditions: Sequence[Condition], ranges: Mapping[str, Range]) -> Samples | None:
    """Values for the scalars ``keys``, and for all that conditions tie to them. None if none were found."""
    tied, relevant = set(keys), list[Condition]()
    while more := [each for each in conditions if each not in relevant and tied & (each[0].variables or set())]:
        relevant += more
        tied.update(key for term, _ in more for key in term.variables or ())
    literals = {each for term, _ in relevant for each in term.literals() if math.isfinite(each)}
    with reading.untraced():
        found: Samples = {}
        for key in sorted(tied):
            own = [each for each in relevant if each[0].variables == {key}]
            found |= _where({key: _candidates(ranges[key], literals)}, own)
            if not len(found[key]):
                return None
        if len(found) > 1:
            found = _where(_paired(found), relevant)
        return found if all(map(len, found.values())) else None


def values_of(term: Term, conditions: Sequence[Condition], ranges: Mapping[str, Range]) -> np.ndarray:
    """Values that a term of scalars takes where the conditions hold."""
    samples = solve(term.variables or (), conditions, ranges)
    if samples is None:
        samples = solve(term.variables or (), (), ranges) or {}
    with reading.untraced():
        found = term.evaluate(samples)
        return (found.double() if found.is_floating_point() else found).numpy()
