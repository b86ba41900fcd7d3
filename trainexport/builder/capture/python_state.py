"""The Python values that a module's forward pass could change: its attributes, and what is a few steps from them."""

import argparse
import collections
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

Place = tuple[str, str]  # a layer, and the path from it to a value
_DEPTH, _MAX_ITEMS = 3, 1000
_SEQUENCES = (list, tuple, collections.deque)
_LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {"torch", "numpy", "trainexport"}


def _is_own(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] not in _LIBRARIES


def _inside(value: Any) -> Any:
    """The container that a value is, or that holds its attributes."""
    if isinstance(value, (dict, set, *_SEQUENCES)):
        return value
    plain = isinstance(value, types.SimpleNamespace | argparse.Namespace) or _is_own(type(value))
    return getattr(value, "__dict__", None) if plain and not isinstance(value, nn.Module | type) else None


def _walk(path: str, container: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if container is None or id(container) in seen:
        return
    seen.add(id(container))
    yield path, container
    if depth and (not path or len(container) <= _MAX_ITEMS):
        for name, value in _items(path, container):
            yield from _walk(name, _inside(value), depth - 1, seen)


def _items(path: str, container: Any) -> Iterator[tuple[str, Any]]:
    pairs = container.items() if isinstance(container, Mapping) else enumerate(container)
    return ((f"{path}.{key}" if path else str(key), value) for key, value in list(pairs))


def containers(module: nn.Module) -> dict[Place, Any]:
    """Each layer's attribute table, and the containers and plain objects' tables that it leads to."""
    seen: set[int] = set()
    layers = module.named_modules()
    return {(name, path): each for name, layer in layers for path, each in _walk("", vars(layer), _DEPTH, seen)}


def _shared_tables(module: nn.Module) -> dict[Place, Mapping[str, Any]]:
    """The attributes of the layers' own classes, and the globals of those classes' files."""
    kinds = {kind: name for name, layer in module.named_modules() for kind in type(layer).__mro__ if _is_own(kind)}
    files = {kind.__module__: name for kind, name in kinds.items() if kind.__module__ in sys.modules}
    tables: dict[Place, Mapping[str, Any]] = {(name, kind.__name__): vars(kind) for kind, name in kinds.items()}
    return tables | {(name, file): vars(sys.modules[file]) for file, name in files.items()}


def numbers(module: nn.Module) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    for (layer, path), container in (containers(module) | _shared_tables(module)).items():
        for name, value in _items(path, container) if not isinstance(container, set) else ():
            if isinstance(value, int | float | np.number) and value == value:
                found[layer, name] = value
            elif type(value) is itertools.count:
                found[layer, name] = repr(value)
    return found


def lengths(module: nn.Module) -> dict[Place, int]:
    return {place: len(container) for place, container in containers(module).items() if place[1]}
