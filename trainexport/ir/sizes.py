"""Size expressions: arithmetic over dimension names, in a small subset of Python's syntax."""

import ast
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

MAX_LENGTH = 2000
MAX_DEPTH = 64

FUNCTIONS: dict[str, Callable[..., object]] = {
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "int": int,
    "log2": math.log2,
    "max": max,
    "min": min,
    "pow": math.pow,  # in floating point, so that no expression can grow without bound
    "round": round,
    "sqrt": math.sqrt,
}
_OPERATORS = (
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.USub, ast.Not, ast.And, ast.Or),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_LENGTH:
        raise ValueError(f"a size expression is longer than {MAX_LENGTH} characters")
    try:
        tree = ast.parse(expression, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{expression!r} is not a size expression") from error
    if not _is_allowed(tree, 0):
        raise ValueError(f"{expression!r} is not a size expression")
    return tree


def _is_allowed(node: ast.AST, depth: int) -> bool:
    children: Iterable[ast.AST]
    match node:
        case ast.Constant(value=bool() | int() | float() as number):
            return abs(number) <= (2**63 if isinstance(number, int) else 1e308)
        case ast.Name(id=name):
            return name not in FUNCTIONS
        case ast.Call(func=ast.Name(id=name), args=[_, *_] as children, keywords=[]) if name in FUNCTIONS:
            pass
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            children = ast.iter_child_nodes(node)
        case _:
            return isinstance(node, _OPERATORS)
    return depth < MAX_DEPTH and all(_is_allowed(child, depth + 1) for child in children)


@functools.lru_cache(maxsize=4096)
def tree(expression: str) -> ast.expr:
    """The checked syntax tree, shared between callers. Raises ValueError for anything but a size expression."""
    return _parse(expression)


@functools.lru_cache(maxsize=4096)
def names(expression: str) -> frozenset[str]:
    """The dimensions that an expression reads."""
    return frozenset(n.id for n in ast.walk(tree(expression)) if isinstance(n, ast.Name) and n.id not in FUNCTIONS)


def rename(expression: str, new_name: Callable[[str], str]) -> str:
    """The expression, printed afresh from its checked tree with other names."""
    fresh = _parse(expression)
    for node in ast.walk(fresh):
        if isinstance(node, ast.Name) and node.id not in FUNCTIONS:
            node.id = new_name(node.id)
    return ast.unparse(fresh)


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> CodeType:
    return compile(ast.Expression(tree(expression)), "<size>", "eval")


def evaluate(size: int | str, dims: Mapping[str, object], functions: Mapping[str, object] = FUNCTIONS) -> Any:
    """The value of a size, given the values of its dimensions."""
    if not isinstance(size, str):
        return size
    return eval(_compiled(size), {"__builtins__": {}, **functions}, dims)
