"""For each operator whose kernel raises or crashes on some values: the check, and arguments that do no harm.

A compiled kernel or ONNX Runtime might go on where eager raises. A row of the operator table names its rules, and each
gives the arguments that it replaces.
"""

import ast
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from trainexport.ir import sizes
from trainexport.ir.graph import ITEM_SIZE, Argument, Ref, Size, Value, shape_argument
from trainexport.passes.guards.guarder import INTEGERS, MASKS, Guarder, as_argument, as_bound, length_of, product
from trainexport.passes.guards.indices import INDEX_RULES

Replaced = Mapping[str, Argument]
Rule = Callable[[Guarder], Replaced]
RULES: dict[str, Rule] = {}


def _rule(function: Rule) -> Rule:
    """Enter a rule under its name, for the table's ``guard=NAME``."""
    RULES[function.__name__] = function
    return function


@_rule
def values_for_a_mask(g: Guarder) -> Replaced:
    """In ``x[mask] = values``, there must be one value, or one for each element that the mask selects."""
    *skipped, mask = g.operands("indices")
    if mask is None or mask.dtype not in MASKS or any(skipped) or g.at.phase == "backward":
        return {}
    trailing = len(g.operand("self").dims) - len(skipped) - len(mask.dims)
    shape = g.operand("values").dims
    if len(shape) <= trailing or shape[-1 - trailing] == 1:
        return {}
    given = shape[-1 - trailing]
    passed = g.test("eq.Scalar", g.total(g.cast(mask, "bool")), other=as_argument(given))
    if isinstance(given, str):  # a single value is broadcast
        single = g.scalar(Size(f"({given}) == 1"), "bool")
        passed = g.call("logical_or.default", passed, other=single)
    g.require(passed, "Expected as many values as the mask that they are assigned to selects")
    return {}


@_rule
def probabilities(g: Guarder) -> Replaced:
    problem = "Expected the inputs and targets of binary cross-entropy to be from 0 to 1"
    return {
        name: g.or_else(g.operand(name), g.between(g.operand(name), 0, 1), 0, problem) for name in ("self", "target")
    }


@_rule
def nonzero_divisor(g: Guarder) -> Replaced:
    """For integers only. A float that is divided by zero raises nothing."""
    dtype, other, problem = g.at.result.dtype, g.at.args["other"], "An integer is divided by zero"
    if dtype not in INTEGERS:
        return {}
    if isinstance(other, Size) and g.depends_on_data(other.expression):
        divisor = g.cast(g.scalar(other, "int64"), dtype)
    elif isinstance(other, Ref):
        divisor = g.cast(g.operand("other"), dtype)
    else:
        return {}
    safe = g.or_else(divisor, g.test("ne.Scalar", divisor, other=0), 1, problem)
    if isinstance(other, Size) and "Scalar" in g.at.op:  # this overload takes no tensor
        g.at = replace(g.at, op=_with_tensor(g.at.op))
    return {"other": safe}


@_rule
def quotient_fits(g: Guarder) -> Replaced:
    """The lowest integer divided by -1 overflows, and there eager ends the process."""
    result, other = g.at.result, g.at.args["other"]
    if result.dtype not in ("int32", "int64") or g.at.args.get("rounding_mode") != "trunc":
        return {}
    if not isinstance(g.at.args["self"], Ref) or not (isinstance(other, Ref) or other == -1):
        return {}
    dividend = g.cast(g.operand("self"), result.dtype)
    passed = g.test("ne.Scalar", dividend, other=_held_range(result.dtype)[0])
    if isinstance(other, Ref):
        usable = g.test("ne.Scalar", g.cast(g.operand("other"), result.dtype), other=-1)
        passed = g.call("logical_or.default", passed, replace(result, dtype="bool"), other=usable)
    return {"self": g.or_else(dividend, passed, 0, f"The lowest {result.dtype} is divided by -1")}


