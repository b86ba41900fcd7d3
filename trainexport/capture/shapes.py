"""Which axes of the inputs are dynamic: by default, or as ``dynamic_shapes`` says."""

from dataclasses import dataclass
from typing import Any

import torch

from trainexport._torch import fakes
from trainexport.artifact.signature import Fields, Items, Leaf, Tree, fields_of
from trainexport.capture.batch import Batch, Tensors
from trainexport.errors import BuildError, suggest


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


Axes = dict[tuple[str, int], Axis]  # by the input's key and the axis's position


def batch_axes(tensors: Tensors, tied: bool = True) -> Axes:
    """The first axis of every input: ``tied`` where the example's sizes are equal, or else left for tracing to tie."""
    return {(key, 0): Axis(str(len(tensor)) if tied else key) for key, tensor in tensors.items() if tensor.dim()}


def _axis(key: str, axis: int, spec: Any) -> Axis | None:
    """The axis that one item of ``dynamic_shapes`` describes, or None if it is static."""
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


def _collect(tree: Tree, spec: object, tensors: Tensors, where: str, found: Axes) -> None:
    """Add to ``found`` the dynamic axes that ``spec`` gives the tensors of this part of the example."""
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
            _collect(child, each, tensors, f"{where}[{position}]", found)
    elif isinstance(tree, Fields) and (fields := fields_of(spec)) is not None:
        for name, each in fields.items():
            if name not in tree.fields:
                raise BuildError(f"{where} names {name!r}, which the example lacks.{suggest(str(name), tree.fields)}")
            _collect(tree.fields[name], each, tensors, f"{where}[{name!r}]", found)
    else:
        raise BuildError(f"{where} does not have the structure of the example, as torch.export would need it to.")


def declared_axes(batch: Batch, dynamic_shapes: object) -> Axes:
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
    _collect(Fields(trees), dynamic_shapes, batch.tensors, "dynamic_shapes", found)
    return found


def with_target_axes(batch: Batch, axes: Axes) -> Axes:
    """An attached target follows the inputs: its first axis is dynamic, and the others too if a later input axis is."""
    if not axes or any(key in batch.target_keys for key, _ in axes):
        return axes
    beyond_first = any(position > 0 for _, position in axes)
    by_rows = {len(batch.tensors[key]): axis for (key, position), axis in reversed(axes.items()) if position == 0}
    found = dict(axes)
    for key in batch.target_keys:
        for position, size in enumerate(batch.tensors[key].shape):
            if position == 0:
                found[key, 0] = by_rows.get(size) or Axis(f"{key}/0")
            elif beyond_first and size > 1:
                found[key, position] = Axis(f"{key}/{position}")
    return found


def widened(tensors: Tensors, axes: Axes) -> Tensors:
    """The example, repeated along each dynamic axis of size 1, which tracing would take for a constant."""
    found = dict(tensors)
    for key, axis in axes:
        if found[key].shape[axis] == 1:
            found[key] = torch.cat([found[key]] * 2, axis)
    return found
