"""Running a graph as the fx backend would on a GPU, on fake CUDA tensors."""

import dataclasses
import functools
from pathlib import Path
from unittest import mock

import torch
import torchgen
import yaml
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from trainexport._torch.running import kernels_only
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import lowering
from trainexport.execution import custom_ops, operators
from trainexport.ir import sizes

CUDA = torch.device("cuda", 0)


@functools.cache
def declarations():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    found = {entry["func"].partition("(")[0]: entry for entry in entries}
    for entry in entries:  # a generated variant calls the operator that it was generated from
        found |= dict.fromkeys(filter(None, entry.get("autogen", "").replace(" ", "").split(",")), entry)
    return found


def has_cuda_kernel(name):
    entry = declarations()[name.removeprefix("aten.").removesuffix(".default")]
    if "structured_delegate" in entry:
        return has_cuda_kernel(entry["structured_delegate"])
    keys = {key.strip() for group in entry.get("dispatch", {"Composite": ""}) for key in group.split(",")}
    return "ufunc_inner_loop" in entry or any(key == "CUDA" or key.startswith("Composite") for key in keys)


def without_device_guards():
    """A few of Tensor's own methods ask the CUDA driver for the current device. Their operators do not."""
    aten = torch.ops.aten
    return mock.patch.multiple(
        FakeTensor,
        __invert__=lambda tensor: aten.bitwise_not.default(tensor),
        __getitem__=lambda tensor, index: aten.select.int(tensor, 0, index),
        contiguous=lambda tensor, memory_format=torch.contiguous_format: aten.clone(
            tensor, memory_format=memory_format
        ),
        copy_=lambda tensor, source: aten.copy_.default(tensor, source),
        nonzero=lambda tensor: aten.nonzero.default(tensor),
    )


def opaque_as_operators():
    """A definition that reads values has none here. Its operator gives the shapes, and counts as one host read."""
    resolve = operators.resolve

    def resolved(op):
        callee = resolve(op)
        reads_values = callee.row.opaque and callee.row.cost != "recurrent"
        return (
            dataclasses.replace(callee, function=getattr(custom_ops.ops, callee.row.name)) if reads_values else callee
        )

    return mock.patch.object(operators, "resolve", resolved)


class Recorder(TorchDispatchMode):
    """What comes to the host is made real, and true, so that the generated code can branch on it."""

    def __init__(self):
        super().__init__()
        self.operators, self.synchronisations = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if tensors and not any(isinstance(each, FakeTensor) for each in tensors) and "device" not in kwargs:
            with _disable_current_modes():
                return func(*args, **kwargs)
        if func.namespace == "aten":
            self.operators.add(str(func))
        if tensors and kwargs.get("device") == torch.device("cpu"):
            self.synchronisations += 1
            shape = list(tensors[0].shape)
            with _disable_current_modes():
                return torch.ones(shape, dtype=torch.float64)
        self.synchronisations += str(func) in ("aten._local_scalar_dense.default", "aten.nonzero.default")
        self.synchronisations += func.namespace == "trainexport"
        return func(*args, **kwargs)


def run_on_fake_cuda(path, entry="step"):
    """Asserts that it runs and that every operator has a CUDA kernel. Returns the record."""
    artifact = Artifact(path)
    graph, dims = artifact.graph(entry), {n: d.example for n, d in artifact.manifest.signatures["train"].dims.items()}
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), kernels_only(), opaque_as_operators():
        made = {
            (port.role, port.key): torch.empty(
                [sizes.evaluate(size, dims) for size in port.value.dims],
                dtype=getattr(torch, port.value.dtype),
                device=CUDA,
            )
            for port in graph.inputs
        }
        function = lowering.lower(graph, {key: t for (role, key), t in made.items() if role == "state"}, CUDA)
        with Recorder() as record, without_device_guards():
            results = function(*(tensor for (role, _), tensor in made.items() if role != "state"))
    assert all(t.device == CUDA for port, t in zip(graph.returned(), results, strict=True) if port.role != "fault")
    assert not [name for name in record.operators if not has_cuda_kernel(name)]
    return record
