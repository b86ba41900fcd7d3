"""The dynamic axes as symbolic sizes, and what a trace learnt about them as a signature's dimensions."""

from collections.abc import Mapping
from dataclasses import dataclass

import sympy
import torch
from msgspec.structs import replace

from trainexport._torch import fakes
from trainexport.artifact.signature import Dim
from trainexport.capture.batch import Tensors
from trainexport.capture.shapes import Axes
from trainexport.errors import BuildError
from trainexport.ir import edit, sizes
from trainexport.ir.graph import Graph, Input


def fake_inputs(example: Tensors, axes: Axes, mode: fakes.FakeTensorMode) -> Tensors:
    """Fake tensors like the example's, with a symbolic size for each root of the dynamic axes."""
    examples: dict[str, int] = {}
    roots: dict[str, torch.SymInt] = {}
    found = {}
    for key, tensor in example.items():
        shape: list[int | torch.SymInt] = list(tensor.shape)
        for position, size in enumerate(tensor.shape):
            if axis := axes.get((key, position)):
                root, rest = divmod(size - axis.offset, axis.scale)
                if rest or root != examples.setdefault(axis.root, root) or not axis.low <= root <= (axis.high or root):
                    raise BuildError(
                        f"Axis {position} of the example's {key!r} is {size}, which dynamic_shapes rules out."
                    )
                if axis.root not in roots:
                    roots[axis.root] = fakes.new_size(mode, f"size{len(roots)}", root, axis.low, axis.high)
                shape[position] = roots[axis.root] * axis.scale + axis.offset
        found[key] = fakes.empty(mode, shape, tensor.dtype)
    return found


def _usual_name(position: int, rank: int) -> str:
    if position == 0:
        return "batch"
    if rank in (4, 5):
        return "channels" if position == 1 else ("depth", "height", "width")[position - rank]
    return "length" if position == 1 and rank < 4 else "size"


@dataclass(frozen=True)
class Limit:
    """A condition on sizes that a trace assumed, and the place in the code that made it do so."""

    condition: sympy.Basic
    symbols: Mapping[sympy.Symbol, str]
    place: str

    def excludes(self, dims: Mapping[str, int]) -> bool:
        known = {symbol: size for symbol, size in self.symbols.items() if sizes.names(size) <= dims.keys()}
        try:
            return bool(self.condition.subs({s: sizes.evaluate(n, dims) for s, n in known.items()}) == sympy.false)
        except (ArithmeticError, AssertionError):  # an earlier condition keeps it from these sizes
            return False


class Dimensions:
    """The dimensions that are left after a trace on the fake inputs ``traced``.

    ``symbols`` has each surviving symbol as a size expression, and ``dims`` has each dimension's range.
    ``names`` has the axes after which a dimension is named.
    """

    def __init__(self, traced: Tensors, example: Tensors, axes: Axes, mode: fakes.FakeTensorMode) -> None:
        self.symbols: dict[sympy.Symbol, str] = {}
        self.dims: dict[str, Dim] = {}
        self.names: dict[tuple[str, int], str] = {}
        self.constraints: list[str] = []
        dynamic: dict[tuple[str, int], sympy.Expr] = {}
        for key, position in axes:
            size = traced[key].shape[position]
            if isinstance(size, torch.SymInt) and fakes.expression_of(size).free_symbols:
                dynamic[key, position] = fakes.expression_of(size)
        namer = edit.Namer()
        for key, position in sorted(dynamic, key=lambda at: (not dynamic[at].is_Symbol, not axes[at].name)):
            size = dynamic[key, position]
            if len(size.free_symbols) != 1 or (symbol := min(size.free_symbols)) in self.symbols:
                continue
            offset, scale = int(size.subs(symbol, 0)), int(size.coeff(symbol))
            if size != symbol * scale + offset or scale < 1:
                raise BuildError(f"Axis {position} of {key!r} has the size {size}, which a signature cannot state.")
            declared = axes[key, position].name if size.is_Symbol else ""
            self.names[key, position] = name = namer(declared or _usual_name(position, example[key].dim()))
            # No axis may show the symbol itself (they are all 2 * n, say). The dimension is then this axis's size.
            self.symbols[symbol] = name if size.is_Symbol else f"(({name} - {offset}) // {scale})"
            if scale > 1:
                self.constraints.append(f"({name} - {offset}) % {scale} == 0")
            low, high = fakes.size_range(mode, symbol)
            if low <= 2:  # tracing starts every size at 2, so go by what was asked for
                asked = max(axes[at].low for at, other in dynamic.items() if other == size)
                low = asked if size.is_Symbol else max(asked, 2)
            self.dims[name] = Dim(low * scale + offset, example[key].shape[position], high and high * scale + offset)

    def in_inputs(self, graph: Graph) -> Graph:
        """The graph with each dimension's bare name on the axis that it is named after, which so defines it."""

        def named(port: Input) -> Input:
            shape = tuple(self.names.get((port.key, axis), size) for axis, size in enumerate(port.value.dims))
            return replace(port, value=replace(port.value, shape=shape))

        return replace(graph, inputs=tuple(named(port) if port.role == "batch" else port for port in graph.inputs))
