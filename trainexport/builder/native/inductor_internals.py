"""Every private Inductor name that compiling the native library relies on."""

import contextlib
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.ir import ExternKernel, TensorBox
from torch._inductor.lowering import lowerings
from torch._inductor.mkldnn_ir import LinearUnary
from torch._inductor.package import package_aoti
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

_OPTIONS: dict[str, Any] = {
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


@contextlib.contextmanager
def _small_loops_serial() -> Iterator[None]:
    """With a dynamic thread count, Inductor would share out every loop, however short."""
    usual = CppKernel.decide_parallel_depth

    def decide(*args: Any) -> Any:
        with torch._inductor.config.patch({"cpp.dynamic_threads": False}):
            return usual(*args)

    with mock.patch.object(CppKernel, "decide_parallel_depth", decide):
        yield


def _onednn_on_any_weight() -> Any:
    """Inductor's own lowering is for frozen, packed weights. The kernel takes any, transposed or not."""

    def lower(left: Any, right: Any, bias: None, *rest: Any) -> Any:
        left = ExternKernel.require_contiguous(ExternKernel.realize_input(left))
        with mock.patch.object(LinearUnary, "require_contiguous", ExternKernel.require_stride1):
            return TensorBox.create(LinearUnary.create(left, right, bias, *rest))

    present = torch.backends.mkldnn.is_available()
    return mock.patch.dict(lowerings, {torch.ops.mkldnn._linear_pointwise.default: lower} if present else {})


def _share_scalars(graph: torch.fx.Graph) -> None:
    """Each parameter's update derives the same coefficients, and each copy would cost five tensors at every step.

    Only what derives from scalar inputs alone is merged. Anything else that the graph repeats, it repeats on purpose.
    """
    scalars = {node for node in graph.find_nodes(op="placeholder") if getattr(node.meta["val"], "ndim", None) == 0}
    seen: dict[str, torch.fx.Node] = {}
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.copy_.default:
            return  # the writes come last
        if node.op == "call_function" and node.all_input_nodes and scalars.issuperset(node.all_input_nodes):
            first = seen.setdefault(f"{node.target} {node.args} {node.kwargs}", node)
            if all(isinstance(each, torch.Tensor) and each.ndim <= 1 for each in tree_leaves(node.meta.get("val"))):
                scalars.add(node)
            if first is not node and first in scalars and all(user.op != "output" for user in node.users):
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def trace(function: Callable[..., Any], fakes: Sequence[torch.Tensor], mode: Any) -> torch.fx.GraphModule:
    with mode, torch.no_grad(), torch._inductor.config.patch(_EAGER_ROUNDING):
        module = make_fx(function, tracing_mode="symbolic")(*fakes)
    _share_scalars(module.graph)
    module.recompile()
    return module


def compile_package(module: torch.fx.GraphModule, fakes: Sequence[torch.Tensor], path: Path) -> None:
    """Write an AOTInductor package, less its C++ sources: they hold this machine's paths and are not loaded."""
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), _small_loops_serial(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
        with _onednn_on_any_weight():
            files = torch._inductor.aot_compile(module, tuple(fakes), options=_OPTIONS | _EAGER_ROUNDING)
        whole = Path(scratch, "model.pt2")
        package_aoti(str(whole), files)  # type: ignore[arg-type]
        with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as kept:
            for name in source.namelist():
                if name.endswith("wrapper.cpp"):  # torch 2.11 finds the metadata by this file's name
                    kept.writestr(zipfile.ZipInfo(name), "")
                elif not name.endswith((".cpp", ".cu", ".o", "_flags.json")):
                    kept.writestr(zipfile.ZipInfo(name), source.read(name))
