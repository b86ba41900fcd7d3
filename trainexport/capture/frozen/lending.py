"""Frozen weights that a borrowed model uses in the user's own memory, as a copy would double the build's peak.

Eager code runs inside a guard, which undoes any write to them, and hands each operator a packed weight's rounded
values. So the rounded model never exists as a whole either.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from trainexport._torch import dispatch
from trainexport.capture.batch import cpu_copy
from trainexport.capture.frozen.quantising import PackedWeight


class NotFrozen(BaseException):
    """The code changes these weights, so the build must start again without lending them. It must not catch this."""

    def __init__(self, keys: Collection[str]) -> None:
        self.keys = set(keys)


def _own_view(weight: Tensor) -> Tensor:
    """The same memory as a storage of its own, by which all views of it are known."""
    weight = weight.detach() if weight.is_cpu and weight.is_contiguous() else cpu_copy(weight.detach())
    start = int(weight.storage_offset()) * weight.element_size()
    own = weight.untyped_storage()[start : start + weight.nbytes]
    return weight.new_empty(0).set_(own).view(weight.shape)


def _viewed_like(view: Tensor, whole: Tensor) -> Tensor:
    return view.new_empty(0).set_(whole.untyped_storage(), view.storage_offset(), view.shape, view.stride())


class _Guard(dispatch.OperatorMode):
    supports_higher_order_operators = True

    def __init__(self, lent: "LentWeights") -> None:
        super().__init__()
        self._lent = lent
        self._keys = {id(tensor.untyped_storage()): key for key, tensor in lent.tensors.items()}
        self.before_writing: dict[str, Tensor] = {}

    def _key(self, value: object) -> str | None:
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided  # type: ignore[attr-defined]
        return self._keys.get(id(value.untyped_storage())) if is_plain else None  # type: ignore[attr-defined]

    def _rounded(self, value: object) -> object:
        key = self._key(value)
        if not isinstance(value, Tensor) or key not in self._lent.packed or key in self.before_writing:
            return value
        return _viewed_like(value, self._lent.packed[key].values(self._lent.tensors[key].dtype))

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        if not dispatch.is_overload(operator) or not any(map(self._key, dispatch.leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        for key in filter(None, map(self._key, dispatch.written_by(operator, args, kwargs))):
            if key not in self.before_writing:
                self.before_writing[key] = self._lent.tensors[key].clone()
        if operator.is_view and all(map(self._key, dispatch.tensors_in(views := operator(*args, **kwargs)))):
            return views
        if self._lent.is_rounding:
            args, kwargs = dispatch.map_leaves(self._rounded, (args, kwargs))
        return operator(*args, **kwargs)


class LentWeights:
    """``tensors`` are the weights by key, and ``packed`` has those of them that the artifact stores small."""

    def __init__(self, weights: Mapping[str, Tensor], packed: Mapping[str, PackedWeight]) -> None:
        self.tensors = {key: _own_view(weight) for key, weight in weights.items()}
        self.packed = dict(packed)
        self.is_rounding = True
        self._is_guarded = False

    def without(self, keys: Collection[str]) -> "LentWeights":
        kept = {key: tensor for key, tensor in self.tensors.items() if key not in keys}
        return LentWeights(kept, {key: packed for key, packed in self.packed.items() if key in kept})

    def values(self, key: str, dtype: torch.dtype) -> Tensor:
        """A weight as eager code sees it, for use outside the guard. It must not be written to."""
        return self.packed[key].values(dtype) if key in self.packed else self.tensors[key].to(dtype)

    @contextlib.contextmanager
    def unrounded(self) -> Iterator[None]:
        self.is_rounding = False
        try:
            yield
        finally:
            self.is_rounding = True

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A context for eager code. It raises NotFrozen at its end if that wrote to a weight."""
        if self._is_guarded or not self.tensors:
            yield
            return
        guard, self._is_guarded = _Guard(self), True
        try:
            with guard:
                yield
        finally:
            self._is_guarded = False
            for key, values in guard.before_writing.items():
                self.tensors[key].copy_(values)
        if guard.before_writing:
            raise NotFrozen(guard.before_writing)
