"""Whether an autocast decorator was to be enabled. Without a GPU torch forgets that, and only the source still says."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Mapping
from types import CodeType

import torch


@functools.lru_cache(maxsize=8)
def _decorators_by_line(source: str) -> dict[int, list[ast.expr]]:
    """Each decorated function's decorators, by the line of the first, which is where its code starts."""
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return {each.decorator_list[0].lineno: each.decorator_list for each in functions if each.decorator_list}


def _meaning(name: ast.expr, names: Mapping[str, object]) -> object:
    if isinstance(name, ast.Attribute):
        return getattr(_meaning(name.value, names), name.attr, None)
    return names.get(name.id) if isinstance(name, ast.Name) else None


def _enabled_in(call: ast.Call, kind: type) -> bool | None:
    if any(isinstance(each, ast.Starred) for each in call.args) or any(each.arg is None for each in call.keywords):
        return None
    position = 2 if kind is torch.autocast else 0
    given = [*call.args[position : position + 1], *(each.value for each in call.keywords if each.arg == "enabled")]
    if not given:
        return True
    return bool(given[0].value) if isinstance(given[0], ast.Constant) else None


def code_of(function: Callable[..., object] | None) -> CodeType | None:
    """The code under all of a function's decorators."""
    return getattr(inspect.unwrap(function), "__code__", None) if function else None


def is_written_as_enabled(function: Callable[..., object]) -> bool | None:
    """None unless the function's source has the decorator, with ``enabled`` left out or written as a constant."""
    if (code := code_of(function)) is None:
        return None
    names = inspect.unwrap(function).__globals__
    try:
        decorators = _decorators_by_line("".join(linecache.getlines(code.co_filename, names)))
    except SyntaxError:
        return None
    answers = set()
    for call in decorators.get(code.co_firstlineno, ()):
        if isinstance(call, ast.Call):
            kind = _meaning(call.func, names)
            if kind is torch.autocast or kind is torch.cuda.amp.autocast:
                answers.add(_enabled_in(call, kind))
    return answers.pop() if len(answers) == 1 else None
