"""The kinds of Python object that a call can change. Each is saved when it is met, and can be put back."""

import collections
import contextlib
import gc
import operator
import types
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor

from trainexport._torch import autograd, dispatch, tracing
from trainexport._torch.modules import HookTable

Contents = dict[Any, Any]
Target = TypeVar("Target")


class Holder(Generic[Target]):
    """Something that refers to other objects, each under a key. ``saved`` has them as they were when it was made."""

    is_container = False  # its keys are data, where other holders' keys are names

    def __init__(self, target: Target) -> None:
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


class Attributes(Holder[dict]):
    """An object's ``__dict__``. A subclass's own methods may load things or refuse, so they are not called."""

    def _base(self) -> type[dict]:
        return collections.OrderedDict if isinstance(self.target, collections.OrderedDict) else dict

    def read(self) -> Contents:
        return dict(self._base().items(self.target))

    def write(self, contents: Contents) -> None:
        self._base().clear(self.target)
        for key, value in contents.items():
            self._base().__setitem__(self.target, key, value)


class Dictionary(Attributes):
    """A dict that is a value in its own right."""

    is_container = True


class Series(Holder[list | collections.deque]):
    """A list or a deque."""

    is_container = True

    def _base(self) -> Any:
        return list if isinstance(self.target, list) else collections.deque

    def read(self) -> Contents:
        return dict(enumerate(self._base().__iter__(self.target)))

    def write(self, contents: Contents) -> None:
        self._base().clear(self.target)
        self._base().extend(self.target, contents.values())


class Members(Holder[set]):
    """A set."""

    is_container = True

    def read(self) -> Contents:
        return {member: member for member in set.__iter__(self.target)}

    def write(self, contents: Contents) -> None:
        set.clear(self.target)
        set.update(self.target, contents)


class Immutable(Holder[Contents]):
    """What cannot change itself, such as a tuple or a bound method, but may lead to something that can."""

    def __init__(self, contents: Contents, is_container: bool = False) -> None:
        super().__init__(contents)
        self.is_container = is_container

    def read(self) -> Contents:
        return self.target

    def has_changed(self) -> bool:
        return False


class Slots(Holder[object]):
    """Values behind descriptors: an object's ``__slots__``, or the variable in a closure's cell."""

    def __init__(self, target: object, descriptors: Mapping[str, types.MemberDescriptorType]) -> None:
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
            self._descriptors[name].__delete__(self.target)
        for name, value in contents.items():
            self._descriptors[name].__set__(self.target, value)


class Defaults(Holder[types.FunctionType]):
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


class Global(Holder[dict[str, object]]):
    """One name among a file's globals. The others are not the model's business."""

    def __init__(self, table: dict[str, object], name: str) -> None:
        self._name = name
        super().__init__(table)

    def read(self) -> Contents:
        return {self._name: self.target[self._name]} if self._name in self.target else {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.target.update(contents)
        else:
            del self.target[self._name]


class ClassAttributes(Holder[type]):
    """What a class defines, less the special names, such as ``__annotations__``, that Python fills in on demand."""

    def read(self) -> Contents:
        table = vars(self.target).items()
        return {name: value for name, value in table if name[:2] != "__" or type(value) is types.FunctionType}

    def write(self, contents: Contents) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            type.__delattr__(self.target, name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                type.__setattr__(self.target, name, value)


class TensorTraits(Holder[Tensor]):
    """Whether a leaf tensor needs a gradient, and its tables of hooks."""

    def _tables(self) -> dict[str, HookTable]:
        tables = zip(("hooks", "post_accumulate_hooks"), autograd.tensor_hook_tables(self.target), strict=True)
        return {name: table for name, table in tables if table}

    def read(self) -> Contents:
        return {"requires_grad": self.target.requires_grad, **self._tables()}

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
        if any(map(tracing.is_traced, dispatch.tensors_in(gc.get_referents(self.target)))):
            self.target.cache_clear()
