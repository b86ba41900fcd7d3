"""The rules that guard indices. A row of the operator table names one for each argument that holds indices.

A rule is given the argument's name, and gives the indices to use in its place.
"""

from collections.abc import Callable

from trainexport.ir.graph import Argument, Ref
from trainexport.passes.guards.guarder import MASKS, Guarder, as_argument, as_bound, length_of, product


def _ids(g: Guarder, name: str) -> Argument:
    """Rows of an embedding table."""
    rows = as_bound(g.at.args["num_weights"]) if "num_weights" in g.at.args else g.operand("weight").dims[0]
    return g.index(g.operand(name), "ids", rows)


def _labels(g: Guarder, name: str) -> Argument:
    scores = g.operand("self")
    classes = length_of(scores, 1 if len(scores.dims) > 1 else 0)
    return g.index(g.operand(name), "class labels", classes, ignore=g.at.args.get("ignore_index"))


def _along_axis(g: Guarder, name: str, wraps: bool = False) -> Argument:
    """Places along the axis ``dim`` of ``self``."""
    return g.index(g.operand(name), "indices", length_of(g.operand("self"), g.at.args["dim"]), wraps)


def _advanced(g: Guarder, name: str) -> Argument:
    """A list, in which each item is indices for one axis of ``self``, a mask for several, or None."""
    found: list[Ref | None] = []
    shape, axis = g.operand("self").dims, 0
    for index in g.operands(name):
        if index is None:
            found.append(None)
            axis += 1
        elif index.dtype in MASKS:
            found.append(Ref(index.name))
            axis += len(index.dims)
        else:
            found.append(g.index(index, "indices", shape[axis], wraps=True))
            axis += 1
    return tuple(found)


def _flat(g: Guarder, name: str) -> Argument:
    """Places in ``self``, taken as one long vector."""
    return g.index(g.operand(name), "indices", product(g.operand("self").dims), wraps=True)


def _in_a_plane(g: Guarder, name: str) -> Argument:
    """Places in one channel of the result."""
    plane = g.at.result.dims[-2:] if g.row.name == "max_unpool2d" else g.at.result.dims[-3:]
    return g.index(g.operand(name), "indices", product(plane))


def _sorter(g: Guarder, name: str) -> Argument:
    return g.index(g.operand(name), "the sorter's indices", g.operand(name).dims[-1])


def _pivots(g: Guarder, name: str) -> Argument:
    """Rows of an LU factorisation, counted from 1."""
    if g.at.args.get("unpack_pivots") is False or g.at.phase == "backward":  # those come from a factorisation
        return g.at.args[name]
    rows, pivots = g.operand("LU" if "LU" in g.at.args else "LU_data").dims[-2], g.operand(name)
    return g.or_else(pivots, g.between(pivots, 1, as_argument(rows)), 1, f"Expected pivots from 1 to {rows}")


def _already_safe(g: Guarder, name: str) -> Argument:
    """For indices that the matching forward operator made or that capture has guarded, and for mere comparisons."""
    return g.at.args[name]


INDEX_RULES: dict[str, Callable[[Guarder, str], Argument]] = {
    "ids": _ids,
    "labels": _labels,
    "along_axis": _along_axis,
    "along_axis_or_from_end": lambda g, name: _along_axis(g, name, wraps=True),
    "advanced": _advanced,
    "flat": _flat,
    "in_a_plane": _in_a_plane,
    "sorter": _sorter,
    "pivots": _pivots,
    "already_safe": _already_safe,
}
