"""The example batch: its structure as a signature's parameters, and calls that have other tensors in its place."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from trainexport._torch.dispatch import Args, Kwargs
from trainexport.artifact.signature import Fields, Fixed, Items, Leaf, Parameter, Tree, fields_of, leaves
from trainexport.errors import BuildError
from trainexport.execution.operators import dtype_name
from trainexport.ir.graph import ITEM_SIZE

Tensors = dict[str, Tensor]


def cpu_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _is_constant(value: object) -> TypeGuard[bool | int | float | str | None]:
    """Whether a signature can hold this Python value."""
    return value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value))


def describe(value: object, key: str, found: Tensors, strict: bool = True) -> Tree | None:
    """The value's structure, with its tensors put into ``found``.

    What a signature cannot hold is an error if ``strict``, and is otherwise left out.
    """
    if isinstance(value, Tensor | np.ndarray):
        if key in found:
            raise BuildError(f"Two tensors would both be called {key!r}. Rename one of them.")
        found[key] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return Leaf(key)
    if _is_constant(value):
        return Fixed(value)
    if isinstance(value, list | tuple):
        items = [describe(item, f"{key}.{position}", found, strict) for position, item in enumerate(value)]
        return Items(tuple(item or Fixed(None) for item in items))
    fields = fields_of(value)
    if fields is not None and all(isinstance(name, str) for name in fields):
        children = {name: describe(field, f"{key}.{name}", found, strict) for name, field in fields.items()}
        return Fields({name: child for name, child in children.items() if child is not None})
    if strict:
        raise BuildError(
            f"The input {key!r} is a {type(value).__name__}. Expected tensors, finite numbers, strings and None, "
            "in lists, tuples, dataclasses and mappings with string keys."
        )
    return None


def tensors_of(output: object, key: str = "output") -> Tensors:
    """The tensors in a model's output, by the keys that a signature gives them."""
    found: Tensors = {}
    describe(output, key, found, strict=False)
    return found


