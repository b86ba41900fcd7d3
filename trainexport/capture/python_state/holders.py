"""The kinds of Python object that a call can change. Each is saved when it is met, and can be put back."""

import collections
import contextlib
import gc
import operator
import types
from collections.abc import Hashable, Mapping
from typing import Any

from trainexport._torch import autograd, dispatch, tracing
from trainexport._torch.modules import HookTable

Contents = dict[Hashable, Any]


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

    def _tables(self) -> dict[str, HookTable]:
        tables = zip(self._TABLES, autograd.tensor_hook_tables(self.target), strict=True)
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
        if any(map(tracing.is_traced, dispatch.tensors_in(gc.get_referents(self.target)))):
            self.target.cache_clear()
