"""Judging the Python-side state that a call has changed: a log and a cache are harmless, and all else is not.

A graph repeats the first call for ever. It is right only if nothing that a call leaves behind matters to a later one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from trainexport.capture import failures
from trainexport.capture.batch import Tensors
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probing.dataflow import Dataflow, Origin
from trainexport.capture.python_state.changes import Change, changes_between
from trainexport.capture.python_state.reachable import Place, Walk
from trainexport.capture.python_state.snapshot import Snapshot
from trainexport.errors import BuildError, some

# One forward and backward pass on a batch, always with the same random draws. It returns the loss and the outputs.
Step = Callable[[Tensors], list[Tensor]]

MOVE_THE_LOSS = (
    "The artifact keeps only the model's tensors, so make the loss a layer of a module that takes the target and "
    "returns the loss, and build that module without loss=."
)


class CarriedState(BuildError):
    """The model keeps state in Python. A build that watches the model's objects may yet take it."""


def _remedy(owner: str) -> str:
    if owner.startswith("the loss"):
        return f"Keep it in a buffer that has its shape from the start. {MOVE_THE_LOSS}"
    return "Make it a tensor of the model with register_buffer, with its shape from the start, or remove it."


def _keeps_changing(place: Place) -> BuildError:
    return CarriedState(
        f"The Python attribute {place} changes at every call, and a graph would keep its first value. "
        + _remedy(place.owner)
    )


def _names(changes: Iterable[Change]) -> list[str]:
    return list(dict.fromkeys(str(change.place) for change in changes))


class _Poison:
    """Stands in for a value that may be only written. Any use of it fails, and is noted in case that is caught."""

    def __init__(self, uses: list[str]) -> None:
        object.__setattr__(self, "uses", uses)

    def _use(self, *arguments: object) -> NoReturn:
        object.__getattribute__(self, "uses").append("used")
        raise TypeError("This value was expected to be written before it is read.")

    # Python looks operators up on the class, and those that are missing here fail by themselves.
    __getattribute__ = __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __format__ = _use


@dataclass
class _Results:
    """Where one call's results came from. ``numbers`` are its loss and the sizes of its outputs and gradients."""

    computed: list[Origin]
    state: dict[str, Origin]
    decisions: list[Origin]
    numbers: list[float]

    def carried(self) -> set[str]:
        return {name for origin in (*self.computed, *self.state.values()) for name in origin.carried}


