"""The check of one routine's graph against the routine itself, on each of its paths."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from trainexport.artifact.signature import Signature, example_dims
from trainexport.builder import entries
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.size_limits import about_limits
from trainexport.capture import failures
from trainexport.capture.paths.join import PATH
from trainexport.capture.routines import Routine
from trainexport.capture.traced import Traced, TracedPath
from trainexport.errors import BuildError
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.verify import batches, forcing, locate, states, whole
from trainexport.verify.batches import Rows, TrialBatch
from trainexport.verify.comparison import Mismatch
from trainexport.verify.graph_side import GraphSide
from trainexport.verify.norms import is_inexact
from trainexport.verify.routine_side import RoutineSide
from trainexport.verify.sides import Call, Refused, StateArrays, Subject
from trainexport.verify.small_sizes import SmallSizes
from trainexport.verify.tensors import as_arrays

_SCALES = (0.1, 10.0, -1.0, 0.0)


def _variants(rows: Rows) -> Iterator[Rows]:
    """The rows, and then the rows with one input or all of them changed, which may turn a branch the other way."""
    yield rows
    for scale in _SCALES:
        changed = {key: np.asarray(each * scale, each.dtype) for key, each in rows.items() if is_inexact(each)}
        for key, array in changed.items():
            yield rows | {key: array}
        if len(changed) > 1:
            yield rows | changed
    for key, array in rows.items():
        if not is_inexact(array):
            yield from (rows | {key: np.full_like(array, fill)} for fill in (0, 1))


class RoutineCheck:
    """``trained`` are the parameters that training changes, and ``groups`` counts the optimizers' groups."""

    def __init__(
        self, draft: ArtifactDraft, entry: str, routine: Routine, traced: Traced, trained: list[str], groups: int
    ) -> None:
        self._draft, self._entry, self._routine, self._traced = draft, entry, routine, traced
        graph, signature = entries.whole(traced, is_step=entry == "step")
        changing, self._frozen = draft.split_state([graph, *draft.graphs.values()])
        self.graph = draft.packed(graph)
        # A branch may ask about state that no graph needs, if both its sides do the same.
        known = {key: tensor for group in routine.groups for key, tensor in group.initial_state().items()}
        self._unneeded = known | draft.initial | draft.constants.tensors
        self._subject = Subject({entry: self.graph}, signature, as_arrays(changing), tuple(trained), groups)
        self.comparison = self._comparison(self.graph)
        self._objects = [group.record() for group in routine.groups]
        self._rows = as_arrays(traced.example)

    def _comparison(self, graph: Graph, forced: TracedPath | None = None) -> whole.WholeComparison:
        subject = replace(self._subject, graphs={self._entry: graph})
        eager = RoutineSide(self._routine, graph, self._frozen)
        if forced:
            eager = replace(eager, around=functools.partial(forcing.answering, forced.answers))
        return whole.WholeComparison(subject, GraphSide(subject, self._frozen | self._draft.packed_parts()), eager)

    def all(self, state: StateArrays | None = None) -> tuple[Signature, StateArrays]:
        """Check it from the build's state or a later one. Returns the settled signature, and a later state."""
        start, comparison = self._subject.state | (state or {}), self.comparison
        with self._refusing():
            try:
                later = whole.check_whole(
                    comparison, self._entry, start, self._rows, example_dims(self._subject.signature)
                )
            except Refused:  # a method may need a state that only another leaves
                if state is None or not self._check_paths(start):
                    raise
                return self._subject.signature, start
            self.paths(later)
            small = SmallSizes(comparison, self._entry, later, self._rows)
            signature = small.settled_signature(self._traced.floors, {})
            self._draft.warnings += about_limits(self._routine, signature, comparison, self._entry, later, self._rows)
            return signature, later

    def example_loss(self) -> float | None:
        """The loss that eager gives on the example from the build's state, if it gives one."""
        batch = batches.resampled(self._subject, self._rows, example_dims(self._subject.signature))
        loss = self.comparison.reference.run(Call(self._entry, self._subject.state, batch.values)).get(("loss", "loss"))
        return None if loss is None else float(loss)

    def paths(self, state: StateArrays) -> None:
        """Check each path, from this state with the numbers that lead there."""
        state = self._subject.state | state
        with self._refusing():
            if len(self._traced.paths) > 1:
                self._check_paths(state)
            for path in self._traced.raising:  # eager must raise there too
                with contextlib.suppress(Refused):
                    start = whole.on_path(state, path.record, self._objects)
                    self.comparison.compare_batch(self._entry, start, self._batch(path, self._rows))

    def _check_paths(self, state: StateArrays) -> bool:
        """Whether any could be checked."""
        unchecked = [
            path for number, path in enumerate(self._traced.paths) if not self._check_path(number, path, state)
        ]
        if unchecked:
            self._draft.warnings.append(
                f"The check found no state and batch on which {self._routine.title} runs through {len(unchecked)} of "
                f"its {len(self._traced.paths)} paths, such as the one with "
                f"{', '.join(unchecked[0].record.conditions)}. They were traced like the others."
            )
        self._routine.model.load(self._draft.initial)
        return len(unchecked) < len(self._traced.paths)

    def _batch(self, path: TracedPath, rows: Rows, shift: int = 0) -> TrialBatch:
        dims = example_dims(self._subject.signature) | path.record.sizes
        batch = batches.resampled(self._subject, rows, dims, shift)
        return replace(batch, values=batch.values | as_arrays(self._routine.other_inputs()))

    def _switched(self, batch: TrialBatch) -> Iterator[TrialBatch]:
        """The batch with each setting of the routine's switches."""
        switches = self._routine.switches()
        for setting in itertools.product((1, 0), repeat=len(switches)):
            values = {port: np.array(on, np.float32) for port, on in zip(switches, setting, strict=True)}
            yield replace(batch, values=batch.values | values)

    def _chooser_of(self, graph: Graph) -> GraphSide:
        """A side that says only which path the graph takes."""
        outputs = tuple(port for port in graph.outputs if (port.role, port.key) == PATH)
        chooser = self._draft.packed(edit.prune(msgspec.structs.replace(graph, outputs=outputs)))
        subject = replace(self._subject, graphs={self._entry: chooser})
        return GraphSide(subject, self._unneeded | self._frozen | self._draft.packed_parts())

    @functools.cached_property
    def _chooser(self) -> GraphSide:
        assert self._traced.chooser is not None
        return self._chooser_of(self._traced.chooser)

    def _check_path(self, number: int, path: TracedPath, state: StateArrays) -> bool:
        start = whole.on_path(state, path.record, self._objects)
        first = whole.on_path(self._subject.state, path.record, self._objects)  # a record holds no infinity
        others = [start | next(states.perturbed_weights(self._subject)), first]
        rows = _variants(self._rows) if path.answers else [self._rows]
        for variant, each in itertools.product(rows, [start, *others]):
            for batch in self._switched(self._batch(path, variant)):
                with contextlib.suppress(Refused):
                    if self._chooser.run(Call(self._entry, each, batch.values))[PATH] == number:
                        self.comparison.advance(self._entry, each, batch)
                        return True
        if not path.answers:
            return False
        steered, kept = path.steered(), {(port.role, port.key) for port in self._traced.graph.outputs}
        outputs = tuple(port for port in steered.outputs if (port.role, port.key) in kept)
        forced = replace(self._traced, graph=msgspec.structs.replace(steered, outputs=outputs))
        chooser, batch = self._chooser_of(steered), self._batch(path, self._rows)
        for each in (start, first):
            with contextlib.suppress(Refused):
                if chooser.run(Call(self._entry, each, batch.values))[PATH] == number:  # the state must lead there too
                    graph, _ = entries.whole(forced, is_step=self._entry == "step")
                    self._comparison(self._draft.packed(graph), path).compare_batch(self._entry, each, batch)
                    return True
        return False

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        title = self._routine.title
        try:
            yield
        except Refused as refusal:
            if (cause := refusal.__cause__) is None:
                raise BuildError(f"On the example {refusal}, so nothing could be checked. Use another batch.") from None
            raise failures.fails_in_eager(title, cause) from cause
        except Mismatch as mismatch:
            raise BuildError(
                f"The graph does not do what {title} does: {locate.explain(self.comparison, mismatch)} If the code "
                "there acts otherwise while it is traced (under torch.compiler.is_compiling(), or by the identity or "
                "the exact type of an object), make it act the same. If not, please report this as a fault in "
                "trainexport."
            ) from mismatch
        self._routine.model.load(self._draft.initial)
