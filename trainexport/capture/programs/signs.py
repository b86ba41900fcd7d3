"""What an exported program may have lost, judged by its stack traces and the source files that they name."""

import ast
import functools
import itertools
import re
from collections.abc import Iterator

import torch
from torch import fx

from trainexport._torch import exported
from trainexport.capture.programs.modules import layer_of, nodes
from trainexport.capture.programs.source_code import Frame, frames, scopes, user_code
from trainexport.errors import layer_in_words

_REMEDY = "Build from the live module, or pass it as reference= so that the build can compare."


@functools.lru_cache(maxsize=256)
def _is_method(frame: Frame) -> bool:
    """Whether the source shows that a frame's function takes ``self``, as no Function's forward does."""
    functions = [scope for scope in scopes(frame) or () if isinstance(scope, ast.FunctionDef)]
    return bool(functions) and [each.arg for each in functions[-1].args.args[:1]] == ["self"]


def _is_in_custom_function(node: fx.Node) -> bool:
    """A Function's forward is a frame that no module accounts for."""
    stack = frames(node)
    called = [inner for outer, inner in itertools.pairwise(stack) if not re.search(r"super\(|\.forward\(", outer.text)]
    forwards = [frame for frame in stack[:1] + called if frame.function == "forward"]
    # One of torch's own layers has no module either, if it is made within a forward pass, as losses often are.
    extra = len(forwards) > len(node.meta.get("nn_module_stack") or ()) and not forwards[-1].is_torch
    return (extra and not all(map(_is_method, forwards))) or any(".apply(" in frame.text for frame in stack)


def _erased_in_source(scope: ast.AST) -> Iterator[str]:
    """What a function does that a program does not keep."""
    for part in ast.walk(scope):
        match part:
            case ast.Attribute(attr=name) if name == "register_hook" or name.endswith("backward_hook"):
                yield "a backward hook"
            case ast.Attribute(attr="inference_mode"):
                yield "an inference_mode region"
            case ast.Attribute(attr="data"):
                yield "a use of .data"
            case ast.AugAssign(target=ast.Attribute(), value=ast.Constant()):
                if isinstance(scope, ast.FunctionDef) and scope.name != "__init__":
                    yield "a counter"


def lost_behaviour(module: torch.nn.Module) -> list[str]:
    """A warning for each sign that ``torch.export`` erased something that training depends on."""
    signs = {}
    for node in filter(_is_in_custom_function, nodes(module)):
        signs["a custom autograd.Function, whose backward it drops"] = layer_of(node)[0]
    for scope, layer in user_code(module)[0].items():
        if not isinstance(scope, ast.ClassDef):
            signs |= {f"{sign}, which it does not keep": layer for sign in _erased_in_source(scope)}
    regions = [node for node in nodes(module) if exported.is_autocast_region(node)]
    if regions:
        signs["an autocast region, in which it drops any no_grad"] = layer_of(regions[0])[0]
    return [
        f"torch.export seems to have met {sign}, in {layer_in_words(layer)}. "
        f"The gradients may not be the model's. {_REMEDY}"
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


def is_in_eval_mode(module: torch.nn.Module) -> bool:
    """Whether a program has dropout or BatchNorm nodes, and all of them were exported in eval mode."""
    flags: list[object] = []
    for node in nodes(module):
        name = str(node.target)
        if "dropout" in name:
            flags += node.args[2:3]
        elif name.startswith("aten.batch_norm"):
            flags += node.args[5:6]
    return bool(flags) and not any(flags)
