"""Guards that raise at once."""

from torch import Tensor

from trainexport.backends.fx.passes import raise_early
from trainexport.errors import Fault
from trainexport.execution.operators import implements

_FEW = 256  # below this many entries, Python scans a list faster than torch starts a reduction


@implements(raise_early.CHECK_INDEX)
def check_index(index: Tensor, low: int, high: int, number: int, ignore: int | None = None) -> None:
    if index.ndim == 1 and 0 < index.numel() <= _FEW:
        entries = index.tolist()
        if low <= min(entries) and max(entries) < high:
            return
    array = index.numpy()
    outside = (array < low) | (array >= high)
    if (outside if ignore is None else outside & (array != ignore)).any():
        raise Fault(number)


@implements(raise_early.REQUIRE)
def require(passed: Tensor, number: int) -> None:
    if not passed:
        raise Fault(number)
