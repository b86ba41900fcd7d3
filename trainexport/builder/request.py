"""What one build was asked for, as the capture of training and of evaluation both read it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from trainexport.artifact.signature import Signature
from trainexport.capture import shapes
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.programs import signs
from trainexport.capture.programs.modules import STATIC_NOTE
from trainexport.capture.routines import ModelRoutine
from trainexport.capture.sources import Source
from trainexport.capture.variables.group import ObjectGroup
from trainexport.method import Method
from trainexport.recipe.options import Options


@dataclass(frozen=True)
class BuildRequest:
    """What is being built.

    Attributes:
        axes: The inputs' dynamic axes.
        flexible: Whether we chose those axes ourselves, so that they may turn static if the model needs that.
        reference: The live model to check against, if it is not the source itself.
        methods: By the names of their entry points.
    """

    source: Source
    model_call: ModelCall
    axes: shapes.Axes
    flexible: bool
    reference: Model | None
    options: Options
    methods: dict[str, Method]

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

    @property
    def may_watch(self) -> bool:
        """Whether what the model keeps in Python can become state. A program has lost it, and a stage has no room."""
        return self.source.program is None and self.reference is None and not self.model_call.is_stage

    def routine(self, trained: Collection[str] | None, groups: Sequence[ObjectGroup] = ()) -> ModelRoutine:
        """The model with its loss, and with the gradients of the ``trained`` parameters unless that is None."""
        call = self.model_call
        return ModelRoutine(
            call=call,
            model=call.model,
            batch=call.batch,
            axes=self.axes,
            flexible=self.flexible,
            groups=groups,
            keeps_changes=trained is not None,
            trained=trained,
            differentiable=self.differentiable,
        )

    def static_note(self, routine: ModelRoutine, signature: Signature) -> str:
        """Why the shapes are static, if they are and the user may not know."""
        has_axes = any(tensor.shape for tensor in signature.tensors.values())
        return (
            STATIC_NOTE if self.source.program is not None and has_axes and not signature.dims else routine.static_note
        )