def _with_tensor(op: str) -> str:
    """The overload of a division that takes its divisor as a tensor."""
    return "aten.floor_divide.default" if "floor_divide" in op else op.replace("Scalar", "Tensor")


@_rule
def counted_values(g: Guarder) -> Replaced:
    values = g.operand("self")
    return {"self": g.or_else(values, g.test("ge.Scalar", values, other=0), 0, "bincount was given a negative number")}


@_rule
def repeat_counts(g: Guarder) -> Replaced:
    repeats = g.operand("repeats")
    safe = g.or_else(repeats, g.test("ge.Scalar", repeats, other=0), 0, "repeat_interleave was given a negative count")
    if "output_size" in g.at.args:
        fits = g.test("eq.Scalar", g.total(repeats), other=g.at.args["output_size"])
        g.require(fits, "Expected the counts of repeat_interleave to add up to its output_size")
    return {"repeats": safe}


@_rule
def enough_source(g: Guarder) -> Replaced:
    """masked_scatter takes one element of its source for each that the mask selects."""
    forward = g.row.name == "masked_scatter"
    whole = g.at.result if forward else g.operand("grad_output")
    source = g.operand("source") if forward else g.at.result
    spread = mask = g.operand("mask")
    if mask.shape != whole.shape:
        spread = g.call("expand.default", mask, replace(mask, shape=whole.shape), size=shape_argument(whole.dims))
    fits = g.test("le.Scalar", g.total(spread), other=as_argument(product(source.dims)))
    return {"mask": g.or_else(mask, fits, 0, "The mask of masked_scatter selects more elements than its source has")}


def _finite(g: Guarder, tensor: Value, read: Value, problem: str) -> Ref:
    """``read`` is the part of the tensor that the operator looks at. x - x is 0 for finite numbers only."""
    passed = g.test("eq.Scalar", g.call("sub.Tensor", read, other=read), other=0)
    return g.or_else(tensor, passed, 0, problem)


@_rule
def range_from_data(g: Guarder) -> Replaced:
    """Where ``min`` equals ``max``, histc takes its range from the values."""
    args = g.row.bind(g.at.args)
    if args["min"] != args["max"]:
        return {}
    values = g.operand("self")
    return {"self": _finite(g, values, values, "histc needs min and max for values that are not finite")}


@_rule
def finite_matrix(g: Guarder) -> Replaced:
    name = "A" if "A" in g.at.args else "self"
    read = matrix = g.operand(name)
    if g.row.name == "_linalg_eigh" or g.at.args.get("hermitian"):
        read = g.call("triu.default" if g.at.args.get("UPLO") in ("U", "u") else "tril.default", matrix)
    return {name: _finite(g, matrix, read, "A matrix to be decomposed holds NaN or an infinity")}


@_rule
def invertible_factor(g: Guarder) -> Replaced:
    factor = g.operand("self")
    diagonal = g.call("diagonal.default", factor, replace(factor, shape=factor.dims[:-1]), dim1=-2, dim2=-1)
    problem = "cholesky_inverse was given a factor with a zero on its diagonal"
    return {"self": g.or_else(factor, g.test("ne.Scalar", diagonal, other=0), 1, problem)}


@_rule
def zero_points(g: Guarder) -> Replaced:
    points, low, high = g.operand("zero_point"), g.at.args["quant_min"], g.at.args["quant_max"]
    assert isinstance(low, int) and isinstance(high, int)
    if points.dtype not in INTEGERS:
        return {}
    problem = f"Expected zero points from {low} to {high}"
    return {"zero_point": g.or_else(points, g.between(points, low, high), low, problem)}


