"""The kinds of Python object that a call can change. Each is saved when it is met, and can be put back."""

import array
import collections
import contextlib
import gc
import operator
import random
import types
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import object_state, tracing

Contents = dict[Hashable, Any]
RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator, torch.Generator)
ARRAYS = (np.ndarray, bytearray, array.array)


class Holder:
    """Something that refers to other objects, each under a key."""

    is_container = False  # its keys are data, where other holders' keys are names
    is_writable = True

    def __init__(self, target: Any) -> None:
        self.target = target
        self.saved = self.read()

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        now = self.read()
        return now.keys() != self.saved.keys() or not all(map(operator.is_, now.values(), self.saved.values()))

    def restore(self) -> None:
        if self.has_changed():
            self.write(self.saved)

    def put(self, key: Hashable, value: Any) -> None:
        self.write({**self.read(), key: value})


class Attributes(Holder):
    """An object's ``__dict__``. A subclass's own methods may load things or refuse, so they are not called."""

    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.target, collections.OrderedDict) else dict

    def read(self) -> Contents:
        return dict(self._base().items(self.target))

    def write(self, contents: Contents) -> None:
        base = self._base()
        base.clear(self.target)
        for key, value in contents.items():
            base.__setitem__(self.target, key, value)


class Dictionary(Attributes):
    is_container = True


class Series(Holder):
    """A list or a deque."""

    is_container = True

    def _base(self) -> Any:
        return list if isinstance(self.target, list) else collections.deque

    def read(self) -> Contents:
        return dict(enumerate(self._base().__iter__(self.target)))

    def write(self, contents: Contents) -> None:
        self._base().clear(self.target)
        self._base().extend(self.target, contents.values())


class Members(Holder):
    """A set."""

    is_container = True

    def read(self) -> Contents:
        return {member: member for member in set.__iter__(self.target)}

    def write(self, contents: Contents) -> None:
        set.clear(self.target)
        set.update(self.target, contents)


class Fixed(Holder):
    """What cannot change itself, such as a tuple or a bound method, but may lead to something that can."""

    is_writable = False

    def __init__(self, contents: Mapping[Any, Any], is_container: bool = False) -> None:
        super().__init__(dict(contents))
        self.is_container = is_container

    def read(self) -> Contents:
        return self.target

    def has_changed(self) -> bool:
        return False


class Fields(Holder):
    """Values behind descriptors: an object's ``__slots__``, or the variable in a closure's cell."""

    def __init__(self, target: Any, descriptors: Mapping[str, Any]) -> None:
        self._descriptors = descriptors
        super().__init__(target)

    def read(self) -> Contents:
        found: Contents = {}
        for name, descriptor in self._descriptors.items():
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                found[name] = descriptor.__get__(self.target)
        return found

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            self._descriptors[str(name)].__delete__(self.target)
        for name, value in contents.items():
            self._descriptors[str(name)].__set__(self.target, value)


class Defaults(Holder):
    """The default values of a function's arguments."""

    def _positional_names(self) -> tuple[str, ...]:
        code, count = self.target.__code__, len(self.target.__defaults__ or ())
        return code.co_varnames[max(code.co_argcount - count, 0) : code.co_argcount]

    def read(self) -> Contents:
        positional = zip(self._positional_names(), self.target.__defaults__ or (), strict=False)
        return dict(positional) | (self.target.__kwdefaults__ or {})

    def write(self, contents: Contents) -> None:
        names = self._positional_names()
        self.target.__defaults__ = tuple(contents[name] for name in names) or None
        self.target.__kwdefaults__ = {name: value for name, value in contents.items() if name not in names} or None


class Partial(Holder):
    """A ``functools.partial``, whose parts can be set only as unpickling sets them."""

    def read(self) -> Contents:
        return {"__func__": self.target.func, "args": self.target.args, "keywords": self.target.keywords}

    def write(self, contents: Contents) -> None:
        self.target.__setstate__((contents["__func__"], contents["args"], contents["keywords"], vars(self.target)))


