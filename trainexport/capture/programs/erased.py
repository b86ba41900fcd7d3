"""Finding, on the live model, the hooks and custom Functions that ``torch.export`` left out of its program.

Comparing numbers shows only what the example triggers, so this looks at what a backward pass runs.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.graph import Node

from trainexport._torch import autograd, dispatch, modules
from trainexport._torch.autograd import Hook
from trainexport._torch.modules import HookTable
from trainexport.capture import failures
from trainexport.capture.layers import LayerTracker
from trainexport.capture.mends import cond
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probing import probe, safeguards
from trainexport.capture.python_state.data import same_values
from trainexport.errors import BuildError, layer_in_words, some

_Picker = Callable[[tuple], object]  # picks, from a hook's arguments, the gradient that its result would replace
_FIRST, _SECOND = operator.itemgetter(0), operator.itemgetter(1)
_TENSOR_HOOKS: dict[str, _Picker] = {
    "register_hook": _FIRST,
    "register_post_accumulate_grad_hook": lambda arguments: arguments[0].grad,
}
_REMEDY = "Build from the live module, which keeps it."
_LOUD = 1e4  # scales the gradients of a second backward pass, to wake a hook that clips them


@dataclass
class _Finding:
    """``layer`` is None until the backward pass gets there, and shows which layer made that autograd node."""

    what: str
    layer: str | None = None
    ran: bool = False
    changes_gradients: bool = False


def _identity(hook: Hook) -> object:
    """A program from another instance of the model has hooks of its own, made from the same code."""
    if isinstance(hook, functools.partial):
        return _identity(hook.func)
    return getattr(hook, "__code__", type(hook))


def _differ(before: list[Tensor], after: object) -> bool:
    found = dispatch.tensors_in(after)
    return len(found) != len(before) or not all(
        old.is_sparse or same_values(old, new) for old, new in zip(before, found, strict=True)
    )


class _Search:
    """Puts a watcher around each hook. ``undo`` takes them away again."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.findings: list[_Finding] = []
        self.layers = LayerTracker()
        self._undo = undo

    def _watched(self, hook: Hook, finding: _Finding, gradient: _Picker) -> Hook:
        def watcher(*arguments: object) -> object:
            finding.ran = True
            if finding.layer is None:
                finding.layer = self.layers.layer
            before = [tensor.clone() for tensor in dispatch.tensors_in(gradient(arguments))]
            result = hook(*arguments)
            finding.changes_gradients |= _differ(before, gradient(arguments) if result is None else result)
            return result

        self.findings.append(finding)
        return watcher

    def _watch_table(
        self, table: HookTable, finding: _Finding, gradient: _Picker, is_kept: Callable[[Hook], bool] = lambda _: False
    ) -> None:
        """Watch each hook in the table, except those that the program has kept."""
        for key, hook in list(table.items()):
            if not is_kept(hook):
                self._undo.callback(table.__setitem__, key, hook)
                table[key] = self._watched(hook, replace(finding), gradient)

    def watch_layers(self, model: Model) -> None:
        for name, layer in model.module.named_modules():
            for table in modules.backward_hook_tables(layer):
                self._watch_table(table, _Finding("a module's backward hook", name), _SECOND)
        for table in modules.global_backward_hook_tables():
            self._watch_table(table, _Finding("a global backward hook"), _SECOND)

    def watch_parameter(self, key: str, tensor: Tensor, programs_own: Tensor) -> None:
        """Tracing applies the hooks of the program's own tensor, which may be this very one."""
        kept = {_identity(hook) for table in autograd.tensor_hook_tables(programs_own) for hook in table.values()}
        finding = _Finding(f"a hook on the parameter {key!r}", key.rpartition(".")[0])
        for table, gradient in zip(autograd.tensor_hook_tables(tensor), _TENSOR_HOOKS.values(), strict=True):
            self._watch_table(table, finding, gradient, lambda hook: _identity(hook) in kept)

    def watch_new_hooks(self, until: contextlib.ExitStack) -> None:
        def watched(gradient: _Picker, hook: Hook) -> Hook:
            return self._watched(hook, _Finding("a hook on a tensor", self.layers.layer), gradient)

        for method, gradient in _TENSOR_HOOKS.items():
            until.enter_context(autograd.wrapping_new_hooks(method, functools.partial(watched, gradient)))

    def watch_node(self, node: Node) -> None:
        if autograd.serves_module_hooks(node):
            return
        for table in autograd.node_hook_tables(node):
            self._watch_table(table, _Finding("a hook on a grad_fn"), _FIRST, modules.is_module_hook)
        if function := autograd.custom_function(node):
            finding = _Finding(f"the backward of the custom autograd.Function {function.__name__}")
            self._undo.enter_context(node.register_prehook(self._watched(lambda _: None, finding, lambda _: ())))


