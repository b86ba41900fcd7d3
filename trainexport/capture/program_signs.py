"""What an exported program may have lost, judged by its stack traces and the source files that they name."""

import ast
import functools
import itertools
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import torch
from torch import fx

from trainexport.capture.encode import place
from trainexport.capture.programs import graph_modules, layer_of

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)(?:\n +(?!File ")(.*))?')
_ERASED = {"register_hook": "a backward hook", "inference_mode": "an inference_mode region"}
_REMEDY = "Build from the live module, or pass it as reference= so that the build can compare."


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    text: str

    @property
    def is_torch(self) -> bool:
        parts = PurePath(self.file).parts
        return "torch" in parts and not {"nn", "ao", "utils"}.isdisjoint(parts[parts.index("torch") :][:2])


def frames(node: fx.Node) -> list[Frame]:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [Frame(file, int(line), function, text.strip()) for file, line, function, text in found]


def nodes(module: torch.nn.Module) -> Iterator[fx.Node]:
    return (node for part in graph_modules(module) for node in part.graph.nodes if node.op == "call_function")


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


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
        found += [inside] if isinstance(inside, ast.ClassDef | ast.FunctionDef | ast.Lambda) else []
        children = (each for each in ast.iter_child_nodes(inside) if isinstance(each, ast.stmt | ast.expr))
        inside = next((each for each in children if each.lineno <= frame.line <= (each.end_lineno or 0)), None)
    return found


def user_code(module: torch.nn.Module) -> tuple[dict[ast.AST, str], bool]:
    """The user's classes and functions that the program ran through, with a layer each; and if all were found."""
    seen = {frame: layer_of(node)[0] for node in nodes(module) for frame in frames(node) if not frame.is_torch}
    found = {frame: scopes(frame) for frame in seen}
    code = {scope: seen[frame] for frame, around in found.items() for scope in (around or [])[-2:]}
    return code, all(around is not None for around in found.values())


@functools.lru_cache(maxsize=256)
def _is_method(frame: Frame) -> bool:
    """Whether the source shows that a frame's function takes ``self``, as no Function's forward does."""
    functions = [scope for scope in scopes(frame) or () if isinstance(scope, ast.FunctionDef)]
    return bool(functions) and [each.arg for each in functions[-1].args.args[:1]] == ["self"]


def _custom_function(node: fx.Node) -> bool:
    """A Function's forward is a frame that no module accounts for."""
    stack = frames(node)
    called = [inner for outer, inner in itertools.pairwise(stack) if not re.search(r"super\(|\.forward\(", outer.text)]
    forwards = [frame for frame in stack[:1] + called if frame.function == "forward"]
    # One of torch's own layers has no module either, if it is made within a forward pass, as losses often are.
    extra = len(forwards) > len(node.meta.get("nn_module_stack") or ()) and not forwards[-1].is_torch
    return (extra and not all(map(_is_method, forwards))) or any(".apply(" in frame.text for frame in stack)


def _erased_in_source(scope: ast.AST) -> Iterator[str]:
    for part in ast.walk(scope):
        if isinstance(part, ast.Attribute):
            if part.attr in _ERASED or part.attr.endswith("backward_hook"):
                yield _ERASED.get(part.attr, "a backward hook")
            elif part.attr == "data":
                yield "a use of .data"
        elif isinstance(part, ast.AugAssign) and getattr(scope, "name", "__init__") != "__init__":
            counts = isinstance(part.target, ast.Attribute) and isinstance(part.value, ast.Constant)
            yield from ["a counter"] * counts


def lost_behaviour(module: torch.nn.Module) -> list[str]:
    """A warning for each sign that ``torch.export`` erased something that training depends on."""
    signs = {}
    for node in filter(_custom_function, nodes(module)):
        signs["a custom autograd.Function, whose backward it drops"] = layer_of(node)[0]
    for scope, layer in user_code(module)[0].items():
        if not isinstance(scope, ast.ClassDef):
            signs |= {f"{sign}, which it does not keep": layer for sign in _erased_in_source(scope)}
    regions = [node for node in nodes(module) if getattr(node.target, "__name__", "") == "wrap_with_autocast"]
    if regions:
        signs["an autocast region, in which it drops any no_grad"] = layer_of(regions[0])[0]
    return [
        f"torch.export seems to have met {sign}, in {place(layer)}. The gradients may not be the model's. {_REMEDY}"
        for sign, layer in signs.items()
    ]


def branches_on_batch_size(module: torch.nn.Module) -> bool:
    """Whether the source compares a first axis with 1 or 2. The program holds only the path for larger sizes."""
    for scope in user_code(module)[0]:
        if isinstance(scope, ast.FunctionDef | ast.Lambda):
            # len() of anything but the first argument is more often that of a tuple.
            first = next((each.arg for each in scope.args.args if each.arg != "self"), "")
            pattern = re.compile(rf"(\.shape\[0\]|\.size\(0\)|\.size\(\)\[0\]|^len\({first}\)) [<>=!]=? [12]$")
            if any(isinstance(part, ast.Compare) and pattern.search(ast.unparse(part)) for part in ast.walk(scope)):
                return True
    return False


def training_flag(node: fx.Node) -> bool | None:
    """The mode that a dropout or BatchNorm node was exported in."""
    name = str(node.target)
    position = 2 if "dropout" in name else 5 if name.startswith("aten.batch_norm") else None
    return bool(node.args[position]) if position is not None and len(node.args) > position else None