class Global(Holder):
    """One name among a file's globals. The others are not the model's business."""

    def __init__(self, table: dict[str, Any], name: str) -> None:
        self._name = name
        super().__init__(table)

    def read(self) -> Contents:
        return {self._name: self.target[self._name]} if self._name in self.target else {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.target.update(contents)
        else:
            del self.target[self._name]


class ClassAttributes(Holder):
    def read(self) -> Contents:
        """Python itself fills in special names, such as ``__annotations__``, when they are first asked for."""
        table = vars(self.target).items()
        return {name: value for name, value in table if name[:2] != "__" or type(value) is types.FunctionType}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            type.__delattr__(self.target, str(name))
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                type.__setattr__(self.target, str(name), value)


class TensorTraits(Holder):
    """Whether a leaf tensor needs a gradient, and its tables of hooks."""

    _TABLES = ("hooks", "post_accumulate_hooks")

    def _tables(self) -> dict[str, object_state.HookTable]:
        tables = zip(self._TABLES, object_state.tensor_hook_tables(self.target), strict=True)
        return {name: table for name, table in tables if table}

    def read(self) -> Contents:
        found: Contents = {"requires_grad": self.target.requires_grad}
        found.update(self._tables())
        return found

    def write(self, contents: Contents) -> None:
        if self.target.is_leaf:
            self.target.requires_grad_(contents["requires_grad"])
        for name, table in self._tables().items():
            if name not in contents:
                table.clear()


class Memo(Holder):
    """A ``functools.cache``. It cannot be put back, so it is emptied if a trace has left a tensor in it."""

    def read(self) -> Contents:
        return {}

    def restore(self) -> None:
        if any(map(tracing.is_traced, object_state.tensors_in(gc.get_referents(self.target)))):
            self.target.cache_clear()


def same_values(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


class TensorData:
    """A tensor's memory and gradient, and once ``copy_values`` has been called, its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.grad = tensor.grad if tensor.is_leaf else None
        self.nbytes = tensor.nbytes
        self.values: Tensor | None = None

    def copy_values(self) -> None:
        if self.values is None:
            self.values = self.data.clone()

    def _was_moved(self) -> bool:
        now, old = self.tensor, self.data
        if now.untyped_storage() is not old.untyped_storage():
            return True
        return (now.shape, now.stride(), now.storage_offset()) != (old.shape, old.stride(), old.storage_offset())

    def _was_written(self) -> bool:
        return self.values is not None and not same_values(self.values, self.data)

    def has_changed(self) -> bool:
        return self._was_moved() or self._was_written()

    def equals(self, other: "TensorData") -> bool:
        if self.tensor is other.tensor and (self.values is None or other.values is None):
            return self.data.untyped_storage() is other.data.untyped_storage()
        first, second = (each.data if each.values is None else each.values for each in (self, other))
        return same_values(first, second)

    def restore(self) -> None:
        if self.values is not None and self._was_written():
            self.data.copy_(self.values)
        if self._was_moved():
            self.tensor.data = self.data
        if self.tensor.is_leaf and self.tensor.grad is not self.grad:
            self.tensor.grad = self.grad


class ArrayData:
    """The bytes of a NumPy array, a ``bytearray`` or an ``array.array``, once ``copy_values`` has been called."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.nbytes = target.nbytes if isinstance(target, np.ndarray) else memoryview(target).nbytes
        self.values: Any = None

    def copy_values(self) -> None:
        self.values = self.target.copy() if isinstance(self.target, np.ndarray) else self.target[:]

    def has_changed(self) -> bool:
        return self.values is not None and _bytes_of(self.values) != _bytes_of(self.target)

    def equals(self, other: "ArrayData") -> bool:
        if self.values is None or other.values is None:
            return self.target is other.target
        return _bytes_of(self.values) == _bytes_of(other.values)

    def restore(self) -> None:
        if self.has_changed():
            self.target[... if isinstance(self.target, np.ndarray) else slice(None)] = self.values


def _bytes_of(values: Any) -> bytes:
    return values.tobytes() if isinstance(values, np.ndarray) else bytes(values)


class GeneratorState:
    """Where a random generator of Python's, NumPy's or torch's stands."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
        self._saved = self._read()

    def _read(self) -> Any:
        if isinstance(self.generator, np.random.BitGenerator):
            return self.generator.state
        if isinstance(self.generator, torch.Generator):
            return self.generator.get_state()
        if self.generator is np.random or isinstance(self.generator, np.random.RandomState):
            return self.generator.get_state(legacy=False)
        return self.generator.getstate()

    def has_changed(self) -> bool:
        now = self._read()
        if isinstance(now, tuple):
            return bool(now != self._saved)
        return not all(map(np.array_equal, object_state.leaves(now), object_state.leaves(self._saved)))

    def restore(self) -> None:
        if isinstance(self.generator, np.random.BitGenerator):
            self.generator.state = self._saved
        elif isinstance(self._saved, tuple):
            self.generator.setstate(self._saved)
        else:
            self.generator.set_state(self._saved)
