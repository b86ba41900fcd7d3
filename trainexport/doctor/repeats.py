"""Whether two runs that should be the same are the same, bit for bit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainexport.doctor.contender import Contender
from trainexport.doctor.plan import Failed
from trainexport.runtime.trainer import Trainer

STEPS = 3
_REPEATS = 5


@dataclass(frozen=True)
class Run:
    """The losses of a few steps, and the state after them."""

    losses: list[float]
    state: bytes


def run_of(contender: Contender, trainer: Trainer) -> Run:
    losses = [float(trainer.step(*contender.batch(number)).loss) for number in range(STEPS)]
    return Run(losses, contender.snapshot(trainer))


def require_same(contender: Contender, expected: Run, again: Callable[[], Run]) -> str:
    """Raises Failed unless ``again`` gives the expected run.

    Some GPU kernels add in no fixed order. Rounding is excused only there, and only if ``again`` differs from itself.
    """
    if (found := again()) == expected:
        return f"{STEPS} steps are the same, bit for bit"
    if contender.device != "cpu" and any(again() != found for _ in range(_REPEATS)):
        pairs = zip(found.losses, expected.losses, strict=True)
        if all(math.isclose(*pair, rel_tol=contender.case.tolerance / 100) for pair in pairs):
            return f"{STEPS} steps are the same but for rounding, as this GPU's kernels do not repeat bit for bit"
    if found.losses == expected.losses:
        raise Failed(f"the state after {STEPS} steps is not the same, though their losses are")
    raise Failed(f"the losses are {found.losses}, and should be {expected.losses}")
