"""The fx backend: generated straight-line Python over torch's kernels. It needs no compiler."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from trainexport._torch import process, running
from trainexport.artifact.manifest import graph_path
from trainexport.artifact.reader import Artifact
from trainexport.artifact.weights import frozen_keys
from trainexport.backends import threads
from trainexport.backends.devices import find_device
from trainexport.backends.fx import codegen, lowering
from trainexport.backends.fx.passes import channels_last, host_scalars
from trainexport.backends.fx.target import Target
from trainexport.backends.graphs import runnable_graph
from trainexport.backends.protocol import DeviceLike, Run
from trainexport.errors import first_line
from trainexport.execution import operators
from trainexport.execution.weights import mapped_tensor


def on_gpu(run: Run, device: torch.device) -> Run:
    """Compiled kernels are launched on the current device, whichever one holds their tensors."""

    def guarded(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        with torch.cuda.device(device):
            return run(*tensors)

    return guarded


def on_threads(run: Run, small: bool) -> Run:
    """``run`` with MKL held to one thread if its tensors are ``small``, and otherwise as it is.

    torch copies MKL's count on its first use in a thread, and keeps it. Asking for it makes that happen first.
    """
    if not small or (set_threads := process.blas_thread_setter(running.EXTENSION_FILE)) is None:
        return run
    thread_count = torch.get_num_threads

    def serial(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        before = thread_count()  # stands in if an interrupt loses the next line's result
        try:
            before = set_threads(1)
            return run(*tensors)
        finally:
            set_threads(before)

    return serial


def preferred_channels_last(artifact: Artifact, device: torch.device) -> tuple[str, ...]:
    """The keys of the state that is faster to keep in the channels-last layout on this device."""
    graph = runnable_graph(artifact, "forward" if artifact.manifest.kind == "stage" else "step")
    return channels_last.state_to_convert(graph, artifact.manifest) if device.type == "cpu" else ()


class FxRunner:
    """The state as torch's tensors, updated in place. A runner that differs only in ``entry`` can inherit the rest."""

    keeps_scalars_on_host = True
    on_gradient: codegen.OnGradient | None = None
    """If it is set before the first call of ``gradients``, that entry point tells it of each as soon as it can."""

    def __init__(self, artifact: Artifact, device: DeviceLike) -> None:
        self.artifact, self.device = artifact, find_device(device)
        self._on_cpu = self.device.type == "cpu"
        self.state: dict[str, torch.Tensor] = {}
        weights, converted = artifact.weights("pt"), set(self.channels_last_state())
        frozen = frozen_keys(artifact.manifest)
        on_host = (
            () if self._on_cpu or not self.keeps_scalars_on_host else host_scalars.state_for_host(artifact.manifest)
        )
        with torch.inference_mode(False):
            for key, state in artifact.manifest.state.items():
                home = "cpu" if key in on_host else self.device
                if state.stored:
                    tensor = (mapped_tensor(weights, key) if key in frozen else weights.read(key)).to(home)
                else:
                    tensor = torch.zeros(state.shape, dtype=getattr(torch, state.dtype), device=home)
                self.state[key] = tensor.clone(memory_format=torch.channels_last) if key in converted else tensor

        process.keep_freed_memory()

    def channels_last_state(self) -> Sequence[str]:
        """The keys of the state that this runner keeps in the channels-last layout."""
        return preferred_channels_last(self.artifact, self.device)

    def prepare(self, name: str) -> None:
        runnable_graph(self.artifact, name)  # it refuses what this torch cannot run

    def entry(self, name: str) -> Run:
        run = self.generated(name)
        return threads.by_size(self.artifact.graph(name), self._on_cpu, lambda dims, small: on_threads(run, small))

    def generated(self, name: str, target: Target | None = None) -> Run:
        """The entry point as generated Python that is bound to the state."""
        on_gradient = self.on_gradient if name == "gradients" else None
        try:
            with running.kernels_only():
                graph = runnable_graph(self.artifact, name)
                function = lowering.lower(graph, self.state, self.device, target, on_gradient)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise self.artifact.damaged(graph_path(name), f"it cannot run ({first_line(error)})") from error

        def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            with running.kernels_only():
                return function(*tensors)

        return run if self._on_cpu else on_gpu(run, self.device)

    def accept(self, value: object, dtype: str) -> torch.Tensor:
        wanted = getattr(torch, dtype)
        if type(value) is torch.Tensor and value.dtype is wanted and value.layout is torch.strided:
            plain = not (value.requires_grad or value.is_neg() or value.is_conj() or value.is_nested)
            if plain and (value.is_cpu if self._on_cpu else value.device == self.device) and value.is_contiguous():
                return value
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.name != dtype:
                raise TypeError(f"a NumPy array of {value.dtype.name}")
            if dtype == "bfloat16":  # torch does not know NumPy's
                return self.accept(value.view(np.int16), "int16").view(torch.bfloat16)
            usable = np.require(value, value.dtype.newbyteorder("="), ["C", "A", "W", "E"])
            return torch.from_numpy(usable if min(usable.strides, default=0) >= 0 else usable.copy()).to(self.device)
        if not isinstance(value, torch.Tensor):
            raise TypeError("None" if value is None else f"a {type(value).__name__}")
        if value.layout is not torch.strided or value.is_nested or value.is_meta:
            raise TypeError("a sparse, nested or meta tensor")
        if value.dtype is not wanted:
            raise TypeError(f"a tensor of {operators.dtype_name(value.dtype)}")
        dense = value.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        return dense.to(self.device).contiguous()

    def zeros(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def read(self, key: str) -> torch.Tensor:
        return self.state[key].to("cpu", memory_format=torch.contiguous_format, copy=True)

    def write(self, key: str, value: torch.Tensor | float) -> None:
        with running.kernels_only():
            if isinstance(value, torch.Tensor):
                self.state[key].copy_(value)
            else:
                self.state[key].fill_(value)

    def save(self, keys: Mapping[str, str], path: Path, metadata: dict[str, str]) -> None:
        tensors, seen = {}, set()
        for name, key in keys.items():  # safetensors refuses tensors that share memory
            tensors[name] = self.read(key) if key in seen else self.state[key].cpu().contiguous()
            seen.add(key)
        save_file(tensors, path, metadata)
