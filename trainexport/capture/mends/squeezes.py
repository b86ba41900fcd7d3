"""``squeeze`` of an axis whose length depends on the data, as in ``mask.nonzero().squeeze()``.

Eager drops that axis when its length is 1, and a graph keeps it. Many uses give the same numbers either way, so
the result is followed through the model, and only a use that could tell the difference rules such a batch out.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainexport._torch import autograd, dispatch, fakes

aten = torch.ops.aten
_PROBLEM = (
    "squeeze() meets an axis whose length depends on the data and is 1 for this batch, so eager PyTorch would drop it. "
    "Name the axis that is meant, as in nonzero().squeeze(1)"
)
# These treat each element alike, as do the operators that ATen tags as pointwise.
_ELEMENTWISE = frozenset(
    "to float double long int bool type_as contiguous detach dropout gelu leaky_relu rsub rdiv truediv and or invert "
    "floordiv ones_like zeros_like full_like".split()
)
_OVER_ALL_ELEMENTS = frozenset("sum mean max min prod any all norm numel flatten ravel".split())
_ATTRIBUTES = (Tensor.dtype, Tensor.device, Tensor.requires_grad, Tensor.grad_fn)
_LOSSES = frozenset("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits".split())
_CLASS_LOSSES = ("cross_entropy", "nll_loss")


def _name_of(function: object) -> str:
    """The same for ``x.sum``, ``torch.sum`` and ``aten.sum.default``."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


def _is_pointwise(name: str) -> bool:
    overloads: Any = getattr(aten, name, None)
    names = overloads.overloads() if hasattr(overloads, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(overloads, each).tags for each in names)


def _may_be_one(length: int | torch.SymInt) -> bool:
    return isinstance(length, torch.SymInt) and fakes.depends_on_data(length) and not fakes.is_always_true(length != 1)


def _rule_out_one(lengths: list[int]) -> None:
    for length in lengths:
        aten._assert_async.msg(torch.full((), length, dtype=torch.int64) != 1, _PROBLEM)


