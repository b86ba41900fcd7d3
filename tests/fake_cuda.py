"""Running a graph as the fx backend would on a GPU, on fake CUDA tensors. It counts launches and synchronisations."""

import contextlib
import dataclasses
import functools
from collections import Counter
from pathlib import Path
from unittest import mock

import cuda_preconditions
import torch
import torchgen
import yaml
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from trainexport._torch import cuda_kernels
from trainexport._torch.running import kernels_only
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import lowering
from trainexport.backends.fx.kernels import gpu_constants
from trainexport.backends.fx.kernels.cuda import jitted
from trainexport.backends.fx.passes.host_scalars import state_for_host
from trainexport.backends.fx.target import Target
from trainexport.execution import custom_ops, operators
from trainexport.ir import sizes

CUDA = torch.device("cuda", 0)


def gpu_target(manifest, **changes):
    """An H100's, unless it is changed. One that does not wait for the host keeps nothing there."""
    on_host = state_for_host(manifest) if changes.get("waits_for_host", True) else frozenset()
    usual = {"capability": (9, 0), "has_cudnn": True, "has_flash_attention": True, "own_masks": True}
    return Target("cuda", **usual | {"host_state": on_host} | changes)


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

    def contiguous(tensor, memory_format=torch.contiguous_format):
        is_so = tensor.is_contiguous(memory_format=memory_format)
        return tensor if is_so else aten.clone(tensor, memory_format=memory_format)

    return mock.patch.multiple(
        FakeTensor,
        __invert__=lambda tensor: aten.bitwise_not.default(tensor),
        __getitem__=lambda tensor, index: aten.select.int(tensor, 0, index),
        contiguous=contiguous,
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


def launches_of(func, args):
    """None for a view or an allocation. A kernel for lists falls back to one for each tensor, unless all are alike."""
    name = func.overloadpacket.__name__
    if func.is_view or "empty" in name or name in ("_unsafe_view", "detach", "lift_fresh") or func.namespace == "prim":
        return 0
    if not name.startswith("_foreach_"):
        return 1
    lists = [each for each in args if isinstance(each, list | tuple) and isinstance(each[0], torch.Tensor)]

    def layout(tensor):
        return (
            tensor.dtype,
            tensor.device,
            tensor.shape,
            [s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1],
        )

    is_alike = all(layout(each) == layout(row[0]) for row in zip(*lists, strict=True) for each in row)
    return 1 if is_alike and len({each.dtype for each in lists[0]}) == 1 else len(lists[0])


def _without_meta_kernel(func, args):
    """The results of the operators that fake tensors lack, or NotImplemented."""
    match func.overloadpacket.__name__, args:
        case "_fused_sgd_", _:
            return None
        case "_cudnn_rnn_flatten_weight", (weights, *_):
            return weights[0].new_empty(sum(each.numel() for each in weights))
        case "_cudnn_rnn", (x, _, _, flat, hidden, cell, *_):
            last = [torch.empty_like(each) for each in (hidden, hidden if cell is None else cell)]
            return x.new_empty(*x.shape[:2], hidden.shape[2]), *last, x.new_empty(1, dtype=torch.uint8), flat
        case "_cudnn_rnn_backward", (x, weights, _, _, hidden, cell, *_):
            of_state = [None if each is None else torch.empty_like(each) for each in (hidden, cell)]
            return x.new_empty(x.shape), *of_state, list(map(torch.empty_like, weights))
    return NotImplemented


class Recorder(TorchDispatchMode):
    """The host's tensors are real. What comes from the device has ones as its bytes, so that every flag is true."""

    def __init__(self, capability):
        super().__init__()
        self.capability, self.launches, self.operators, self.synchronisations = capability, Counter(), set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        destination = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        is_on_device = any(isinstance(each, FakeTensor) for each in tensors)
        if not is_on_device and destination != "cuda":
            with _disable_current_modes():
                return func(*args, **kwargs)
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace == "aten":
            self.operators.add(str(func))
            cuda_preconditions.check(func, args, kwargs, self.capability)
        self.launches[func.overloadpacket.__name__] += launches_of(func, args)
        if destination == "cpu":
            self.synchronisations += 1
            shape, dtype = list(tensors[0].shape), tensors[0].dtype
            with _disable_current_modes():
                return torch.ones(shape, dtype=dtype)
        if tensors and not is_on_device:
            self.synchronisations += not kwargs.get("non_blocking")
            return torch.empty(tensors[0].shape, dtype=tensors[0].dtype, device=CUDA)
        self.synchronisations += str(func) in ("aten._local_scalar_dense.default", "aten.nonzero.default")
        self.synchronisations += func.namespace == "trainexport" and func.overloadpacket.__name__ != "unpack"
        found = _without_meta_kernel(func, args)
        return func(*args, **kwargs) if found is NotImplemented else found

    def compile_elementwise(self, code, outputs, **defaults):
        def kernel(*tensors, **scalars):
            assert len(tensors) <= 8 and all(each.device == CUDA for each in tensors)
            assert {name: type(each) for name, each in scalars.items()} == {n: type(e) for n, e in defaults.items()}
            self.launches["jitted"] += 1
            dtype = functools.reduce(
                torch.promote_types, [each.dtype for each in tensors if each.dim() == tensors[0].dim()]
            )
            made = [torch.empty_like(tensors[0], dtype=dtype) for _ in range(outputs)]
            return made if outputs > 1 else made[0]

        return kernel


@contextlib.contextmanager
def with_jitted(compile_elementwise):
    """Also the CPU's generator stands in for the GPU's."""
    generator = mock.patch.object(cuda_kernels, "_generator", lambda device: torch.Generator())
    try:
        with mock.patch.object(cuda_kernels, "compile_elementwise", compile_elementwise), generator:
            yield
    finally:
        jitted._kernel.cache_clear()
        for cache in (gpu_constants._counting, gpu_constants._zeros, gpu_constants._numbers_from):
            cache.cache_clear()


def run_on_fake_cuda(path, entry="step", **changes):
    """Asserts that it runs, and that every operator has a CUDA kernel whose preconditions hold. Returns the record.

    That is of a second call, as the first may make constants.
    """
    artifact = Artifact(path)
    graph, dims = artifact.graph(entry), {n: d.example for n, d in artifact.manifest.signatures["train"].dims.items()}
    target = gpu_target(artifact.manifest, **changes)
    record, made = Recorder(target.capability), {}
    fake = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    jitting = with_jitted(record.compile_elementwise)
    with fake, kernels_only(), opaque_as_operators(), record, without_device_guards(), jitting:
        for port in graph.inputs:
            shape, dtype = (
                [sizes.evaluate(size, dims) for size in port.value.dims],
                getattr(torch, port.value.dtype),
            )
            if port.role == "state" and port.key in target.host_state:
                made[port.role, port.key] = torch.full(shape, 0.5).to(dtype)
            else:
                made[port.role, port.key] = torch.empty(shape, dtype=dtype, device=CUDA)
        function = lowering.lower(graph, {key: t for (role, key), t in made.items() if role == "state"}, CUDA, target)
        for _ in range(2):
            record.launches, record.synchronisations = Counter(), 0
            results = function(*(tensor for (role, _), tensor in made.items() if role != "state"))
    returned = zip(graph.returned(), results, strict=True)
    assert all(tensor.device == CUDA for port, tensor in returned if port.role not in ("fault", "metric"))
    assert not [name for name in record.operators if not has_cuda_kernel(name)]
    return record