@_rule
def enough_elements(g: Guarder) -> Replaced:
    """For a reduction that has no answer for too few elements, where the data decide how many there are."""
    args, shape = g.row.bind(g.at.args), g.operand("self").dims
    order = args.get("ord")
    if isinstance(order, int | float) and order >= 0:  # such a norm of nothing is 0
        return {}
    dim = args.get("dim")
    axes = dim if isinstance(dim, tuple) else (dim,)
    lengths = shape if dim in (None, ()) or not shape else [length_of(g.operand("self"), axis) for axis in axes]
    least = as_bound(args.get("k", 1))
    for length in lengths:
        if g.depends_on_data(length) or g.depends_on_data(least):
            found = "no elements" if least == 1 else "too few elements"
            g.require_size(f"({length}) >= ({least})", f"{g.row.name.removeprefix('linalg_')} was given {found}")
    return {}


def _held_range(dtype: str) -> tuple[int, int]:
    """torch lets a negative number wrap around in an unsigned dtype."""
    count = 256 ** ITEM_SIZE[dtype]
    return (1 - count, count - 1) if dtype == "uint8" else (-count // 2, count // 2 - 1)


@_rule
def scalars_fit(g: Guarder) -> Replaced:
    """A number that comes from the data must fit the integer dtype of the result."""
    dtype = g.at.result.dtype
    replaced: dict[str, Argument] = {}
    if dtype not in INTEGERS:
        return {}
    low, high = _held_range(dtype)
    for name in ("fill_value", "value", "min", "max", "alpha", "exponent"):
        scalar = g.at.args.get(name)
        problem = f"A number is too large for {dtype}"
        if isinstance(scalar, Ref) and name == "value" and g.operand(name).dtype != dtype:
            wide = g.cast(g.operand(name), "float64")
            replaced[name] = g.or_else(g.operand(name), g.between(wide, float(low), float(high)), 0, problem)
        elif isinstance(scalar, Size):
            if name == "exponent":
                g.require_size(f"({scalar.expression}) >= 0", "An integer is raised to a negative power")
            if dtype != "int64" and g.depends_on_data(scalar.expression):
                g.require_size(f"({scalar.expression}) >= {low}", problem)
                g.require_size(f"({scalar.expression}) <= {high}", problem)
    return replaced


def _conditions(g: Guarder, tree: ast.AST) -> Iterator[tuple[str, str]]:
    """What Python needs to evaluate an expression, innermost first, each with what it means if it fails."""
    if isinstance(tree, ast.IfExp):  # a side may never be evaluated
        return
    for child in ast.iter_child_nodes(tree):
        yield from _conditions(g, child)
    match tree:
        case ast.BinOp(_, ast.Div() | ast.FloorDiv() | ast.Mod(), divisor):
            yield f"({ast.unparse(divisor)}) != 0", "A number is divided by zero"
        case ast.Call(ast.Name("sqrt"), [operand]):
            yield f"({ast.unparse(operand)}) >= 0", "A square root is taken of a negative number"
        case ast.Call(ast.Name("log2"), [operand]):
            yield f"({ast.unparse(operand)}) > 0", "A logarithm is taken of a number that is not positive"
        case ast.Call(ast.Name("int" | "floor" | "ceil" | "round"), [operand]):
            text = ast.unparse(operand)
            if any(name in g.values and g.values[name].dtype == "float64" for name in sizes.names(text)):
                for bound in ("< 1e308", "> -1e308"):
                    yield f"({text}) {bound}", "NaN or an infinity is converted to an integer"


def guarded_arguments(g: Guarder) -> Replaced:
    """Checks the node in hand, and gives the arguments to use in place of its own."""
    for atom in g.at.atoms():
        if isinstance(atom, Size) and g.at.phase == "forward" and g.depends_on_data(atom.expression):
            for condition, problem in _conditions(g, sizes.tree(atom.expression)):
                if g.depends_on_data(condition):
                    g.require_size(condition, problem)
    row = g.row
    replaced = {name: INDEX_RULES[rule](g, name) for name, rule in row.indices.items() if g.at.args.get(name)}
    for rule in row.guards:
        replaced |= RULES[rule](g)
    return replaced
