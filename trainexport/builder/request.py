"""What one build was asked for, as the capture of training and of evaluation both read it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from trainexport.artifact.signature import Signature
from trainexport.capture import failures, shapes
from trainexport.capture.encode import Constants
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.programs import signs
from trainexport.capture.programs.modules import STATIC_NOTE
from trainexport.capture.sources import Source
from trainexport.capture.trace import Traced, trace
from trainexport.errors import BuildError, first_line
from trainexport.recipe.options import Options


@dataclass(frozen=True)
class BuildRequest:
    """What is being built.

    Attributes:
        axes: The inputs' dynamic axes.
        flexible: Whether we chose those axes ourselves, so that they may turn static if the model needs that.
        reference: The live model to check against, if it is not the source itself.
    """

    source: Source
    model_call: ModelCall
    axes: shapes.Axes
    flexible: bool
    reference: Model | None
    options: Options

    @property
    def checked_call(self) -> ModelCall:
        """What eager runs: the reference if there is one, and otherwise the source itself."""
        return replace(self.model_call, model=self.reference or self.model_call.model)

    @property
    def is_bare_program(self) -> bool:
        """Whether there is only a program to check against, and no live model."""
        return self.source.program is not None and self.reference is None

    @property
    def differentiable(self) -> Collection[str]:
        """The inputs that get a gradient. Only a stage has any."""
        return self.model_call.batch.differentiable if self.model_call.is_stage else ()

    def unverifiable(self, signature: Signature) -> dict[str, str]:
        """The dimensions at whose size 1 a bare program may be as wrong as its graph."""
        if not (self.is_bare_program and signs.branches_on_batch_size(self.model_call.model.module)):
            return {}
        note = (
            "The model branches on its batch size, and the program lacks that path. Build with reference= to check it."
        )
        return {
            size: note for tensor in signature.tensors.values() for size in tensor.shape[:1] if isinstance(size, str)
        }

    def traced(
        self, constants: Constants, trained: Collection[str] | None, tangents: Collection[str] = ()
    ) -> tuple[Traced, str]:
        """The trace, and if its shapes are static, why. The arguments are those of ``capture.trace.trace``."""
        tensors = self.model_call.batch.tensors

        def traced_with(axes: shapes.Axes) -> Traced:
            return trace(self.model_call, axes, constants, trained, self.differentiable, tangents)

        try:
            traced = traced_with(self.axes)
            if self.flexible and not traced.signature.dims and len(self.axes) > 1:
                traced = traced_with(shapes.batch_axes(tensors, tied=False))  # one input may only look like a batch
        except BuildError as error:
            if not (self.flexible and self.axes):
                raise
            why = failures.without_paths(first_line(error.__cause__ or error))
            return traced_with({}), f"The model could only be traced at the example's batch size ({why})."
        if traced.signature.dims or not any(tensor.dim() for tensor in tensors.values()):
            return traced, ""
        if self.source.program is not None:
            return traced, STATIC_NOTE
        pinned = (
            "The model pins its batch size to the example's, as a Python loop over the rows, a fixed reshape or len(x) "
            "does. x.shape[0] does not."
        )
        return traced, pinned if self.flexible else ""
