"""PyTorch's own test samples as one-layer models: python -m cases.torch_samples [NAME ...]

The samples are those of the installed torch: OpInfo for each operator that has a derivative, and ModuleInfo for each
module. A few of an entry's samples go into one model, which takes two steps beside eager on each backend. The exit
status is 1 if any result is wrong, if a refusal is not clear, or if too few match.
"""

import copy
import functools
import warnings
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

from cases import surveying
from cases.oracle import assert_trains_as_eager, norm, same_draws

LEAST = {"operators": {"fx": 0.98, "onnx": 0.85}, "modules": {"fx": 1.0, "onnx": 0.98}}
_LARGEST = 20_000  # elements in one tensor
_HUGE = 1e6  # a step along a larger gradient would leave the domain that the sample was chosen in
_RATE = 1e-7


class Layer(nn.Module):
    """A call, whose tensors are its parameters if they need a gradient, and otherwise its buffers."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        self.leaves, self.structure = pytree.tree_flatten((args, kwargs))
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                self.leaves[position], own = None, leaf.detach().clone(memory_format=torch.contiguous_format)
                setattr(self, f"operand{position}", nn.Parameter(own) if leaf.requires_grad else nn.Buffer(own))

    def forward(self):
        leaves = [getattr(self, f"operand{position}", leaf) for position, leaf in enumerate(self.leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves(self.function(*args, **kwargs))
        return sum(_weighted(each) for each in results if isinstance(each, torch.Tensor) and each.requires_grad)


def _weighted(result):
    """Each element counts differently, so that one in the wrong place shows."""
    flat = (torch.view_as_real(result.resolve_conj()) if result.is_complex() else result).flatten().float()
    return (flat * (torch.arange(flat.shape[0]).cos() + 0.5)).sum()


class Layers(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, scale):
        return sum(layer() for layer in self.layers) * scale


def _gradients(layer):
    """All in one vector, after the loss."""
    with same_draws(0):
        loss = layer()
        loss.backward()
    found = [each.grad.to_dense() for each in layer.parameters() if each.grad is not None]
    return torch.cat([each.flatten().to(torch.cdouble) for each in (loss.detach(), *found)])


def _trains(layer):
    """Whether eager gives finite gradients that are more than its own rounding, so that there is a right answer."""
    tensors = [*layer.parameters(), *layer.buffers()]
    if any(each.numel() > _LARGEST or each.layout is not torch.strided for each in tensors):
        return False
    try:
        found = _gradients(copy.deepcopy(layer))
    except Exception:
        return False
    if len(found) < 2 or not (found.abs() < _HUGE).all():
        return False
    try:
        exact = _gradients(copy.deepcopy(layer).double())
    except Exception:  # the call names float32
        return True
    is_noise = exact.shape == found.shape and norm(exact[1:]) < 1e-3 * norm(found[1:])
    return not is_noise


def _operator_layers(info):
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True):
        tensors = [each for each in pytree.tree_leaves((sample.input, sample.args)) if isinstance(each, torch.Tensor)]
        if all(each.layout is torch.strided for each in tensors):
            yield Layer(
                functools.partial(_call, info, sample.output_process_fn_grad),
                (sample.input, *sample.args),
                sample.kwargs,
            )


def _call(info, process, *args, **kwargs):
    """``process`` drops what has no one right answer, such as the signs of eigenvectors."""
    return process(info.op(*args, **kwargs))


def _module_layers(info):
    for sample in info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True):
        made, call = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs)
        for buffer in module.buffers():
            buffer.requires_grad_(False)
        if info.is_lazy:
            module(*call.args, **call.kwargs)
        yield Layer(module, call.args, call.kwargs)


class _Shared:
    """A description of an operator, which copies of a layer share."""

    def __init__(self, info):
        self.op, self.sample_inputs = info.op, info.sample_inputs

    def __deepcopy__(self, memo):
        return self


@functools.cache
def entries():
    """For each name, a function that gives its layers."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    operators = [info for info in op_db if info.supports_autograd and info.supports_dtype(torch.float32, "cpu")]
    found = {f"operators/{info.full_name}": functools.partial(_operator_layers, _Shared(info)) for info in operators}
    return found | {f"modules/{info.name}": functools.partial(_module_layers, info) for info in module_db}


def _spread(items, count):
    """The first, the last, and others at even distances."""
    if len(items) <= count:
        return items
    return [items[position * (len(items) - 1) // max(count - 1, 1)] for position in range(count)]


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


def judge(name, samples=4):
    """Each backend's outcome, or none if eager can train on no sample."""
    make = entries()[name]
    from torch.testing._internal import common_methods_invocations

    with mock.patch.object(common_methods_invocations, "wrapper_set_seed", _unseeded):
        torch.manual_seed(0)
        if not (layers := _spread([layer for layer in make() if _trains(layer)], samples)):
            return {}
        model, batches = Layers(layers), [(torch.tensor(1.0),), (torch.tensor(-0.5),)]

        def compare(trainer):
            own = copy.deepcopy(model)
            optimizer = torch.optim.SGD(own.parameters(), lr=_RATE)
            assert_trains_as_eager(trainer, own, optimizer, batches, draws=True)

        return surveying.outcomes(model, compare, args=batches[0], optimizer={"name": "sgd", "lr": _RATE})


if __name__ == "__main__":
    surveying.main(__doc__, entries, judge, LEAST, samples="how many of each entry's samples to use (4)")
