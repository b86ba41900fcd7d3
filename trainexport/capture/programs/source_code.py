"""The source code behind a program's nodes, found through their stack traces."""

import ast
import functools
import itertools
import linecache
import re
from dataclasses import dataclass
from pathlib import PurePath

import torch
from torch import fx

from trainexport.capture.programs.modules import layer_of, nodes

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)(?:\n +(?!File ")(.*))?')


@dataclass(frozen=True)
class Frame:
    """One line of a node's stack trace."""

    file: str
    line: int
    function: str
    text: str

    @property
    def is_torch(self) -> bool:
        """Whether the line is in one of torch's own layers."""
        folders = itertools.pairwise(PurePath(self.file).parts)
        return next((inner for outer, inner in folders if outer == "torch"), None) in ("nn", "ao", "utils")


def frames(node: fx.Node) -> list[Frame]:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [Frame(file, int(line), function, text.strip()) for file, line, function, text in found]


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None  # it is not the file that ran


def scopes(frame: Frame) -> list[ast.AST] | None:
    """The classes and functions around a frame's line, outermost first. None if its file is gone or has changed."""
    linecache.checkcache(frame.file)
    lines = linecache.getlines(frame.file)
    tree = _parsed("".join(lines)) if len(lines) >= frame.line and frame.text in lines[frame.line - 1] else None
    if tree is None:
        return None
    found: list[ast.AST] = []
    inside: ast.AST | None = tree
    while inside is not None:
        if isinstance(inside, ast.ClassDef | ast.FunctionDef | ast.Lambda):
            found.append(inside)
        children = (each for each in ast.iter_child_nodes(inside) if isinstance(each, ast.stmt | ast.expr))
        inside = next((each for each in children if each.lineno <= frame.line <= (each.end_lineno or 0)), None)
    return found


def user_code(module: torch.nn.Module) -> tuple[dict[ast.AST, str], bool]:
    """The user's classes and functions that the program ran through, with a layer each; and if all were found."""
    seen = {frame: layer_of(node)[0] for node in nodes(module) for frame in frames(node) if not frame.is_torch}
    found = {frame: scopes(frame) for frame in seen}
    code = {scope: seen[frame] for frame, around in found.items() for scope in (around or [])[-2:]}
    return code, all(around is not None for around in found.values())
