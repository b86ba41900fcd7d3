"""Every private Inductor name that compiling the native library relies on."""

import contextlib
import dataclasses
import logging
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._inductor.codegen.cpp import CppKernel, TilingSelect
from torch._inductor.dependencies import extract_read_writes
from torch._inductor.ir import ExternKernel, TensorBox
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.mkldnn_ir import LinearUnary
from torch._inductor.package import package_aoti
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from trainexport._torch.dispatch import Args, Kwargs, Overload, is_mutable, is_overload
from trainexport._torch.fakes import FakeTensorMode, is_always_true, trace_symbolic

_Patch = contextlib.AbstractContextManager[object]

_OPTIONS: dict[str, object] = {
    "aot_inductor.package": True,
    # The thread count is the loader's to choose, not the build machine's.
    "cpp.dynamic_threads": True,
    "cpp.threads": 8,
    "cpp.min_chunk_size": 2048,
    "size_asserts": False,  # the loader has checked the inputs
    # Parameters are inputs that the graph writes to, so nothing may be folded or repacked.
    "freezing": False,
    "pattern_matcher": False,  # it would undo the forms that lowering chose
}
# Round to bfloat16 wherever eager does. Muon magnifies any other rounding until it is a different update.
_EAGER_ROUNDING = {"emulate_precision_casts": True}


def _small_loops_serial() -> _Patch:
    """With a dynamic thread count, Inductor would share out every loop, however short."""
    usual: Callable = CppKernel.decide_parallel_depth

    def decide(*args: object) -> object:
        with torch._inductor.config.patch({"cpp.dynamic_threads": False}):
            return usual(*args)

    return mock.patch.object(CppKernel, "decide_parallel_depth", decide)


def _keep_rounding() -> _Patch:
    """Where a value is rounded to 16 bits and widened again, torch 2.11's C++ uses the unrounded value.

    Later versions leave this shortcut out by themselves when they are asked for eager's rounding.
    """
    return mock.patch.object(CppKernel, "cache_dtype_convert", lambda *conversion: None)


def _accumulate_along_one_axis() -> _Patch:
    """In a loop that is tiled along two axes, Inductor adds to the wrong addresses, some of them past the buffer."""
    usual = TilingSelect._select_tiling_indices

    def select(self: TilingSelect, bodies: Sequence[Callable], sizes: Sequence[tuple], factor: int) -> list[int]:
        axes = usual(self, bodies, sizes, factor)
        if len(axes) < 2:
            return axes
        writes = [each for body, n in zip(bodies, sizes, strict=True) for each in extract_read_writes(body, *n).writes]
        return axes[-1:] if any(getattr(write, "mode", None) for write in writes) else axes

    return mock.patch.object(TilingSelect, "_select_tiling_indices", select)


