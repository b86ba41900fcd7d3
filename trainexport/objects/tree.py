"""Going through modules, optimizers, containers and plain objects, and giving each part of them a route."""

import ast
import collections
import contextlib
import enum
import math
import sys
import types
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainexport._torch import modules, optim
from trainexport.artifact.objects import Route

Step = str | int
Names = Mapping[int, str]  # the key of each of the modules' tensors, by its id

MAX_ITEMS = 10_000  # a longer container is not entered
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "trainexport"}
# The parts of those libraries whose objects hold what their user put there. Loggers, files and locks are left alone.
_OPEN_IN_TORCH = [
    f"torch.{part}" for part in ("nn", "optim", "distributions", "amp", "cuda.amp", "cpu.amp", "ao", "quasirandom")
]
_OPEN_PARTS = ("argparse", "collections", "types", "_thread", *_OPEN_IN_TORCH)
_TABLES = (modules.PARAMETERS, modules.BUFFERS, modules.CHILDREN)
_SEQUENCES = (list, tuple, collections.deque)


def is_library(module_name: object) -> bool:
    """Whether a module is Python's own, torch's, NumPy's or ours."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_open(kind: type) -> bool:
    """Whether the attributes of this class's objects are the user's business."""
    home = str(kind.__module__)
    return not is_library(home) or issubclass(kind, nn.Module) or home.startswith(_OPEN_PARTS)


def is_optimizer(value: object) -> bool:
    """A wrapper around an optimizer need not be derived from torch's class."""
    kind = type(value)
    if not callable(getattr(kind, "step", None)) or not kind.__dictoffset__:
        return False
    return hasattr(kind, "param_groups") or "param_groups" in vars(value)


def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return {name: each for table in tables for name, each in table.items() if type(each) is types.MemberDescriptorType}


def dotted(route: Route) -> str:
    """A route as the user would write it."""
    return ".".join(str(step).removeprefix("@").removeprefix("=") for step in route)


def _step_of(key: object, names: Names) -> Step | None:
    if type(key) is str:
        return f"@{key}" if key.startswith("@") else key
    if id(key) in names:
        return f"@{names[id(key)]}"
    if type(key) is int and abs(key) < 2**63:
        return key
    return f"@={key!r}" if _is_literal(key) else None


def _is_literal(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_literal, key))
    return key is None or type(key) in (bool, int, str) or (type(key) is float and math.isfinite(key))


def key_of(step: Step, weights: Mapping[str, Tensor]) -> object:
    """The key that a step stands for in a dict."""
    if isinstance(step, str) and step.startswith("@="):
        return ast.literal_eval(step[2:])
    if isinstance(step, str) and step.startswith("@"):
        return step[1:] if step.startswith("@@") else weights[step[1:]]
    return step


def _of_tensor(tensor: Tensor) -> dict[Step, object]:
    found: dict[Step, object] = {name: part for name, part in vars(tensor).items() if not modules.is_torchs_own(name)}
    if tensor.is_leaf and tensor.requires_grad:
        found["requires_grad"] = True
    if tensor.is_leaf and tensor.grad is not None:
        found["grad"] = tensor.grad
    return found


def _of_object(value: object) -> dict[Step, object]:
    found: dict[Step, object] = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    if isinstance(value, nn.Module):
        for table in _TABLES:
            found |= getattr(value, table)
        return {name: part for name, part in found.items() if name not in modules.BOOKKEEPING}
    return {name: part for name, part in found.items() if name not in optim.BOOKKEEPING}


def parts(value: Any, names: Names) -> dict[Step, object] | None:
    """What a value holds, by step. None for a value that is not entered."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return _of_tensor(value)
    if issubclass(kind, (dict, *_SEQUENCES)) and len(value) > MAX_ITEMS:
        return None
    if issubclass(kind, dict):
        steps = [_step_of(key, names) for key in dict.keys(value)]
        return None if None in steps else dict(zip(steps, dict.values(value), strict=True))  # type: ignore[arg-type]
    if issubclass(kind, _SEQUENCES):
        return dict(enumerate(value))
    is_data = issubclass(kind, int | float | str | set | type | enum.Enum | types.ModuleType)
    has_attributes = kind.__dictoffset__ or slots_of(kind)
    return _of_object(value) if has_attributes and is_open(kind) and not is_data else None


def table_of(value: object, name: Step) -> dict[Any, Any]:
    """The dict in which an object keeps the attribute of this name, or would keep it."""
    tables = [getattr(value, table) for table in _TABLES] if isinstance(value, nn.Module) else []
    return next((table for table in tables if name in table), vars(value))


@dataclass
class Tree:
    """Breadth first, so that an object that is held twice has its parts under its shortest route.

    Attributes:
        values: The value at each route. A container comes before its parts.
        first: The first route of each tensor and of each mutable container, by its id.
        entered: The routes whose parts are in ``values``.
    """

    values: dict[Route, Any] = field(default_factory=dict)
    first: dict[int, Route] = field(default_factory=dict)
    entered: set[Route] = field(default_factory=set)

    @classmethod
    def of(cls, roots: Mapping[str, object], names: Names, closed: Collection[int] = ()) -> "Tree":
        """The objects whose ids are ``closed`` are not entered. Tensors come last; an optimizer's last of all."""
        tree = cls()
        waiting: collections.deque[tuple[Route, Any]] = collections.deque(((n,), each) for n, each in roots.items())
        tensors: list[tuple[Route, Any]] = []
        while waiting or tensors:
            if not waiting:
                for route, tensor in sorted(tensors, key=lambda pair: "param_groups" in pair[0]):
                    waiting += tree._visit(route, tensor, names, closed)
                tensors = []
                continue
            route, value = waiting.popleft()
            if issubclass(type(value), Tensor):
                tensors.append((route, value))
            else:
                waiting += tree._visit(route, value, names, closed)
        return tree

    def _visit(self, route: Route, value: Any, names: Names, closed: Collection[int]) -> list[tuple[Route, Any]]:
        self.values[route] = value
        if id(value) in self.first or id(value) in closed or (found := parts(value, names)) is None:
            return []
        if not issubclass(type(value), tuple):
            self.first[id(value)] = route
        self.entered.add(route)
        return [((*route, step), part) for step, part in found.items()]

    def owned(self) -> set[int]:
        """The ids of the objects that it entered, and of the dicts in which they keep their attributes."""
        found = set(self.first)
        for value in map(self.values.__getitem__, self.entered):
            if type(value).__dictoffset__:
                found.add(id(object.__getattribute__(value, "__dict__")))
            if isinstance(value, nn.Module):
                found.update(id(getattr(value, table)) for table in _TABLES)
        return found