def _search(
    model_call: ModelCall, reference: Model, trained: Collection[str], differentiable: Collection[str]
) -> list[_Finding]:
    """Only the model was exported. What its loss does is traced live, and is not looked at here."""
    live = replace(model_call, model=reference)
    with safeguards.untouched(live), contextlib.ExitStack() as undo, probe.explained(), cond.as_branch():
        search = _Search(undo)
        search.watch_layers(reference)
        leaves = {key: t.detach().requires_grad_(key in differentiable) for key, t in model_call.batch.tensors.items()}
        wanted = [leaves[key] for key in differentiable]
        for key in trained:
            if own := reference.key_like(model_call.model.held[key]):
                search.watch_parameter(own, reference.held[own].tensor, model_call.model.held[key].tensor)
                wanted.append(reference.held[own].tensor)
        batch = {key: tensor.clone() for key, tensor in leaves.items()}
        with search.layers.watching(reference.module), contextlib.ExitStack() as forward_pass:
            search.watch_new_hooks(until=forward_pass)
            output = live.output(batch)
        nodes = list(cond.nodes_behind(probe.results_of(None, output)))
        for node in nodes:
            search.watch_node(node)
        roots = [tensor for tensor in probe.results_of(live.loss_of(output, batch), output) if tensor.requires_grad]
        wanted = [tensor for tensor in wanted if tensor.requires_grad]
        if not roots or not wanted:
            return []
        # Naming the inputs skips the paths that train nothing, but reentrant checkpointing does not allow it.
        inputs = None if any(map(autograd.custom_function, nodes)) else wanted
        tangents = [torch.randn_like(root) if model_call.is_stage else torch.ones_like(root) for root in roots]
        torch.autograd.backward(roots, tangents, retain_graph=True, inputs=inputs)
        with failures.tolerated(Exception, "The loud backward pass"):  # a hook may insist on gradients of a sane size
            torch.autograd.backward(roots, [tangent * _LOUD for tangent in tangents], inputs=inputs)
    return [finding for finding in search.findings if finding.ran]


def judge(
    model_call: ModelCall, reference: Model, trained: Collection[str], differentiable: Collection[str] = ()
) -> list[str]:
    """Refuses a hook that was seen to change a gradient, and returns a warning for all else that was erased.

    ``model_call`` has the program's module. The reference must be borrowed.
    """
    with torch.random.fork_rng(devices=[]):
        findings = _search(model_call, reference, trained, differentiable)
    reference.clear_gradients()
    layers: dict[str, list[str]] = {}
    for finding in findings:
        if finding.changes_gradients:
            raise BuildError(
                f"The reference has {finding.what}, in {layer_in_words(finding.layer or '')}, which changes gradients. "
                f"torch.export erased it, so the program would not train as the model does. {_REMEDY}"
            )
        layers.setdefault(finding.what, []).append(finding.layer or "")
    return [
        f"torch.export erased {what}, in {_places(names)}. Unless that leaves every gradient as autograd would "
        f"compute it, the gradients may not be the model's. {_REMEDY}"
        for what, names in layers.items()
    ]


def _places(layers: list[str]) -> str:
    return layer_in_words(layers[0]) if len(set(layers)) == 1 else f"the layers {some(dict.fromkeys(layers))}"
