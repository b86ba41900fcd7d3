"""Which axes of the inputs are dynamic, and what tracing learnt about their sizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainexport._torch import fakes
from trainexport.artifact.signature import Dim, Fields, Items, Leaf, Tree, fields_of
from trainexport.capture.batch import Batch, Tensors
from trainexport.errors import BuildError, suggest
from trainexport.ir import edit


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of size ``scale * root + offset``. Axes with the same ``root`` share it.

    A ``required`` axis that the model pins to one size is an error; any other just becomes static.
    """

    root: str
    name: str = ""
    low: int = 1
    high: int | None = None
    scale: int = 1
    offset: int = 0
    required: bool = False

    @property
    def smallest(self) -> int:
        return self.low * self.scale + self.offset


Axes = dict[tuple[str, int], Axis]


def batch_axes(tensors: Tensors, tied: bool = True) -> Axes:
    """The first axis of every input: ``tied`` where the example's sizes are equal, or else left for tracing to tie."""
    return {(key, 0): Axis(str(len(tensor)) if tied else key) for key, tensor in tensors.items() if tensor.dim()}


def _axis(key: str, axis: int, spec: Any) -> Axis | None:
    kind = getattr(getattr(spec, "type", None), "name", None)  # Dim.AUTO, Dim.DYNAMIC and Dim.STATIC
    if spec is None or isinstance(spec, int) or kind == "STATIC":
        return None
    if kind is None and not isinstance(spec, torch.export.Dim):
        raise BuildError(f"Expected a torch.export.Dim or None for axis {axis} of {key!r}, and found {spec!r}.")
    root = getattr(spec, "root", spec)
    low, high = max(root.min or 1, 1), fakes.upper_limit(root.max)
    if kind is not None:
        return Axis(f"{key}/{axis}", "", low, high, required=kind == "DYNAMIC")
    offset, one = (spec.fn(0), spec.fn(1)) if root is not spec else (0, 1)
    return Axis(root.__name__, root.__name__, low, high, one - offset, offset, required=True)


def _walk(tree: Tree, spec: Any, tensors: Tensors, where: str, found: Axes) -> None:
    if spec is None:
        return
    if isinstance(tree, Leaf) and isinstance(spec, dict | list | tuple):
        rank = tensors[tree.key].dim()
        for axis, each in spec.items() if isinstance(spec, dict) else enumerate(spec):
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise BuildError(f"dynamic_shapes names the axis {axis!r} of {tree.key!r}, which has {rank} axes.")
            if dynamic := _axis(tree.key, axis % rank, each):
                found[tree.key, axis % rank] = dynamic
    elif isinstance(tree, Items) and isinstance(spec, list | tuple) and len(spec) == len(tree.items):
        for position, (child, each) in enumerate(zip(tree.items, spec, strict=True)):
            _walk(child, each, tensors, f"{where}[{position}]", found)
    elif isinstance(tree, Fields) and (fields := fields_of(spec)) is not None:
        for name, each in fields.items():
            if name not in tree.fields:
                raise BuildError(f"{where} names {name!r}, which the example lacks.{suggest(str(name), tree.fields)}")
            _walk(tree.fields[name], each, tensors, f"{where}[{name!r}]", found)
    else:
        raise BuildError(f"{where} does not have the structure of the example, as torch.export would need it to.")


def declared_axes(batch: Batch, dynamic_shapes: Any) -> Axes:
    """The axes that ``dynamic_shapes`` makes dynamic, written as for ``torch.export``."""
    trees = {parameter.name: parameter.tree for parameter in batch.parameters}
    if isinstance(dynamic_shapes, list | tuple):
        names = [*batch.positional, *batch.keywords, *([batch.target] if batch.target else [])]
        if len(dynamic_shapes) not in (len(names), len(names) - bool(batch.target)):
            raise BuildError(
                f"Expected dynamic_shapes to have an item for each of {names}, and found {len(dynamic_shapes)}."
            )
        dynamic_shapes = dict(zip(names, dynamic_shapes, strict=False))
    found: Axes = {}
    _walk(Fields(trees), dynamic_shapes, batch.tensors, "dynamic_shapes", found)
    return found


