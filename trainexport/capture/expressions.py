"""SymPy expressions over traced sizes, printed as the format's size expressions."""

from collections.abc import Iterable, Mapping

import sympy

from trainexport.errors import BuildError

LARGEST_PRODUCT = 8  # a whole power up to this one is written as a product
_INFIX = {
    "Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%",
    "IntTrueDiv": "/", "FloatTrueDiv": "/", "And": "and", "Or": "or", "Equality": "==", "Unequality": "!=",
    "LessThan": "<=", "StrictLessThan": "<", "GreaterThan": ">=", "StrictGreaterThan": ">",
}  # fmt: skip
_CALLS = {
    "Max": "max", "Min": "min", "Abs": "abs", "ToFloat": "float", "TruncToInt": "int", "FloatPow": "pow",
    "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "RoundToInt": "round",
    "RoundDecimal": "round", "OpaqueUnaryFn_sqrt": "sqrt", "OpaqueUnaryFn_log2": "log2",
}  # fmt: skip


def print_size(expression: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str:
    """The text of a size expression. ``names`` gives each symbol's dimension."""

    def inner(part: sympy.Basic) -> str:
        text = print_size(part, names)
        return text if part.is_Atom and not part.is_negative and " " not in text else f"({text})"

    kind, parts = type(expression).__name__, expression.args
    if expression.is_Symbol:
        if expression not in names:
            raise BuildError("The model uses a size that cannot be computed from its inputs' shapes.")
        return names[expression]
    if expression in (sympy.true, sympy.false):
        return str(bool(expression))
    if expression.is_Integer:
        return str(int(expression))
    if expression.is_Number:
        return repr(float(expression))
    if kind == "Mul" and parts[0].is_Rational and not parts[0].is_Integer:  # a third has no exact float
        return f"{inner(expression * parts[0].q)} {'//' if expression.is_integer else '/'} {parts[0].q}"
    if kind == "Add" and parts[0].is_Integer and parts[0] < 0:  # users read shapes such as length - 1
        return f"{inner(expression - parts[0])} - {-parts[0]}"
    if kind in _INFIX:
        return f" {_INFIX[kind]} ".join(map(inner, parts))
    if kind in _CALLS:
        return f"{_CALLS[kind]}({', '.join(print_size(part, names) for part in parts)})"
    if kind in ("Pow", "PowByNatural"):
        if parts[1].is_Integer and 0 < parts[1] <= LARGEST_PRODUCT:
            return " * ".join([inner(parts[0])] * int(parts[1]))
        power = f"pow({inner(parts[0])}, {inner(parts[1])})"
        return f"round({power})" if expression.is_integer else power
    if kind == "Not":
        return f"not {inner(parts[0])}"
    if kind == "Identity":
        return inner(parts[0])
    if kind == "Piecewise":
        *cases, (otherwise, _) = parts
        return "".join(f"{inner(value)} if {inner(test)} else " for value, test in cases) + inner(otherwise)
    raise BuildError(f"The model computes a size with {kind}, which a graph cannot. Make that dimension static.")


def print_conditions(conditions: Iterable[sympy.Basic], names: Mapping[sympy.Symbol, str]) -> list[str]:
    """The text of each condition whose symbols all have names."""
    return [print_size(condition, names) for condition in conditions if condition.free_symbols <= names.keys()]