def _refill(value: Any, tree: Tree, tensors: Mapping[str, Tensor]) -> object:
    """A copy of the value, in its own container types, around other tensors."""
    if isinstance(tree, Leaf):
        return tensors[tree.key].item() if type(value) is int else tensors[tree.key]
    if isinstance(tree, Items):
        items = [_refill(item, child, tensors) for item, child in zip(value, tree.items, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(tree, Fields):
        old = fields_of(value) or {}
        fields = {name: _refill(old[name], child, tensors) for name, child in tree.fields.items()}
        if not isinstance(value, Mapping):
            return dataclasses.replace(value, **fields)
        fresh = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for name, field in fields.items():
            fresh[name] = field
        return fresh
    return value


def as_arguments(args: object, kwargs: object) -> tuple[tuple[object, ...], dict[str, object]]:
    """An example as the user gave it. A single tensor may stand for the tuple."""
    if isinstance(args, Tensor | np.ndarray):
        args = (args,)
    if not isinstance(args, list | tuple | None) or not isinstance(kwargs, Mapping | None):
        raise BuildError("Expected args to be a tuple and kwargs a mapping. For a batch in a dict, pass kwargs=batch.")
    return tuple(args or ()), dict(kwargs or {})


def _named(forward: Callable[..., object], args: Args, kwargs: Kwargs, title: str) -> list[tuple[Parameter, object]]:
    """Each argument that the model takes, in its own order, with the example's value. Trees are filled in later."""
    signature = inspect.signature(forward)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise BuildError(
            f"The example does not fit {title}({', '.join(signature.parameters)}): {error}. "
            "Pass one batch as args=(...) or kwargs={...}."
        ) from error
    found, in_order = [], True
    for name, declared in signature.parameters.items():
        in_order = in_order and declared.kind is not declared.KEYWORD_ONLY
        if declared.kind is declared.VAR_POSITIONAL:
            found += [(Parameter(f"{name}_{n}", Fixed(None)), value) for n, value in enumerate(given.get(name, ()))]
        elif declared.kind is declared.VAR_KEYWORD:
            found += [(Parameter(key, Fixed(None), False), value) for key, value in given.get(name, {}).items()]
        elif name in given:
            default = _is_constant(given[name]) and _is_constant(declared.default) and given[name] == declared.default
            found.append((Parameter(name, Fixed(None), in_order, optional=default), given[name]))
        elif _is_constant(declared.default):
            found.append((Parameter(name, Fixed(None), in_order, optional=True), declared.default))
        else:
            in_order = False
    return found


class Batch:
    """The example's arguments and target.

    ``tensors`` are the example's, by key: each a contiguous copy on the CPU, so that none aliases another.
    ``differentiable`` has the keys of those that get a gradient in a stage.
    A program does not know its model's own order of arguments, so its keywords go ``by_name`` only.
    """

    def __init__(
        self,
        forward: Callable,
        args: Args,
        kwargs: Kwargs,
        target: object,
        by_name: bool,
        title: str = "the model's forward",
    ) -> None:
        named = _named(forward, args, kwargs, title)
        if by_name:
            named = [(Parameter(p.name, p.tree, p.name not in kwargs), value) for p, value in named]
        self.positional = [parameter.name for parameter, _ in named[: len(args)]]
        self.keywords = list(kwargs)
        self.example_call = forward, tuple(args), dict(kwargs)
        self.target: str | None = None
        if target is not None:
            self.target = "loss_target" if any(parameter.name == "target" for parameter, _ in named) else "target"
            named.append((Parameter(self.target, Fixed(None)), target))
        found: Tensors = {}
        self.parameters: tuple[Parameter, ...] = ()
        for parameter, value in named:
            tree = describe(value, parameter.name, found) or Fixed(None)
            optional = parameter.optional or (parameter.name in kwargs and _is_constant(value))
            self.parameters += (Parameter(parameter.name, tree, parameter.positional, optional),)
        self._values = {parameter.name: value for parameter, value in named}
        for key, tensor in found.items():
            if tensor.layout is not torch.strided or tensor.is_meta or dtype_name(tensor.dtype) not in ITEM_SIZE:
                raise BuildError(f"The input {key!r} is not a dense tensor of one of {', '.join(ITEM_SIZE)}.")
            if tensor.numel() == 0:
                raise BuildError(f"The example's {key!r} is empty, so nothing could be checked. Pass a real batch.")
        self.target_keys = [key for key in found if key.partition(".")[0] == self.target]
        floating = [key for key, tensor in found.items() if tensor.is_floating_point() or tensor.is_complex()]
        self.differentiable = [key for key in floating if found[key].requires_grad] or floating
        self.tensors = {key: cpu_copy(tensor.detach()) for key, tensor in found.items()}

    def given(self, *, grouped: bool) -> dict[str, Tree]:
        """The arguments that the example gives, in the function's order. ``*args`` and ``**kwargs`` may each be one."""
        trees = {p.name: p.tree for p in self.parameters if p.name in (*self.positional, *self.keywords, self.target)}
        if not grouped:
            return trees
        signature, found = inspect.signature(self.example_call[0]), dict[str, Tree]()
        for name, value in signature.bind(*self.example_call[1], **self.example_call[2]).arguments.items():
            match signature.parameters[name].kind:
                case inspect.Parameter.VAR_POSITIONAL:
                    found[name] = Items(tuple(trees[f"{name}_{n}"] for n in range(len(value))))
                case inspect.Parameter.VAR_KEYWORD:
                    found[name] = Fields({key: trees[key] for key in value})
                case _:
                    found[name] = trees[name]
        return found | ({self.target: trees[self.target]} if self.target else {})

    def take_as_tensors(self, numbers: Sequence[Fixed]) -> None:
        """Make these whole numbers of the parameters' trees scalar tensors. A call still gets them as numbers."""

        def changed(tree: Tree, key: str) -> Tree:
            if isinstance(tree, Items):
                return Items(tuple(changed(item, f"{key}.{n}") for n, item in enumerate(tree.items)))
            if isinstance(tree, Fields):
                return Fields({name: changed(field, f"{key}.{name}") for name, field in tree.fields.items()})
            if isinstance(tree, Fixed) and any(tree is number for number in numbers):
                self.tensors[key] = torch.tensor(tree.value)
                return Leaf(key)
            return tree

        trees = [changed(each.tree, each.name) for each in self.parameters]
        self.parameters = tuple(
            old if tree == old.tree else Parameter(old.name, tree, old.positional)
            for old, tree in zip(self.parameters, trees, strict=True)
        )
        self.tensors = {key: self.tensors[key] for tree in trees for key in leaves(tree)}

    def call(self, tensors: Mapping[str, Tensor]) -> tuple[Args, Kwargs, object]:
        """The model's positional and keyword arguments, and the target."""
        values = {p.name: _refill(self._values[p.name], p.tree, tensors) for p in self.parameters}
        target = values[self.target] if self.target else None
        return [values[name] for name in self.positional], {name: values[name] for name in self.keywords}, target