def with_target_axes(batch: Batch, axes: Axes) -> Axes:
    """An attached target follows the inputs: its first axis is dynamic, and the others too if a later input axis is."""
    keys = [key for key in batch.tensors if key.partition(".")[0] == batch.target]
    if not axes or any(key in keys for key, _ in axes):
        return axes
    depth = None if any(axis for _, axis in axes) else 1
    followers = [(key, axis) for key in keys for axis in range(batch.tensors[key].dim())[:depth]]
    wanted = [(key, axis) for key, axis in followers if axis == 0 or batch.tensors[key].shape[axis] > 1]
    rows = {len(batch.tensors[key]): each for (key, axis), each in reversed(axes.items()) if axis == 0}
    tied = {(key, 0): rows[size] for key, axis in wanted if axis == 0 and (size := len(batch.tensors[key])) in rows}
    return axes | {(key, axis): Axis(f"{key}/{axis}") for key, axis in wanted} | tied


def widened(tensors: Tensors, axes: Axes) -> Tensors:
    """The example, repeated along each dynamic axis of size 1, which tracing would take for a constant."""
    found = dict(tensors)
    for key, axis in axes:
        if found[key].shape[axis] == 1:
            found[key] = torch.cat([found[key]] * 2, axis)
    return found


def fake_inputs(tensors: Tensors, axes: Axes, mode: fakes.FakeTensorMode) -> Tensors:
    roots: dict[str, tuple[int, Any]] = {}
    found = {}
    for key, tensor in tensors.items():
        shape = list(tensor.shape)
        for position, size in enumerate(shape):
            if axis := axes.get((key, position)):
                example, rest = divmod(size - axis.offset, axis.scale)
                expected = roots[axis.root][0] if axis.root in roots else example
                if rest or example != expected or not axis.low <= example <= (axis.high or example):
                    raise BuildError(
                        f"Axis {position} of the example's {key!r} is {size}, which dynamic_shapes rules out."
                    )
                if axis.root not in roots:
                    roots[axis.root] = (
                        example,
                        fakes.new_size(mode, f"size{len(roots)}", example, axis.low, axis.high),
                    )
                shape[position] = roots[axis.root][1] * axis.scale + axis.offset
        with mode:
            found[key] = torch.empty(shape, dtype=tensor.dtype)
    return found


def traced_dims(
    traced: Tensors, tensors: Tensors, axes: Axes, mode: fakes.FakeTensorMode
) -> tuple[dict[Any, str], dict[str, Dim], dict[tuple[str, int], str], list[str]]:
    """Each surviving symbol as a size expression, each dimension's range, the axes that name one, and constraints."""
    sizes: Mapping[tuple[str, int], Any] = {(key, n): traced[key].shape[n] for key, n in axes}
    expressions = {at: fakes.expression_of(size) for at, size in sizes.items() if not isinstance(size, int)}
    for (key, position), axis in axes.items():
        if axis.required and not getattr(expressions.get((key, position)), "free_symbols", None):
            raise BuildError(
                f"Axis {position} of {key!r} cannot be dynamic: the model pins it to {tensors[key].shape[position]}, "
                "as a Python loop over it (a recurrent layer's time axis, for one) or a fixed reshape does. "
                "Leave it out of dynamic_shapes, and pad each batch to that size."
            )
    namer, names, dims, naming, constraints = edit.Namer(), {}, {}, {}, []
    for at in sorted(expressions, key=lambda at: (not expressions[at].is_Symbol, not axes[at].name)):
        expression = expressions[at]
        if len(expression.free_symbols) != 1 or (symbol := min(expression.free_symbols)) in names:
            continue
        stem = ("batch", "length")[at[1]] if at[1] == 0 or (at[1] == 1 and traced[at[0]].dim() < 4) else "size"
        naming[at] = name = namer(axes[at].name if axes[at].name and expression.is_Symbol else stem)
        offset, scale = int(expression.subs(symbol, 0)), int(expression.coeff(symbol))
        if expression != symbol * scale + offset or scale < 1:
            raise BuildError(f"Axis {at[1]} of {at[0]!r} has the size {expression}, which a signature cannot state.")
        # No axis may show the symbol itself (they are all 2 * n, say). The dimension is then this axis's size.
        names[symbol] = name if expression.is_Symbol else f"(({name} - {offset}) // {scale})"
        constraints += [f"({name} - {offset}) % {scale} == 0"] if scale > 1 else []
        low, high = fakes.size_range(mode, symbol)
        low = low if low > 2 else max(axes[other].low for other, each in expressions.items() if each == expression)
        low = low if expression.is_Symbol else max(low, 2)
        dims[name] = Dim(low * scale + offset, tensors[at[0]].shape[at[1]], high and high * scale + offset)
    return names, dims, naming, constraints
