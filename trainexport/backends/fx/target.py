"""What the passes need to know about the machine, as plain data, so that they run without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """The machine that a graph is lowered for."""

    device_type: str = "cpu"
    threads: int = 1
    onednn: bool = False
    """Whether large matrix products are faster on oneDNN than on the BLAS."""
    strided_state: frozenset[str] = frozenset()
    """The keys of the state that is not contiguous."""
    has_onednn: bool = False
    capability: tuple[int, int] = (0, 0)
    """A GPU's compute capability."""
    has_cudnn: bool = False
    has_flash_attention: bool = False
    host_state: frozenset[str] = frozenset()
    """The keys of the state that stays on the host while the rest is on a GPU."""
    own_masks: bool = False
    """Whether an attention kernel may draw its own dropout masks, which are not those of the other backends."""
    waits_for_host: bool = True
    """Whether a step on a GPU may read its flags on the host before it writes. One in a CUDA graph may not."""


PLAIN_CPU = Target()  # the same on every machine, so estimates use it