@dataclasses.dataclass(frozen=True)
class _HiddenCall:
    """An ATen call that is hidden from Inductor's rewrites. Its tensors and symbolic sizes travel apart from it."""

    operator: Overload
    structure: TreeSpec
    leaves: list[object]  # the types Tensor and SymInt stand for those that travel
    operand_formats: list[torch.memory_format]
    result_formats: list[torch.memory_format]

    def run(self, function: Callable, tensors: Args, sizes: Args) -> list[Any]:
        sources = {torch.Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        leaves = [next(sources[leaf]) if isinstance(leaf, type) else leaf for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return [each for each in tree_leaves(function(*args, **kwargs)) if each is not None]


_CALLS: list[_HiddenCall] = []


@torch.library.custom_op("trainexport_native::hidden", mutates_args=(), tags=(torch.Tag.flexible_layout,))
def _hidden(number: int, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    raise NotImplementedError("This operator exists only while compiling.")


def _format_of(tensor: torch.Tensor) -> torch.memory_format:
    channels_innermost = tensor.dim() == 4 and is_always_true(tensor.stride(1) == 1)
    if channels_innermost and not is_always_true(tensor.stride(3) == 1):
        return torch.channels_last
    return torch.contiguous_format


@_hidden.register_fake
def _hidden_results(number: int, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    call = _CALLS[number]
    found = call.run(call.operator, tensors, sizes)
    return [torch.empty_like(each, memory_format=kind) for each, kind in zip(found, call.result_formats, strict=True)]


def _lower_hidden(number: int, tensors: list[TensorBox], sizes: Args) -> list[TensorBox]:
    """The library assumes each result's strides, and a kernel need not give those that tracing predicts."""
    call, operands = _CALLS[number], []
    for tensor, kind in zip(tensors, call.operand_formats, strict=True):
        dense = ExternKernel.require_channels_last if kind == torch.channels_last else ExternKernel.require_contiguous
        operands.append(dense(tensor))
    found = call.run(fallback_handler(call.operator, add_to_fallback_set=False), operands, sizes)
    settle = fallback_handler(torch.ops.aten.contiguous.default, add_to_fallback_set=False)
    return [settle(each, memory_format=kind) for each, kind in zip(found, call.result_formats, strict=True)]


def call_as_it_is(operator: Overload, args: Args, kwargs: Kwargs) -> object:
    """While tracing, a call that the library will hand to ATen's own kernel."""
    leaves, structure = tree_flatten((args, kwargs))
    has_empty_list = any(isinstance(each, list) and not each for each in (*args, *kwargs.values()))
    if has_empty_list or any(isinstance(leaf, torch.SymFloat | torch.SymBool) for leaf in leaves):
        return operator(*args, **kwargs)  # the library cannot pass these on
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
    kinds = [next((kind for kind in (torch.Tensor, torch.SymInt) if isinstance(leaf, kind)), leaf) for leaf in leaves]
    with disable_proxy_modes_tracing():
        predicted, returned = tree_flatten(operator(*args, **kwargs))
        result_formats = [_format_of(each) for each in predicted if each is not None]
        _CALLS.append(_HiddenCall(operator, structure, kinds, [*map(_format_of, tensors)], result_formats))
    found = iter(_hidden(len(_CALLS) - 1, tensors, sizes))
    return tree_unflatten([None if each is None else next(found) for each in predicted], returned)


@contextlib.contextmanager
def _hidden_calls() -> Iterator[None]:
    """Inductor logs a warning for each operator that it reaches through the dispatcher."""
    log = logging.getLogger("torch._inductor.ir")
    lowering = {torch.ops.trainexport_native.hidden.default: _lower_hidden}
    with mock.patch.dict(lowerings, lowering), mock.patch.object(log, "disabled", True):
        yield


def _onednn_on_any_weight() -> _Patch:
    """Inductor's own lowering is for frozen, packed weights. The kernel takes any, transposed or not."""

    def lower(left: Any, right: TensorBox, bias: None, *rest: Any) -> object:
        left = ExternKernel.require_contiguous(ExternKernel.realize_input(left))
        with mock.patch.object(LinearUnary, "require_contiguous", ExternKernel.require_stride1):
            return TensorBox.create(LinearUnary.create(left, right, bias, *rest))

    present = torch.backends.mkldnn.is_available()
    return mock.patch.dict(lowerings, {torch.ops.mkldnn._linear_pointwise.default: lower} if present else {})


def _share_scalars(graph: torch.fx.Graph) -> None:
    """Each parameter's update derives the same coefficients, and each copy would cost five tensors at every step.

    Only what derives from scalars alone is merged. Anything else that the graph repeats, it repeats on purpose.
    """
    scalars = {node for node in graph.find_nodes(op="placeholder") if getattr(node.meta["val"], "ndim", None) == 0}
    seen: dict[str, torch.fx.Node] = {}
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.copy_.default:
            return  # the writes come last
        is_written_to = any(
            is_overload(user.target) and is_mutable(user.target) and user.args[0] is node for user in node.users
        )
        if node.op == "call_function" and scalars.issuperset(node.all_input_nodes) and not is_written_to:
            first = seen.setdefault(f"{node.target} {node.args} {node.kwargs}", node)
            most_axes = 1 if node.all_input_nodes else 0  # a stack of scalars, but no buffer
            if all(
                isinstance(each, torch.Tensor) and each.ndim <= most_axes for each in tree_leaves(node.meta.get("val"))
            ):
                scalars.add(node)
            if first is not node and first in scalars and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def trace(function: Callable, fakes: Sequence[torch.Tensor], mode: FakeTensorMode) -> torch.fx.GraphModule:
    with mode, torch.no_grad(), torch._inductor.config.patch(_EAGER_ROUNDING):
        module = trace_symbolic(function, fakes)
    _share_scalars(module.graph)
    module.recompile()
    return module


def compile_package(module: torch.fx.GraphModule, fakes: Sequence[torch.Tensor], path: Path, *, pooled: bool) -> None:
    """Write an AOTInductor package, less its C++ sources: they hold this machine's paths and are not loaded.

    With ``pooled``, a call allocates its buffers as one block. That speeds a small step, and swells a large one.
    """
    options = _OPTIONS | _EAGER_ROUNDING | {"memory_planning": pooled}
    patches = (_small_loops_serial, _onednn_on_any_weight, _accumulate_along_one_axis, _keep_rounding, _hidden_calls)
    with tempfile.TemporaryDirectory() as scratch:
        with torch.no_grad(), warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
            for patch in patches:
                stack.enter_context(patch())
            files = torch._inductor.aot_compile(module, tuple(fakes), options=options)
        whole = Path(scratch, "model.pt2")
        package_aoti(str(whole), files)  # type: ignore[arg-type]
        with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as kept:
            for name in source.namelist():
                if name.endswith("wrapper.cpp"):  # torch 2.11 finds the metadata by this file's name
                    kept.writestr(zipfile.ZipInfo(name), "")
                elif not name.endswith((".cpp", ".cu", ".o", "_flags.json")):
                    kept.writestr(zipfile.ZipInfo(name), source.read(name))
