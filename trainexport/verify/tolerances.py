"""Every tolerance of the check. docs/checking.md lists the same figures, and a test keeps the two equal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerances:
    """Each tensor is judged alone, by the norm of its error."""

    relative: float = 5e-4
    """Of the tensor's norm or, for what an update writes, of how far it moved: a twentieth of a 1% error."""

    gradient_floor: float = 1e-6
    """Of the norm of all gradients together. Some gradients are rounding noise and nothing else."""

    value_floor: float = 1e-8
    """For each element of a loss, an output or a buffer, which may be zero but for rounding."""

    last_bits: float = 4
    """For what an update writes: this many times the precision of its dtype, of its own norm."""

    float64_floors: float = 1e-4
    """What is left of the two floors when both sides run in float64."""

    own_rounding: float = 4
    """A side that cannot run in float64 may be off by this many times the reference's own rounding error."""

    own_rounding_scale: float = 6e-3
    """Rounding points in no particular direction. So even then, a tensor's scale may be off by this share at most,
    unless the reference's own scale is off too."""

    pure_noise: float = 32
    """Takes the place of ``own_rounding`` for a tensor that is only rounding error in the reference too."""

    nudge: float = 1e-2
    """The most that a weight moves, as a share of itself, to take both sides away from a near tie."""

    nudges: int = 5
    """A difference that is still there after this many nudges is an error."""


TOLERANCES = Tolerances()
