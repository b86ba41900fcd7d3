"""What the user's code has asked of CUDA during one attempt at a build, and what it was told."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType

import torch

from trainexport._torch import cuda_autocast, cuda_functions
from trainexport.capture.cuda import decorators
from trainexport.capture.source_lines import Line
from trainexport.errors import BuildError

_CURRENT: contextvars.ContextVar["CudaUses | None"] = contextvars.ContextVar("cuda_uses", default=None)
_SCALER = (
    'The GradScaler is for "cuda" and is disabled, as torch leaves every such scaler on a machine without a GPU, so '
    '{loss}. Make it with torch.amp.GradScaler("cpu", ...), enabled or not: the artifact then does the same on any '
    "device."
)


@dataclass
class CudaUses:
    """The record of one attempt.

    Attributes:
        is_for_cuda: Whether the tensors were there, or the code has named a CUDA device or enabled a CUDA region.
        answer: What ``is_cuda`` gives the user's code. Unless it is set beforehand, the first question settles it.
        asked_at: The line of that question.
    """

    is_for_cuda: bool = False
    answer: bool | None = None
    asked_at: Line | None = None
    _unknown_regions: dict[Line, None] = field(default_factory=dict)
    _has_float16: bool = False
    _has_disabled_scaler: bool = False

    def is_cuda(self, line: Line) -> bool:
        self.asked_at = self.asked_at or line
        if self.answer is None:
            self.answer = self.is_for_cuda
        return self.answer

    def was_to_be_enabled(self, decorated: Callable[..., object] | None, opener: FrameType) -> bool:
        if decorated and (enabled := decorators.is_written_as_enabled(decorated)) is not None:
            return enabled
        code = decorators.code_of(decorated)
        line = Line(code.co_filename, code.co_firstlineno) if code else Line(opener.f_code.co_filename, opener.f_lineno)
        self._unknown_regions[line] = None
        return False

    def note_region(self, dtype: torch.dtype, names_cuda: bool) -> None:
        self.is_for_cuda |= names_cuda
        self._has_float16 |= dtype is torch.float16

    def note_disabled_scaler(self) -> None:
        self._has_disabled_scaler = True

    def require_loss_scaling(self) -> None:
        if self._has_disabled_scaler and self._has_float16:
            raise BuildError(_SCALER.format(loss="small float16 gradients would turn to zero"))

    def warnings(self) -> list[str]:
        found = [
            f"The CUDA autocast region{line} was made before the build on a machine without a GPU, where torch "
            "disables it, so the artifact has autocast off there. To have it on, or to be rid of this warning, make "
            "the region where it is used: `with torch.autocast(...):`."
            for line in self._unknown_regions
        ]
        if self._has_disabled_scaler:
            found.append(_SCALER.format(loss="the artifact neither scales the loss nor skips a step that overflows"))
        return found


def current() -> CudaUses:
    """Outside a build, a record that nobody reads."""
    return _CURRENT.get() or CudaUses()


def in_place_of(device: object) -> object:
    """The CPU for a CUDA device, in any of its spellings. Any other value is returned as it is."""
    is_cuda = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"
    if not is_cuda and type(device) is not int:
        return device
    if device != -1:  # the get_device() of a CPU tensor
        current().is_for_cuda = True
    return torch.device("cpu")


@contextlib.contextmanager
def recorded_in(uses: CudaUses) -> Iterator[None]:
    """A context in which CUDA's autocast and the functions of ``torch.cuda`` need no GPU."""
    with (
        cuda_autocast.shared_with_the_cpu(uses),
        cuda_functions.needing_no_gpu(in_place_of),
        cuda_functions.with_plain_attention(),
        cuda_functions.watching_scalers(uses.note_disabled_scaler),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(_CURRENT.reset, _CURRENT.set(uses))
        yield
