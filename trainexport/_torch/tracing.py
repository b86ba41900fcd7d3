"""Tracing a function into a graph of ATen operators, and changing how torch traces some of them."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._decomp
import torch._functorch.config
import torch.fx.config
from torch import Tensor, nn
from torch._functorch.aot_autograd import aot_export_module
from torch._higher_order_ops import effects
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from trainexport._torch.dispatch import Overload, is_mutable, is_overload
from trainexport._torch.fakes import trace_symbolic
from trainexport._torch.quick_tracing import quick_tracing

Decompositions = dict[Overload, Callable[..., Any]]
TracedFunction = Callable[..., Sequence[Tensor]]
_C: Any = torch._C


def is_traced(tensor: Tensor) -> bool:
    """Whether a tensor belongs to a trace, and so has no values."""
    is_wrapped = torch._is_functional_tensor(tensor) or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return isinstance(tensor, FunctionalTensor | FakeTensor) or is_wrapped


def mark_as_parameter(tensor: Tensor) -> None:
    """Make ``isinstance(tensor, nn.Parameter)`` true."""
    vars(tensor)["_is_param"] = True


def is_from_control_flow(error: Exception) -> bool:
    """Whether it came through ``torch.cond`` or its like. Those trace their own branches, even in an eager call."""
    return any("_higher_order_ops" in frame.filename for frame in traceback.extract_tb(error.__traceback__))


def graph_being_traced() -> torch.fx.Graph | None:
    """The graph that operators are being recorded in, if there is one."""
    mode = get_proxy_mode()
    return None if mode is None else mode.tracer.graph


def all_decompositions() -> Decompositions:
    """torch's own definitions of operators in terms of others."""
    return {op: function for op, function in torch._decomp.decomposition_table.items() if is_overload(op)}


@contextlib.contextmanager
def python_kernels(replacements: Mapping[Overload, Callable[..., object] | None]) -> Iterator[None]:
    """Replace the Python functions that tracing runs in these operators' place. With None, the operator is recorded."""
    keys = (_C.DispatchKey.Autograd, _C.DispatchKey.CompositeImplicitAutograd)
    with contextlib.ExitStack() as stack:
        for overload, function in replacements.items():
            kernels = {key: kernel for key, kernel in overload.py_kernels.items() if key not in keys}
            if function is not None:
                kernels |= dict.fromkeys(keys, function)
            stack.enter_context(mock.patch.dict(overload.py_kernels, kernels, clear=True))
            stack.callback(overload._dispatch_cache.clear)
            overload._dispatch_cache.clear()
        yield


def add_shape_rule(overload: Overload, rule: Callable[..., Any]) -> None:
    """From now on, fake tensors get this operator's result from ``rule``, unless torch has a rule in Python."""

    def apply(mode: FakeTensorMode, _: Overload, *args: object, **kwargs: object) -> Tensor:
        with mode:
            return rule(*args, **kwargs)

    if overload not in torch._decomp.meta_table:
        fake_impls.op_implementations_dict.setdefault(overload, apply)


def _compiling() -> contextlib.AbstractContextManager[object]:
    """A context in which ``torch.compiler.is_compiling()``, so that libraries skip their data-dependent shortcuts."""
    if hasattr(torch.compiler, "_compile_session_context"):
        return torch.compiler._compile_session_context()
    return mock.patch.object(torch.compiler, "_is_compiling_flag", True)  # torch 2.11


@contextlib.contextmanager
def _portable_kernels() -> Iterator[None]:
    """Keep kernel choices that are for one device, or one batch size, out of the trace."""
    mkldnn, fast_path = _C._get_mkldnn_enabled(), torch.backends.mha.get_fastpath_enabled()
    _C._set_mkldnn_enabled(False)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        _C._set_mkldnn_enabled(mkldnn)
        torch.backends.mha.set_fastpath_enabled(fast_path)


@torch.library.custom_op("trainexport_capture::results", mutates_args=())
def _results(tensors: list[Tensor]) -> Tensor:
    return torch.zeros(())


_results.register_fake(lambda tensors: torch.empty(()))


class _SingleOutput(nn.Module):
    """A function as a module with a single fresh output, which is made from all the real ones.

    AOTAutograd calls it twice: to learn about its outputs, and then to trace it. The first call can so skip the work.
    """

    def __init__(self, function: TracedFunction) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        mode = get_proxy_mode()
        if mode is None:
            return [_results([tensors[0]])]
        mode.tracer.enable_thunkify = True  # arithmetic on sizes gets a node only if an operator uses it
        # AOTAutograd turns saved-tensor hooks off, and with them the recomputation of activation checkpointing.
        was_off = _C._autograd._saved_tensors_hooks_set_tracing(False)
        try:
            with torch.autograd._force_original_view_tracking(True):
                return [_results([tensors[0], *self._function(*tensors)])]
        finally:
            _C._autograd._saved_tensors_hooks_set_tracing(was_off)


def export_functional(
    function: TracedFunction, inputs: Sequence[Tensor], mode: FakeTensorMode, decompositions: Decompositions
) -> torch.fx.GraphModule:
    """The function, which must not write to its inputs, as a functional ATen graph, by ``aot_export_module``."""
    no_stacks = mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True)
    # The check of a factorisation's result would get a token as an input and an output. We make it a guard instead.
    has_effects, linalg_check = effects.has_effects, torch.ops.aten._linalg_check_errors.default
    no_tokens = mock.patch.object(
        effects, "has_effects", lambda op, *rest: op is not linalg_check and has_effects(op, *rest)
    )
    with mode, _portable_kernels(), _compiling(), no_stacks, no_tokens, quick_tracing():
        module = aot_export_module(
            _SingleOutput(function), tuple(inputs), trace_joint=False, decompositions=decompositions
        )[0]
    assert isinstance(module, torch.fx.GraphModule)
    output: Any = module.graph.output_node()
    (gathered,) = output.args[0]
    output.args = (tuple(gathered.args[0][1:]),)
    module.graph.erase_node(gathered)
    return module


def trace_plain(function: TracedFunction, inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """The ATen graph of a function that needs neither autograd nor functionalization, from fake inputs."""
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def trace_functional(function: TracedFunction, inputs: Sequence[Tensor], mode: FakeTensorMode) -> torch.fx.GraphModule:
    """The same, from symbolic inputs, for a function that may write to its own tensors."""
    with mode, torch.no_grad():
        module = trace_symbolic(function, inputs)
    writes = any(is_overload(node.target) and is_mutable(node.target) for node in module.graph.nodes)
    return export_functional(function, inputs, mode, {}) if writes else module


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """A context without logging. torch logs a traceback for an error that is about to be explained, or avoided."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
