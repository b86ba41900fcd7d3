"""Capturing code that may be written for CUDA, and choosing its side of a branch on ``is_cuda``."""

from collections.abc import Callable

from trainexport._torch import dispatch
from trainexport.artifact.manifest import Recipe, Verification
from trainexport.builder.draft import ArtifactDraft
from trainexport.capture import failures
from trainexport.capture.cuda.uses import CudaUses, recorded_in
from trainexport.errors import BuildError

Captured = tuple[ArtifactDraft, Recipe, Verification]


def _attempt(capture: Callable[[], Captured], uses: CudaUses) -> Captured | BuildError:
    """It returns the refusal only if the other side of a branch might not meet it."""
    try:
        with recorded_in(uses):
            found = capture()
    except BuildError as error:
        uses.require_loss_scaling()  # its lack may be why the check failed
        if uses.asked_at is None:
            raise
        return error
    uses.require_loss_scaling()
    found[0].warnings += uses.warnings()
    return found


def _warning(found: Captured, uses: CudaUses, reason: str) -> Captured:
    side = "CUDA's" if uses.answer else "the CPU's"
    found[0].warnings.append(
        f"The code asks whether a tensor is on CUDA{uses.asked_at}, and the artifact takes {side} side on every "
        f"device. {reason}"
    )
    return found


def capture_for_its_device(capture: Callable[[], Captured], given: object) -> Captured:
    """Run ``capture``, and once more if ``is_cuda`` should have had the other answer.

    ``given`` holds the model's tensors and the example's, on the devices where the user has them.
    """
    uses = CudaUses(is_for_cuda=any(tensor.is_cuda for tensor in dispatch.tensors_in(given)))
    first = _attempt(capture, uses)
    if not isinstance(first, BuildError):
        if uses.asked_at is None or uses.answer:
            return first
        if not uses.is_for_cuda:
            return _warning(first, uses, "For CUDA's side, name the device in the code, as in `x = x.cuda()`.")
    other = CudaUses(uses.is_for_cuda, not uses.answer, uses.asked_at)
    second = _attempt(capture, other)
    on_cuda, on_cpu = (first, second) if uses.answer else (second, first)
    cuda_uses, cpu_uses = (uses, other) if uses.answer else (other, uses)
    if not isinstance(on_cuda, BuildError):
        cause = on_cpu.__cause__ if isinstance(on_cpu, BuildError) else None
        if cuda_uses.is_for_cuda or (isinstance(cause, Exception) and failures.eager_would_raise(cause)):
            return on_cuda
        return _warning(on_cuda, cuda_uses, f"The CPU's side was refused: {on_cpu}")
    if not isinstance(on_cpu, BuildError):
        return _warning(on_cpu, cpu_uses, f"CUDA's side was refused: {on_cuda}")
    if str(on_cuda) == str(on_cpu):
        raise on_cuda
    raise BuildError(
        f"Neither side of the test for CUDA{uses.asked_at} can be built.\nCUDA's: {on_cuda}\nThe CPU's: {on_cpu}"
    ) from on_cuda
