"""Deriving eval mode from a program that was exported in train mode, where that can be done faithfully."""

import ast
import re
from typing import TypeGuard

import torch
from torch import fx

from trainexport._torch import dispatch
from trainexport.capture.programs import source_code
from trainexport.capture.programs.modules import graph_modules, layer_of
from trainexport.errors import BuildError, layer_in_words

_FLAGS = ("train", "training", "use_input_stats")
_REMEDY = "Build again with eval_source= (the same model exported in eval mode; --eval-source) or with reference=."


def _refuse(why: str) -> BuildError:
    return BuildError(f"a program holds one mode only, and {why}. {_REMEDY}")


def _takes_mode(part: ast.AST) -> TypeGuard[ast.Call]:
    functions = r"(\bF|functional|torch)\.\w*(dropout\w*|batch_norm|instance_norm|rrelu)$"
    return isinstance(part, ast.Call) and re.search(functions, ast.unparse(part.func)) is not None


def _branches_on_mode(scope: ast.AST) -> bool:
    """Whether code reads ``.training`` for anything but to pass it to one of torch's functions."""
    calls = [part for part in ast.walk(scope) if _takes_mode(part)]
    passed = {id(value) for call in calls for value in (*call.args, *(keyword.value for keyword in call.keywords))}
    return any(isinstance(p, ast.Attribute) and p.attr == "training" and id(p) not in passed for p in ast.walk(scope))


def _follows_mode(node: fx.Node) -> bool:
    """Whether an operator's flag came from ``self.training``, and was not simply set."""
    stack = source_code.frames(node)
    if layer_of(node)[1].startswith("torch.nn.") and (not stack or stack[-1].is_torch):
        return True
    around = source_code.scopes(stack[-1]) if stack else None
    if not around:
        return bool(stack) and ".training" in stack[-1].text
    calls = [part for part in ast.walk(around[-1]) if _takes_mode(part) and part.lineno == stack[-1].line]
    return bool(calls) and all(".training" in ast.unparse(call) for call in calls)


def _switch(node: fx.Node, operator: dispatch.Overload) -> None:
    """Put one call of an operator into eval mode."""
    declared, given = list(dispatch.defaults(operator)), dispatch.by_name(operator, node.args, node.kwargs)
    name = next((name for name in (*_FLAGS, "dropout_p") if given.get(name)), None)
    if name is None or ("running_mean" in declared and given.get("running_mean") is None) or given.get("dropout") == 0:
        return
    if not _follows_mode(node):
        called = operator.overloadpacket.__name__
        raise _refuse(f"{layer_in_words(layer_of(node)[0])} calls {called} in a way that may not follow the mode")
    off = 0.0 if name == "dropout_p" else False
    if name in node.kwargs:
        node.update_kwarg(name, off)
    else:
        node.update_arg(declared.index(name), off)


def switch_to_eval(module: torch.nn.Module) -> bool:
    """Turn off the dropout and the batch statistics of a program's module. Returns whether its source could be read."""
    code, complete = source_code.user_code(module)
    for scope in code:
        if _branches_on_mode(scope):
            raise _refuse(f"the code of {getattr(scope, 'name', 'a lambda')} depends on self.training")
    for part in graph_modules(module):
        for node in list(part.graph.nodes):
            added_to = getattr(node.args[0], "target", "") if node.target is torch.ops.aten.add_.Tensor else ""
            if str(added_to).endswith("num_batches_tracked") and not node.users:
                part.graph.erase_node(node)
            elif dispatch.is_overload(node.target):
                _switch(node, node.target)
        part.recompile()
    return complete


def require_inert(changes_state: bool, draws: bool) -> None:
    """What is left of training after the switch means that the model has a mode of its own."""
    if changes_state or draws:
        left = "changes its state" if changes_state else "draws random numbers"
        raise _refuse(f"with dropout and batch statistics off it still {left}")
