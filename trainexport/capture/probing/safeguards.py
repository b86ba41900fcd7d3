"""Protecting, during eager calls, the two things that a snapshot cannot put back by itself."""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import NoReturn, Protocol

from trainexport._torch import dispatch
from trainexport.capture.model import Model
from trainexport.capture.python_state.data import TensorData, is_plain
from trainexport.capture.python_state.reachable import Place
from trainexport.capture.python_state.snapshot import Snapshot
from trainexport.errors import BuildError


class Restorable(Protocol):
    """Code whose changes to Python objects can be undone."""

    @property
    def model(self) -> Model: ...

    def restoring(self) -> contextlib.AbstractContextManager[Snapshot]: ...


class _CopyBeforeWriting(dispatch.OperatorMode):
    """Copies a parameter or a large tensor only if an operator is about to change it."""

    supports_higher_order_operators = True

    def __init__(self, uncopied: list[TensorData]) -> None:
        super().__init__()
        self._by_memory = collections.defaultdict(list)
        for each in uncopied:
            self._by_memory[id(each.data.untyped_storage())].append(each)

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        if dispatch.is_overload(operator):
            for tensor in filter(is_plain, dispatch.written_by(operator, args, kwargs)):
                for each in self._by_memory.get(id(tensor.untyped_storage()), ()):
                    each.copy_values()
        return operator(*args, **kwargs)


class _Tripwire:
    """Stands in for an iterator, which could not be wound back once it had moved.

    Its error is also added to ``tripped``, in case the caller catches it.
    """

    def __init__(self, place: Place, tripped: list[BuildError]) -> None:
        self._name, self._tripped = str(place), tripped

    def __iter__(self) -> "_Tripwire":
        return self

    def __next__(self, *sent: object) -> NoReturn:
        error = BuildError(
            f"The Python iterator {self._name} changes at every call, and a graph would keep its first value. "
            "Count the calls in a buffer of the model (register_buffer), and compute the value from that."
        )
        self._tripped.append(error)
        raise error

    send = __call__ = __next__


def _is_iterator(value: object) -> bool:
    if type(value) is types.MethodWrapperType or type(value) is types.BuiltinMethodType:
        return _is_iterator(value.__self__)
    return type(value).__module__ in ("builtins", "itertools") and hasattr(type(value), "__next__")


@contextlib.contextmanager
def untouched(code: Restorable) -> Iterator[Snapshot]:
    """``code.restoring`` for eager calls, when it is not known what the code does."""
    tripped: list[BuildError] = []
    with contextlib.ExitStack() as stack:
        snapshot = stack.enter_context(code.restoring())
        if iterators := {key for key, place in snapshot.walk.places.items() if _is_iterator(place.value)}:
            for place in snapshot.walk.every_place():
                if id(place.value) in iterators:
                    place.put(_Tripwire(place, tripped))
            snapshot = stack.enter_context(code.restoring())
        if uncopied := [each for each in snapshot.tensors.values() if each.values is None]:
            stack.enter_context(_CopyBeforeWriting(uncopied))
        stack.enter_context(code.model.guarded())
        yield snapshot
    if tripped:
        raise tripped[0]
