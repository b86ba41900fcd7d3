"""The check of a draft's graphs against eager PyTorch, and the refusal when they differ."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainexport.artifact.signature import Signature, example_dims
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.request import BuildRequest
from trainexport.capture.other_form import matching_keys
from trainexport.capture.probing.probe import explained
from trainexport.errors import BuildError, some
from trainexport.ir.graph import Graph
from trainexport.recipe.plan import UpdatePlan
from trainexport.verify import batches, locate, witnesses
from trainexport.verify.batches import Rows
from trainexport.verify.comparison import Comparison, Mismatch, expected_results
from trainexport.verify.differences import Judge
from trainexport.verify.eager_side import EagerSide
from trainexport.verify.graph_side import GraphSide
from trainexport.verify.sides import Call, Refused, State, Subject, with_role
from trainexport.verify.tensors import as_arrays


class EagerCheck:
    """A comparison of ``graphs`` with a call of the user's own form of the draft's model.

    Only training has a ``plan``, and parameters whose gradients are ``wanted``, whether or not the trace gave them one.
    """

    def __init__(
        self,
        draft: ArtifactDraft,
        graphs: Mapping[str, Graph],
        signature: Signature,
        request: BuildRequest,
        plan: UpdatePlan | None = None,
        wanted: Collection[str] = (),
    ) -> None:
        changing, frozen = draft.split_state(graphs.values())
        subject = Subject(graphs, signature, as_arrays(changing))
        if plan is not None:
            accumulate = plan.options["accumulate"]
            subject = replace(subject, trained=tuple(plan.trained), groups=len(plan.groups), accumulate=accumulate)
        draws = any(node.op == "trainexport.random_key" for graph in graphs.values() for node in graph.nodes)
        keys = matching_keys(draft.model, request.checked_call.model, "reference")
        self._initial = {own: draft.initial[key] for key, own in keys.items() if key in changing}
        self._graphs = GraphSide(subject, frozen)
        self._eager = EagerSide(request.checked_call, keys, frozen, draws, plan, wanted, request.differentiable)
        self._has_reference = request.reference is not None
        self.comparison = Comparison(subject, self._graphs, self._eager)

    @contextlib.contextmanager
    def refusing(self, opening: str, changed: Sequence[str]) -> Iterator[None]:
        """Turn a mismatch into a BuildError. ``changed`` is the Python-side state that was seen to change."""
        try:
            yield
        except Refused as refusal:
            if refusal.__cause__ is None:
                raise BuildError(f"On the example {refusal}, so nothing could be checked. Use another batch.") from None
            with explained():
                raise refusal.__cause__ from None
        except Mismatch as mismatch:
            witness = functools.partial(witnesses.beside_eager, self._graphs, self._eager)
            found = locate.explain(self.comparison, mismatch, witness)
            raise BuildError(f"{opening}: {found} {self._cause(mismatch, changed)}") from None
        self._eager.model_call.model.load(self._initial)  # the last trial may have left NaN in its buffers

    def require_plain_switch(self, state: State, rows: Rows) -> None:
        """The graph holds what ``eval()`` made of the build's weights. Refuse if it makes something else of others."""
        subject, model = self.comparison.subject, self._eager.model_call.model
        call = Call("evaluate", state, batches.resampled(subject, rows, example_dims(subject.signature)).values)
        as_traced = self._eager.run(call)
        with model.restoring():
            model.module.train()
            switched_later = replace(self._eager, after_loading=model.module.eval).run(call)
        if Judge(call, as_traced, ()).differences(switched_later):
            raise BuildError(
                "the model's eval() computes something from its weights, as merging LoRA weights does, and a graph "
                "would keep what it computed at the build. Turn the merging off, or do that work in forward."
            )

    def _cause(self, mismatch: Mismatch, changed: Sequence[str]) -> str:
        if mismatch.call.entry not in ("gradients", "evaluate"):
            if self._eager_overflows(mismatch):
                return "It is eager's own update that is not finite, as Adam's is on float16 weights. Use float32 ones."
            return "The gradients agree, so the fault is in trainexport's update. Please report it."
        if not self._eager_repeats_itself(mismatch):
            return (
                "Eager gives other results when it is called again from the same state, so the model or the loss keeps "
                "Python-side state, which a graph cannot. Keep that in a buffer."
            )
        if self._has_reference:
            return "torch.export erases custom backward passes, hooks and .data: build from the live module."
        if changed:
            return f"Python-side state changes as the model runs ({some(changed)}). If it is read, make it a buffer."
        return (
            "If the code there acts otherwise while it is traced (under torch.compiler.is_compiling(), say), make it "
            "act the same. If it does not, please report this as a fault in trainexport."
        )

    def _eager_overflows(self, mismatch: Mismatch) -> bool:
        written = with_role(expected_results(self._eager, mismatch.call), "state")
        return not all(np.isfinite(array).all() for key, array in written.items() if ("state", key) == mismatch.port)

    def _eager_repeats_itself(self, mismatch: Mismatch) -> bool:
        with contextlib.suppress(Refused):
            first, second = self._eager.run(mismatch.call), self._eager.run(mismatch.call)
            return not Judge(mismatch.call, first, ()).differences(second)
        return True
