"""Every private torch name that capturing and checking a model relies on."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._decomp
import torch._functorch.config
import torch.fx.config
from torch import nn
from torch._functorch.aot_autograd import aot_export_module
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from trainexport._torch.fakes import new_fake_mode, new_size

__all__ = ["FakeTensorMode", "TorchDispatchMode", "new_fake_mode", "new_size", "pytree"]

_C: Any = torch._C
BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
DataDependent = symbolic_shapes.GuardOnDataDependentSymNode
outside_modes = _disable_current_modes
keeping_version = torch.autograd._unsafe_preserve_version_counter
next_sequence_number = _C._autograd._get_sequence_nr
SLOT_TABLES = ("_parameters", "_buffers")


def expression_of(number: Any, as_made: bool = False) -> Any:
    """A symbolic number's SymPy expression, with or without what tracing learnt about it later."""
    return number.node._expr if as_made else number.node.expr


def size_range(mode: Any, symbol: Any) -> tuple[int, int | None]:
    found = mode.shape_env.var_to_range[symbol]
    return int(found.lower), int(found.upper) if found.upper < 2**62 else None


def _undecided(env: Any, conditions: Sequence[Any]) -> list[Any]:
    simplified = dict.fromkeys(env.simplify(condition) for condition in conditions)
    return [c for c in simplified if c.free_symbols and env._maybe_evaluate_static(c, axioms=()) is None]


def size_assumptions(mode: Any) -> list[Any]:
    """What the traced path assumes about the inputs' sizes, beyond their ranges."""
    return _undecided(mode.shape_env, [guard.expr for guard in mode.shape_env.guards])


def data_assumptions(mode: Any) -> list[Any]:
    """What the traced path assumes about sizes and numbers that depend on the data."""
    asserts = mode.shape_env.deferred_runtime_asserts.values()
    return list(dict.fromkeys(each.expr for group in asserts for each in group))


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FunctionalTensor | FakeTensor) or _C._functorch.is_functorch_wrapped_tensor(tensor)


def mark_as_parameter(tensor: Any) -> None:
    """Make ``isinstance(tensor, nn.Parameter)`` true."""
    tensor._is_param = True


def tensor_hooks(tensor: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks on a tensor's gradient, and those that run after it is accumulated."""
    return [*(tensor._backward_hooks or {}).values()], [*(tensor._post_accumulate_grad_hooks or {}).values()]


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def run_backward(outputs: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor]) -> None:
    """``torch.autograd.backward``, but torch function modes stay on in hooks and recomputed blocks."""
    run: Any = torch.autograd.graph._engine_run_backward
    run(tuple(outputs), tuple(tangents), False, False, (), allow_unreachable=True, accumulate_grad=True)


def running_sequence_number() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def graph_being_traced() -> torch.fx.Graph | None:
    mode: Any = get_proxy_mode()
    return mode and mode.tracer.graph


def all_decompositions() -> dict[Any, Callable[..., Any]]:
    return torch._decomp.decomposition_table


def is_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


@contextlib.contextmanager
def python_kernels(replacements: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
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


def add_shape_rule(overload: Any, rule: Callable[..., torch.Tensor]) -> None:
    """From now on, fake tensors get this operator's result from ``rule``, unless torch has a rule in Python."""

    def apply(mode: Any, _: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        with mode:
            return rule(*args, **kwargs)

    if overload not in torch._decomp.meta_table:
        fake_impls.op_implementations_dict.setdefault(overload, apply)


def _compiling() -> Any:
    """Libraries skip their data-dependent shortcuts when ``torch.compiler.is_compiling()``."""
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
def _results(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.zeros(())


_results.register_fake(lambda tensors: torch.empty(()))


class _Function(nn.Module):
    """AOTAutograd calls a function twice: to learn about its outputs, and then to trace it.

    This one has a single fresh output, made from all the real ones, so the first call can skip the work.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        if (mode := get_proxy_mode()) is None:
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
    function: Callable[..., Any], inputs: Sequence[torch.Tensor], mode: Any, decompositions: dict[Any, Any]
) -> torch.fx.GraphModule:
    """The function, which must not write to its inputs, as a functional ATen graph, by ``aot_export_module``."""
    no_stacks = mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True)
    with mode, _portable_kernels(), _compiling(), no_stacks:
        module = aot_export_module(
            _Function(function), tuple(inputs), trace_joint=False, decompositions=decompositions
        )[0]
    assert isinstance(module, torch.fx.GraphModule)
    output: Any = module.graph.output_node()
    (gathered,) = output.args[0]
    output.args = (tuple(gathered.args[0][1:]),)
    module.graph.erase_node(gathered)
    return module


def trace_plain(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """The ATen graph of a function that needs neither autograd nor functionalization, from fake inputs."""
    return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)


def trace_functional(function: Callable[..., Any], inputs: Sequence[torch.Tensor], mode: Any) -> torch.fx.GraphModule:
    """The same, from symbolic inputs, for a function that may write to its own tensors."""
    with mode, torch.no_grad():
        module = make_fx(function, tracing_mode="symbolic")(*inputs)
    writes = any(is_overload(node.target) and node.target._schema.is_mutable for node in module.graph.nodes)
    return export_functional(function, inputs, mode, {}) if writes else module


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch logs a traceback for an error that is about to be explained, or worked around."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def scheduler_field(scheduler: Any, name: str) -> Any:
    """One of a learning-rate scheduler's private settings."""
    return getattr(scheduler, f"_{name}")


def restart_scheduler(scheduler: Any) -> None:
    """What ``SequentialLR`` does to a scheduler whose turn has come."""
    scheduler._update_lr(0)


def drop_input_checks(program_module: Any) -> None:
    """A program's module checks its inputs in a hook that cannot read symbolic sizes. Its guards function stays."""
    program_module._forward_pre_hooks.clear()
    program_module._forward_hooks.clear()
