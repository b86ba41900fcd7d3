"""Which axes of the inputs are dynamic: by default, or as ``dynamic_shapes`` says."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainexport._torch import fakes
from trainexport.artifact.signature import Fields, Fixed, Items, Leaf, Tree, fields_of
from trainexport.capture.batch import Batch, Tensors
from trainexport.errors import BuildError, suggest

_HOW_PINNED = "as a Python loop over an axis, a fixed reshape or a conversion to a Python number does"


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of size ``scale * root + offset``. Axes with the same ``root`` share it.

    A ``required`` axis that the model pins to one size is an error; any other just becomes static. That draws a
    warning, unless the axis is only ``tried``, as a target's later axes are: they may well hold classes.
    """

    root: str
    name: str = ""
    low: int = 1
    high: int | None = None
    scale: int = 1
    offset: int = 0
    required: bool = False
    tried: bool = False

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


class _Declared:
    """What ``dynamic_shapes`` makes dynamic: axes, and whole numbers among the arguments."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.axes: Axes = {}
        self.numbers: list[Fixed] = []

    def collect(self, tree: Tree, spec: object, where: str) -> None:
        """Add what ``spec`` says about this part of the example."""
        if spec is None:
            return
        if isinstance(tree, Fields) and isinstance(spec, list | tuple) and len(spec) == len(tree.fields):
            spec = dict(zip(tree.fields, spec, strict=True))  # as torch.export has it for a dataclass
        if isinstance(tree, Leaf) and isinstance(spec, dict | list | tuple):
            self._of_tensor(tree.key, spec.items() if isinstance(spec, dict) else enumerate(spec))
        elif isinstance(tree, Fixed) and type(tree.value) is int and not isinstance(spec, dict | list | tuple):
            if _axis(where, 0, spec):
                self.numbers.append(tree)
        elif isinstance(tree, Items) and isinstance(spec, list | tuple) and len(spec) == len(tree.items):
            for position, (child, each) in enumerate(zip(tree.items, spec, strict=True)):
                self.collect(child, each, f"{where}[{position}]")
        elif isinstance(tree, Fields) and (fields := fields_of(spec)) is not None:
            for name, each in fields.items():
                if name not in tree.fields:
                    raise BuildError(
                        f"{where} names {name!r}, which the example lacks.{suggest(str(name), tree.fields)}"
                    )
                self.collect(tree.fields[name], each, f"{where}[{name!r}]")
        else:
            raise BuildError(f"{where} does not have the structure of the example, as torch.export would need it to.")

    def _of_tensor(self, key: str, specs: Iterable[tuple[object, object]]) -> None:
        rank = self._tensors[key].dim()
        for axis, each in specs:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise BuildError(f"dynamic_shapes names the axis {axis!r} of {key!r}, which has {rank} axes.")
            if dynamic := _axis(key, axis % rank, each):
                self.axes[key, axis % rank] = dynamic


def _read(batch: Batch, trees: dict[str, Tree], dynamic_shapes: object) -> _Declared:
    if isinstance(dynamic_shapes, list | tuple):
        if len(dynamic_shapes) not in (len(trees), len(trees) - bool(batch.target)):
            raise BuildError(
                f"Expected dynamic_shapes to have an item for each of {list(trees)}, and found {len(dynamic_shapes)}."
            )
        dynamic_shapes = dict(zip(trees, dynamic_shapes, strict=False))
    else:
        trees = {parameter.name: parameter.tree for parameter in batch.parameters} | trees
    found = _Declared(batch.tensors)
    found.collect(Fields(trees), dynamic_shapes, "dynamic_shapes")
    return found


def declared_axes(batch: Batch, dynamic_shapes: Any) -> Axes:
    """The axes that ``dynamic_shapes`` makes dynamic, written as for ``torch.export``.

    The whole numbers that it makes dynamic become tensors of the batch.
    """
    if callable(getattr(dynamic_shapes, "dynamic_shapes", None)):  # a ShapesCollection, or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(*batch.example_call)
    try:
        found = _read(batch, batch.given(grouped=True), dynamic_shapes)
    except BuildError:  # it may have an item for each of the *args and **kwargs, and not one for them all
        if batch.given(grouped=True) == batch.given(grouped=False):
            raise
        found = _read(batch, batch.given(grouped=False), dynamic_shapes)
    batch.take_as_tensors(found.numbers)
    return found.axes


def _pins_in_words(pins: Mapping[tuple[str, int], str], tensors: Tensors) -> list[str]:
    by_place: dict[str, list[str]] = {}
    for (key, position), place in pins.items():
        by_place.setdefault(place, []).append(f"axis {position} of {key!r} to {tensors[key].shape[position]}")
    return [f"{place} pins {' and '.join(axes)}" for place, axes in by_place.items()]


def about_pins(pins: Mapping[tuple[str, int], str], tensors: Tensors, *, is_default: bool) -> str:
    """The warning about axes that did not stay dynamic. By default, those were the batch's rows."""
    if is_default:
        return f"The model pins its batch size to the example's in {next(iter(pins.values()))}, {_HOW_PINNED}."
    listed = "; ".join(_pins_in_words(pins, tensors))
    return f"An axis that was to be dynamic takes only the example's size: {listed}, {_HOW_PINNED}."


def require_dynamic(axes: Axes, pins: Mapping[tuple[str, int], str], tensors: Tensors) -> None:
    if required := {at: place for at, place in pins.items() if axes[at].required}:
        key, position = next(iter(required))
        raise BuildError(
            f"Axis {position} of {key!r} cannot be dynamic: {'; '.join(_pins_in_words(required, tensors))}, "
            f"{_HOW_PINNED}. Leave it out of dynamic_shapes, and pad each batch to that size."
        )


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
                found[key, position] = Axis(f"{key}/{position}", tried=True)
    return found


def widened(tensors: Tensors, axes: Axes) -> Tensors:
    """The example, repeated along each dynamic axis whose root is 1, which tracing would take for a constant."""
    found = dict(tensors)
    for (key, position), axis in axes.items():
        size = found[key].shape[position]
        if size == axis.scale + axis.offset and axis.high != 1:
            found[key] = found[key].index_select(position, torch.arange(size + axis.scale) % size)
    return found