class StateInquiry:
    """Made after a first call has changed something since ``start``. It calls the model a few times more.

    ``judge`` refuses state that a graph cannot keep. Otherwise it fills in ``changed``, ``warnings`` and ``doubts``, as
    a ``Probe`` has them, and adds to the call's ``scratch``.
    """

    def __init__(self, model_call: ModelCall, step: Step, start: Snapshot) -> None:
        self._call, self._step, self._start = model_call, step, start
        self._held = model_call.model.held
        self._captured = {(id(table), name) for held in self._held.values() for table, name in held.places}
        self._places: dict[str, Place] = {}
        self._varying: set[str] = set()  # the keys of the model's tensors that differ from step to step
        self._moving: set[str] = set()  # the names of other tensors that do
        self.changed: list[str] = []
        self.warnings: list[str] = []
        self.doubts: list[str] = []

    def judge(self) -> None:
        once = self._call.snapshot()
        first = changes_between(self._start, once, self._captured)
        written = [key for key, each in self._start.tensors.items() if each.has_changed()]
        first += [Change(self._start.walk.places[key], "tensor") for key in written]
        if not first:
            return
        second = self._second_call(once)
        self.changed = _names(second)
        in_place = [change.place.value for change in (*first, *second) if change.kind == "tensor"]
        self._call.scratch.extend(tensor for tensor in in_place if id(tensor) in self._start.tensors)
        self._judge_python_values(first, second)
        settled = all(change.kind in ("tensor", "object", "rewritten") for change in second)
        self._judge_tensors(first, 2 if settled else 3)

    def _batch(self) -> Tensors:
        return {key: tensor.clone() for key, tensor in self._call.batch.tensors.items()}

    def _current(self) -> Tensors:
        found = {key: held.current() for key, held in self._held.items()}
        return {key: tensor for key, tensor in found.items() if isinstance(tensor, Tensor)}

    def _second_call(self, once: Snapshot) -> list[Change]:
        """What goes on changing. A cache has settled by now, and a counter has not."""
        flow, unwritten = Dataflow(), Origin(0)
        for tensor in (*self._current().values(), *(each.tensor for each in once.tensors.values())):
            flow.mark(tensor, unwritten)
        with flow:
            self._step(self._batch())
        self._varying = {key for key, tensor in self._current().items() if not flow.is_marked(tensor, unwritten)}
        if not self._call.model.is_evaluating:
            self._varying |= {key for key, held in self._held.items() if held.tensor.requires_grad}
        found = changes_between(once, self._call.snapshot(), self._captured)
        for key, each in once.tensors.items():
            if not flow.is_marked(each.tensor, unwritten) and id(each.tensor) in self._start.tensors:
                found.append(Change(once.walk.places[key], "tensor"))
        self._moving = set(_names(change for change in found if change.kind == "tensor"))
        return found

    def _is_read(self, changes: list[Change]) -> bool:
        """Whether a call uses any of these values before it has replaced them."""
        if not changes:
            return False
        uses: list[str] = []
        with self._call.restoring() as now:
            wanted = set(_names(changes))
            for place in now.walk.every_place():
                if any(place.key == change.place.key for change in changes) and str(place) in wanted:
                    place.put(_Poison(uses))
            with failures.tolerated(BuildError, "A call with poisoned Python-side state"):
                self._step(self._batch())
                return bool(uses)
        return True

    def _judge_python_values(self, first: list[Change], second: list[Change]) -> None:
        for change in second:
            if change.kind in ("appears", "shrinks"):
                raise _keeps_changing(change.place)
        growing = [change for change in second if change.kind == "grows"]
        self.warnings += [
            f"The Python attribute {name} grows at every call, and in the artifact it does not. "
            "If the model reads it, training will differ: keep that state in a buffer."
            for name in _names(growing)
        ]
        moving = [change for change in second if change.kind == "value"]
        # The example gives the same number each time, where another batch would not.
        set_at_first = set(_names(change for change in first if change.kind != "rewritten"))
        rewritten = [each for each in second if each.kind == "rewritten" and str(each.place) in set_at_first]
        if not self._is_read(moving + rewritten):
            return
        for change in moving:
            if self._is_read([change]):
                raise _keeps_changing(change.place)
        self.doubts += [
            f"The Python attribute {change.place} is set at every call and read by the next, and a graph keeps its "
            "first value. If it depends on the data, training will differ: keep that state in a buffer."
            for change in rewritten
            if self._is_read([change])
        ]

    def _followed_call(self, flow: Dataflow) -> _Results:
        """Make one more call, and note what each of its results stems from."""
        flow.next_call()
        for place in Walk(self._call.roots()).places.values():
            if issubclass(type(place.value), Tensor) and (flow.varies(place.value) or str(place) in self._moving):
                self._places[str(place)] = place
                flow.carry(place.value, str(place))
        batch = self._batch()
        fresh = {("batch", key): tensor for key, tensor in batch.items()}
        fresh |= {("state", key): tensor for key, tensor in self._current().items() if key in self._varying}
        for key, tensor in fresh.items():
            flow.mark(tensor, Origin(hash(key), varies=True))
        with flow:
            computed = self._step(batch)
        gradients = [held.tensor.grad for held in self._held.values() if held.tensor.is_leaf]
        computed += [gradient for gradient in gradients if gradient is not None]
        kept = {key: tensor for key, tensor in self._current().items() if self._held[key].kind != "attribute"}
        return _Results(
            [flow.origin(tensor) for tensor in computed],
            {key: flow.origin(tensor) for key, tensor in kept.items()},
            flow.decisions,
            [float(tensor.detach().abs().sum()) for tensor in computed],
        )

    def _judge_tensors(self, changed_at_first: list[Change], calls: int) -> None:
        """From the start again, make some calls, which must do the same work and take nothing from each other."""
        self._start.restore()
        self._start.set_gradients_aside()
        flow = Dataflow()
        for key, tensor in self._current().items():
            flow.mark(tensor, Origin(hash(key)))
        for number, each in self._start.tensors.items():
            if each.values is None:  # too large to be known by its values
                flow.mark(each.tensor, Origin(number))
        first, *later = [self._followed_call(flow) for _ in range(calls)]
        for results in later:
            self._refuse_carried(results.carried())
        steering = {name for results in later for origin in results.decisions for name in origin.carried}
        self.doubts += [
            f"The tensor {name} is kept from one call for the next, which reads its value in Python, and a graph "
            "keeps its first value. If that steers the model, training will differ: keep that state in a buffer."
            for name in sorted(steering - {""})
        ]
        different = [each for each in later if (each.computed, each.state) != (first.computed, first.state)]
        if different:
            self._judge_first_call(first, different[0], changed_at_first)

    def _refuse_carried(self, names: set[str]) -> None:
        if not names:
            return
        name = max(names, key=lambda name: (name in self._moving, name))
        if name not in self._places:
            raise CarriedState(
                "The model or its loss uses a tensor that an earlier call computed, and a graph cannot carry it "
                f"from step to step. {_remedy('the model')}"
            )
        place = self._places[name]
        raise CarriedState(
            f"The tensor {name} {'changes at every call' if name in self._moving else 'is set by one call'} and is "
            f"read by later ones, and a graph would start from its first value at every step. {_remedy(place.owner)}"
        )

    def _judge_first_call(self, first: _Results, later: _Results, changes: list[Change]) -> None:
        """The first call did other work than later ones. That passes with a warning if its numbers are the same."""
        flags = [change for change in changes if change.kind in ("value", "appears")] or changes
        places = {str(change.place): change.place for change in flags}
        text = (
            f"The first call changes {some(places.values(), 3)} in Python, and later calls take another path. "
            "A graph would repeat the first call at every step. If that is a set-up that happens once, call the "
            "model before you build. Otherwise keep that state in a buffer, and choose with torch.where."
        )
        same_numbers = len(first.numbers) == len(later.numbers) and torch.allclose(
            torch.tensor(first.numbers), torch.tensor(later.numbers), rtol=1e-3, equal_nan=True
        )
        if first.state != later.state or not same_numbers:
            raise CarriedState(text)
        self.changed += places
        self.doubts.append(text)
