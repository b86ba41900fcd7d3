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
from torch._inductor.package import package_aoti
from torch.fx.experimental.proxy_tensor import make_fx

_OPTIONS: dict[str, Any] = {
    "aot_inductor.package": True,
    # The thread count is the loader's to choose, not the build machine's.
    "cpp.dynamic_threads": True,
    "cpp.threads": 8,
    "cpp.min_chunk_size": 2048,
    "size_asserts": False,  # the loader has checked the inputs
    # Parameters are inputs that the graph writes to, so nothing may be folded or repacked.
    "freezing": False,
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


def trace(function: Callable[..., Any], fakes: Sequence[torch.Tensor], mode: Any) -> torch.fx.GraphModule:
    with mode, torch.no_grad(), torch._inductor.config.patch(_EAGER_ROUNDING):
        return make_fx(function, tracing_mode="symbolic")(*fakes)


def compile_package(module: torch.fx.GraphModule, fakes: Sequence[torch.Tensor], path: Path) -> None:
    """Write an AOTInductor package, less its C++ sources: they hold this machine's paths and are not loaded."""
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), _small_loops_serial(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
        files = torch._inductor.aot_compile(module, tuple(fakes), options=_OPTIONS | _EAGER_ROUNDING)
        whole = Path(scratch, "model.pt2")
        package_aoti(str(whole), files)  # type: ignore[arg-type]
        with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as kept:
            for name in source.namelist():
                if not name.endswith((".cpp", ".cu", ".o", "_flags.json")):
                    kept.writestr(zipfile.ZipInfo(name), source.read(name))
