"""Checking a call against a signature: structure, dtypes, shapes and the ranges of dynamic dimensions."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from trainexport.artifact.signature import (
    Fields,
    Fixed,
    Items,
    Leaf,
    Signature,
    TensorType,
    Tree,
    constraint_in_words,
    fields_of,
)
from trainexport.backends.protocol import Array
from trainexport.errors import InputError, some, suggest
from trainexport.ir import conditions, sizes
from trainexport.ir.graph import shape_text

_REMEMBERED_SHAPES = 1024


def _kind(value: object) -> str:
    """What an error calls a value: a plain one by itself, and any other by its type."""
    return repr(value) if value is None or isinstance(value, bool | int | float | str) else f"a {type(value).__name__}"


def _collect(tree: Tree, value: object, where: str, found: dict[str, object]) -> None:
    """Put the value's tensors into ``found`` by key, or raise InputError if its structure is not the tree's."""
    if isinstance(tree, Leaf):
        found[tree.key] = value
    elif isinstance(tree, Fixed):
        value = value.item() if isinstance(value, np.generic) else value
        if not (value is None or isinstance(value, bool | int | float | str)) or value != tree.value:
            raise InputError(
                f"Expected {where} to be {tree.value!r}, as it was at build time, and found {_kind(value)}. "
                "Only tensors can change between calls: build again with this input as a tensor."
            )
    elif isinstance(tree, Items):
        if not isinstance(value, list | tuple) or len(value) != len(tree.items):
            seen = f"{len(value)} items" if isinstance(value, list | tuple) else _kind(value)
            raise InputError(f"Expected {where} to be a list or tuple of {len(tree.items)} items, and found {seen}.")
        for position, (item, child) in enumerate(zip(value, tree.items, strict=True)):
            _collect(child, item, f"{where}[{position}]", found)
    elif isinstance(tree, Fields):
        fields = fields_of(value)
        if fields is None or set(fields) != set(tree.fields):
            seen = _kind(value) if fields is None else f"the keys {some(fields, 20)}"
            raise InputError(f"Expected {where} to be a mapping of {some(tree.fields, 20)}, and found {seen}.")
        for name, child in tree.fields.items():
            _collect(child, fields[name], f"{where}[{name!r}]", found)


def dimensions(signature: Signature, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The dynamic dimensions of a batch with these shapes. Raises InputError if the graph does not take it."""
    dims: dict[str, int] = {}
    origin: dict[str, str] = {}
    for (key, tensor), shape in zip(signature.tensors.items(), shapes, strict=True):
        if len(shape) != len(tensor.shape):
            raise InputError(f"Expected {key!r} to have shape {shape_text(tensor.shape)}, and found {list(shape)}.")
        for size, found in zip(tensor.shape, shape, strict=True):
            if isinstance(size, str) and size in signature.dims and size not in dims:
                dims[size], origin[size] = found, key
    for name, size in dims.items():
        dim = signature.dims[name]
        if size < dim.min or (dim.max is not None and size > dim.max):
            allowed = f"at least {dim.min}" if dim.max is None else f"from {dim.min} to {dim.max}"
            note = f" {dim.note}" if size == 1 and dim.note else ""
            raise InputError(f"Expected {name} to be {allowed}, and found {size} in {origin[name]!r}.{note}")
    for constraint in signature.constraints:
        if not conditions.holds(constraint, dims):
            known = ", ".join(f"{name} = {dims[name]}" for name in sorted(sizes.names(constraint)))
            raise InputError(
                f"This batch has {known}, but {constraint_in_words(signature.dims, constraint, dims)}. "
                "Use other sizes, or build another artifact from an example of this size."
            )
    for (key, tensor), shape in zip(signature.tensors.items(), shapes, strict=True):
        for size, found in zip(tensor.shape, shape, strict=True):
            if sizes.evaluate(size, dims) == found:
                continue
            problem = f"Expected {key!r} to have shape {shape_text(tensor.shape)}, and found {list(shape)}."
            if isinstance(size, int):
                raise InputError(f"{problem} {signature.static_note}".strip())
            known = ", ".join(f"{name} is {dims[name]} in {origin[name]!r}" for name in sorted(sizes.names(size)))
            raise InputError(f"{problem} Here {known}.")
    return dims


class InputChecker:
    """Turns the arguments of a call into the graph's tensors."""

    def __init__(self, signature: Signature, accept: Callable[[object, str], Array]) -> None:
        self.signature, self._accept = signature, accept
        self._dtypes = [tensor.dtype for tensor in signature.tensors.values()]
        self._good_shapes: set[tuple[Sequence[int], ...]] = set()
        self._positional = [p.name for p in signature.parameters if p.positional and p.name != signature.target]
        # When the call is nothing but its tensors in order, there is no structure to check.
        required = [p for p in signature.parameters if not p.optional]
        names = [p.name for p in required if p.name != signature.target]
        plain = all(isinstance(p.tree, Leaf) for p in required) and names == self._positional[: len(names)]
        self._plain_count = len(required) if plain else -1

    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Array]:
        values = args if len(args) == self._plain_count and not kwargs else self._flatten(args, kwargs)
        try:
            tensors = list(map(self._accept, values, self._dtypes))
        except TypeError:  # again, slowly, to say which one it was
            tensors = list(map(self._accept_or_explain, self.signature.tensors, values))
        shapes = tuple([tensor.shape for tensor in tensors])
        if shapes not in self._good_shapes:
            dimensions(self.signature, shapes)
            if len(self._good_shapes) < _REMEMBERED_SHAPES:
                self._good_shapes.add(shapes)
        return tensors

    def _accept_or_explain(self, key: str, value: object) -> Array:
        dtype = self.signature.tensors[key].dtype
        if type(value) is int and abs(value) < 2**63 and self.signature.tensors[key] == TensorType("int64", ()):
            value = np.array(value, np.int64)
        try:
            return self._accept(value, dtype)
        except TypeError as found:
            raise InputError(
                f"Expected {key!r} to be a tensor or NumPy array of {dtype}, and found {found}. Convert it first."
            ) from None

    def _flatten(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """Bind the arguments as Python would, with the target last, and give their tensors in the graph's order."""
        signature, given = self.signature, dict(kwargs)
        usage = f"The arguments are ({', '.join(p.name for p in signature.parameters if not p.optional)})."
        needed = [p for p in signature.parameters if not p.optional and p.name not in given]
        if signature.target and signature.target not in given and len(args) >= len(needed):
            *args, given[signature.target] = args
        if len(args) > len(self._positional):
            raise InputError(f"Found too many positional arguments. {usage}")
        for name, value in zip(self._positional, args, strict=False):
            if name in given:
                raise InputError(f"{name!r} was given both by position and by name. {usage}")
            given[name] = value
        names = [parameter.name for parameter in signature.parameters]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"Found the unknown argument {unknown[0]!r}.{suggest(unknown[0], names)} {usage}")
        found: dict[str, object] = {}
        for parameter in signature.parameters:
            if parameter.name in given:
                _collect(parameter.tree, given[parameter.name], parameter.name, found)
            elif not parameter.optional:
                raise InputError(f"The argument {parameter.name!r} is missing. {usage}")
        return [found[key] for key in signature.tensors]