class _Use:
    """One call of a torch function. ``loose`` has the ids of the loose tensors."""

    def __init__(self, function: Callable, args: tuple, kwargs: dispatch.Kwargs, loose: Collection[int]) -> None:
        self.function, self.args, self.kwargs, self._loose = function, args, kwargs, loose
        self.name = _name_of(function)
        self.tensors = dispatch.tensors_in((args, kwargs))
        self.has_options = len(args) + len(kwargs) > 1

    def is_loose(self, value: object) -> bool:
        return id(value) in self._loose

    def axes_to_squeeze(self) -> list[int]:
        """If this is a squeeze, the axes that it drops when their length is 1."""
        rank = self.tensors[0].dim() if self.name == "squeeze" else 0
        if not rank or not self.has_options:
            return list(range(rank))
        return [leaf % rank for leaf in dispatch.leaves((self.args, self.kwargs)) if isinstance(leaf, int)]

    def ends_the_difference(self) -> bool:
        """Whether the call gives the very same result with and without the axis."""
        if self.name == "get":
            return any(getattr(self.function, "__self__", None) is attribute for attribute in _ATTRIBUTES)
        if self.name in _OVER_ALL_ELEMENTS:
            return not self.has_options
        if self.name in ("view", "reshape"):
            return not any(isinstance(each, torch.dtype) for each in (*self.args, *self.kwargs.values()))
        if self.name in ("index_select", "index_fill"):
            return not self.is_loose(self.tensors[0])
        if self.name == "setitem":
            return self._indexes_rows()
        if self.name in _LOSSES or self.name in _CLASS_LOSSES:
            return self._is_reduced_loss()
        if self.name in _ELEMENTWISE or not self._is_elementwise():
            return False
        return not all(map(self.is_loose, self._widest()))  # broadcasting brings the axis back

    def passes_it_on(self) -> bool:
        """Whether the call gives the same numbers, in a tensor that is loose in turn."""
        first, *others = self.tensors
        if self.name == "getitem":
            return self._indexes_rows()
        if self.name in ("linear", "layer_norm"):
            return first.dim() > 1 and not any(map(self.is_loose, others))
        if self.name in ("softmax", "log_softmax", "sum", "mean"):
            axis = self.args[1] if len(self.args) > 1 else self.kwargs.get("dim")
            return first.dim() > 1 and axis == -1
        return self._is_elementwise() and all(map(self.is_loose, self._widest()))

    def _widest(self) -> list[Tensor]:
        rank = max(tensor.dim() for tensor in self.tensors)
        return [tensor for tensor in self.tensors if tensor.dim() == rank]

    def _is_elementwise(self) -> bool:
        """And gives the same dtype either way: a tensor without axes has less say in that."""
        dtypes = {tensor.dtype for tensor in self.tensors} - {torch.bool}
        alike = len(dtypes) < 2 or all(tensor.dim() > 1 for tensor in self.tensors if self.is_loose(tensor))
        return alike and (self.name in _ELEMENTWISE or _is_pointwise(self.name))

    def _indexes_rows(self) -> bool:
        """Whether it is ``x[rows]`` or ``x[rows, 2:]``, say, for a loose vector of row numbers."""
        indexed, index = self.args[:2]
        rows, *rest = index if isinstance(index, tuple) and index else (index,)
        if self.is_loose(indexed) or not self.is_loose(rows):
            return False
        plain = all(isinstance(each, int | slice) or each is Ellipsis for each in rest)
        return plain and rows.dim() == 1 and rows.dtype == torch.int64

    def _is_reduced_loss(self) -> bool:
        reduced = self.kwargs.get("reduction") in ("mean", "sum") and self.kwargs.get("reduce") is None
        ranks = [tensor.dim() for tensor in self.tensors]
        fitting = ranks == [2, 1] if self.name in _CLASS_LOSSES else len(set(ranks)) == 1
        return reduced and fitting and all(map(self.is_loose, self.tensors))


class Squeezes(TorchFunctionMode):
    """A context that follows *loose* tensors: those of which eager's lack the first axis when it has length 1."""

    def __init__(self) -> None:
        super().__init__()
        self._loose: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        may_matter = self._loose or _name_of(func) == "squeeze"
        if not may_matter or (dispatch.is_overload(func) and autograd.running_sequence_number() is not None):
            return func(*args, **kwargs)  # an operator in the backward pass is autograd's own call
        use = _Use(func, args, kwargs, self._loose)
        lengths = [tensor.shape[0] for tensor in use.tensors if use.is_loose(tensor)]
        if any(_may_be_one(use.tensors[0].shape[axis]) for axis in use.axes_to_squeeze()):
            return self._squeeze(use, lengths)
        found = func(*args, **kwargs)
        if lengths and not use.ends_the_difference():
            if isinstance(found, Tensor) and use.passes_it_on():
                self._loose[id(found)] = found
            else:
                _rule_out_one(lengths)
        return found

    def _squeeze(self, use: _Use, loose_lengths: list[int]) -> Tensor:
        """It names just the axes that are sure to go, or else its backward would ask about the others."""
        tensor, axes = use.tensors[0], use.axes_to_squeeze()
        sure = [axis for axis in axes if fakes.is_always_true(tensor.shape[axis] == 1)]
        doubtful = [axis for axis in axes if _may_be_one(tensor.shape[axis])]
        lengths = [tensor.shape[axis] for axis in doubtful]
        comes_first = len(doubtful) == 1 and all(axis in sure for axis in range(doubtful[0]))
        in_place = use.function.__name__.startswith("squeeze_")
        found = tensor.squeeze_(sure) if in_place else tensor.squeeze(sure)
        if comes_first and not (loose_lengths and use.has_options):
            self._loose[id(found)] = found
        else:
            _rule_out_one([*loose_lengths, *lengths])
        return found
