"""The check of a draft's graphs against eager PyTorch, and the refusal when they differ."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from trainexport.artifact.manifest import Verification
from trainexport.artifact.signature import Signature, example_dims
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.request import BuildRequest
from trainexport.builder.size_limits import about_limits
from trainexport.capture.other_form import matching_keys
from trainexport.capture.probing.probe import Probe, explained
from trainexport.capture.routines import ModelRoutine
from trainexport.capture.traced import Traced
from trainexport.errors import BuildError, some
from trainexport.ir.graph import Graph
from trainexport.recipe.plan import UpdatePlan
from trainexport.verify import batches, locate, trials, witnesses
from trainexport.verify.comparison import Comparison, Mismatch, expected_results
from trainexport.verify.differences import Judge
from trainexport.verify.eager_side import EagerSide
from trainexport.verify.graph_side import GraphSide
from trainexport.verify.sides import Call, Refused, StateArrays, Subject, with_role
from trainexport.verify.small_sizes import SmallSizes
from trainexport.verify.tensors import as_arrays


class EagerCheck:
    """A comparison of ``graphs`` with a call of the user's own form of the draft's model.

    The trace in ``captured`` gives the example and the least sizes that were asked for.
    ``seen`` is what an eager call showed.
    Only training has a ``plan``, and parameters whose gradients are ``wanted``, whether or not the trace gave them one.
    """

    def __init__(
        self,
        draft: ArtifactDraft,
        graphs: Mapping[str, Graph],
        signature: Signature,
        request: BuildRequest,
        captured: tuple[ModelRoutine, Traced],
        seen: Probe,
        plan: UpdatePlan | None = None,
        wanted: Collection[str] = (),
    ) -> None:
        routine, traced = captured
        changing, frozen = draft.split_state([*graphs.values(), *draft.graphs.values()])
        graphs = {entry: draft.packed(graph) for entry, graph in graphs.items()}
        subject = Subject(graphs, signature, as_arrays(changing))
        if plan is not None:
            accumulate = plan.options["accumulate"]
            subject = replace(subject, trained=tuple(plan.trained), groups=len(plan.groups), accumulate=accumulate)
        draws = any(node.op == "trainexport.random_key" for graph in graphs.values() for node in graph.nodes)
        keys = matching_keys(draft.model, request.checked_call.model, "reference")
        self._graphs = GraphSide(subject, frozen | draft.packed_parts())
        if request.checked_call.model is not draft.model:  # another form of the model has copies of its own
            frozen |= {key: draft.model.lent.values(key, frozen[key].dtype) for key in draft.model.lent.packed}
        start = frozen | changing
        self._initial = {own: start[key] for key, own in keys.items() if key in start}
        self._eager = EagerSide(
            request.checked_call, routine, keys, frozen, draws, plan, wanted, request.differentiable
        )
        self._comparison = Comparison(subject, self._graphs, self._eager)
        self._request, self._floors, self._changed = request, traced.floors, seen.changed
        self._has_branches = len(traced.paths) > 1
        self._rows, self._warnings = as_arrays(traced.example), draft.warnings
        self._example = batches.resampled(subject, self._rows, example_dims(signature))

    def training(self) -> tuple[Signature, Verification, StateArrays]:
        """Checks the entry points that train. Returns the settled signature, a record, and a state in mid-training."""
        comparison = self._comparison
        against: Literal["program", "model"] = "program" if self._request.is_bare_program else "model"
        with self._refusing(f"The graph does not train as the {against} does"):
            state = trials.check_training(comparison, [self._example], fewest_rows=False)
            signature = self._settled("gradients", state)
            self._warnings += about_limits(self._eager.routine, signature, comparison, "gradients", state, self._rows)
        steps, sizes = comparison.steps, tuple(comparison.sizes)
        return signature, Verification(against, steps, sizes, "unavailable", comparison.needed_float64), state

    def evaluation(self, state: StateArrays) -> Signature:
        """Checks ``evaluate`` from this state. Returns the settled signature."""
        with self._refusing("in eval mode the graph differs from the model"):
            trials.check_inference(self._comparison, "evaluate", state, self._rows)
            if not self._request.is_bare_program:
                self._require_plain_switch(state)
            return self._settled("evaluate", state)

    def _settled(self, entry: str, state: StateArrays) -> Signature:
        """The signature with those of the small sizes allowed at which the graph proves right."""
        unverifiable = self._request.unverifiable(self._comparison.subject.signature)
        return SmallSizes(self._comparison, entry, state, self._rows).settled_signature(self._floors, unverifiable)

    @contextlib.contextmanager
    def _refusing(self, opening: str) -> Iterator[None]:
        """Turn a mismatch into a BuildError that starts with these words."""
        try:
            yield
        except Refused as refusal:
            if refusal.__cause__ is None:
                raise BuildError(f"On the example {refusal}, so nothing could be checked. Use another batch.") from None
            with explained():
                raise refusal.__cause__ from None
        except Mismatch as mismatch:
            witness = functools.partial(witnesses.beside_eager, self._graphs, self._eager)
            found = locate.explain(self._comparison, mismatch, witness)
            raise BuildError(f"{opening}: {found} {self._cause(mismatch)}") from mismatch
        self._eager.model_call.model.load(self._initial)  # the last trial may have left NaN or float64 in it

    def _require_plain_switch(self, state: StateArrays) -> None:
        """The graph holds what ``eval()`` made of the build's weights. Refuse if it makes something else of others."""
        model, call = self._eager.model_call.model, Call("evaluate", state, self._example.values)
        as_traced = self._eager.run(call)

        def switch(training: bool) -> None:
            with model.guarded():
                (model.module.train if training else model.module.eval)()

        with model.restoring():
            switch(training=True)
            switched_later = replace(self._eager, after_loading=functools.partial(switch, training=False)).run(call)
        if Judge(call, as_traced, ()).differences(switched_later):
            raise BuildError(
                "the model's eval() computes something from its weights, as merging LoRA weights does, and a graph "
                "would keep what it computed at the build. Turn the merging off, or do that work in forward."
            )

    def _cause(self, mismatch: Mismatch) -> str:
        """The likeliest cause of a mismatch, and what to do about it."""
        if self._has_branches and isinstance(mismatch.__cause__, Refused):
            return (
                "A graph computes both sides of each branch, and a side that is not taken may fail where the data "
                "decide a size. Pad to a fixed size there, or write the branch with a mask."
            )
        if mismatch.call.entry not in ("gradients", "evaluate"):
            if self._eager_overflows(mismatch):
                return "It is eager's own update that is not finite, as Adam's is on float16 weights. Use float32 ones."
            return "The gradients agree, so the fault is in trainexport's update. Please report it."
        if not self._eager_repeats_itself(mismatch):
            return (
                "Eager gives other results when it is called again from the same state, so the model or the loss keeps "
                "Python-side state, which a graph cannot. Keep that in a buffer."
            )
        if self._request.reference is not None:
            return "torch.export erases custom backward passes, hooks and .data: build from the live module."
        if changed := self._changed:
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
