"""Following what each tensor was computed from, through several eager calls.

Two calls whose results have the same origins did the same work, even where a threshold or a zero would hide a
difference in the numbers. A result that stems from an earlier call shows that the model carries state.
"""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainexport._torch import dispatch
from trainexport.capture.python_state.data import is_plain

_FROM_SHAPE_ALONE = ("new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_OVERWRITING = ("copy_", "fill_", "zero_")


@dataclass(frozen=True)
class Origin:
    """``digest`` stands for the whole computation. It ``varies`` if it stems from a batch, a weight or a draw.

    ``carried`` names the state that it took from earlier calls. State that has no known name is "".
    """

    digest: int
    varies: bool = False
    carried: frozenset[str] = frozenset()


def _memory(tensor: Tensor) -> torch.UntypedStorage | Tensor:
    return tensor.untyped_storage() if is_plain(tensor) else tensor


def _geometry(tensor: Tensor) -> Hashable:
    if not is_plain(tensor):
        return None
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _by_value(tensor: Tensor) -> Origin:
    """A constant is the same constant whether it was just computed or comes from a cache."""
    if not is_plain(tensor):
        return Origin(0)
    values = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    checksum = hashlib.sha256(values.view(torch.uint8).numpy().data).digest() if values.numel() else b""
    return Origin(hash((tensor.dtype, tuple(tensor.shape), checksum)))


class Dataflow(dispatch.OperatorMode):
    """Origins belong to memory, so views share them. Memory that has none holds a constant.

    ``decisions`` has the origins of the values that were read into Python, where they could steer a branch.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary()  # by memory
        self._draws = 0
        self.decisions: list[Origin] = []

    def _known(self, tensor: Tensor) -> Origin | None:
        return self._origins.get(_memory(tensor))

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        self._origins[_memory(tensor)] = origin

    def is_marked(self, tensor: Tensor, origin: Origin) -> bool:
        return self._known(tensor) == origin

    def varies(self, tensor: Tensor) -> bool:
        origin = self._known(tensor)
        return origin is not None and origin.varies

    def origin(self, tensor: Tensor) -> Origin:
        known = self._known(tensor)
        if known is None:
            with dispatch.outside_modes():
                return _by_value(tensor)
        return Origin(hash((known.digest, _geometry(tensor))), known.varies, known.carried)

    def carry(self, tensor: Tensor, name: str) -> None:
        """Mark a tensor as the state of this name that an earlier call left."""
        self.mark(tensor, Origin(hash(name), True, frozenset([name])))

    def next_call(self) -> None:
        """Whatever varied, and is still alive, now stems from an earlier call."""
        for memory, origin in list(self._origins.items()):
            if origin.varies:
                self._origins[memory] = Origin(0, True, frozenset([""]))
        self._draws, self.decisions = 0, []

    def _combined(self, operator: dispatch.Overload, arguments: list[object]) -> Origin | None:
        """The origin of an operator's results, or None if they are constants."""
        is_random = dispatch.is_random(operator)
        if not is_random and not any(isinstance(each, Tensor) and self.varies(each) for each in arguments):
            return None
        self._draws += is_random
        origins = [self.origin(each) for each in arguments if isinstance(each, Tensor)]
        settings = [repr(each) for each in arguments if not isinstance(each, Tensor | torch.Generator)]
        digest = hash((str(operator), *origins, *settings, self._draws if is_random else 0))
        return Origin(digest, True, frozenset().union(*(origin.carried for origin in origins)))

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        if not dispatch.is_overload(operator):
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        arguments = dispatch.leaves((args, kwargs))
        given = {id(_memory(each)) for each in arguments if isinstance(each, Tensor)}
        if name in _FROM_SHAPE_ALONE or name.endswith("_like") or (name in _OVERWRITING and _fills_memory(args[0])):
            arguments[0] = _geometry(arguments[0])  # its values do not matter
        origin = self._combined(operator, arguments)
        result = operator(*args, **kwargs)
        made = [tensor for tensor in dispatch.tensors_in(result) if id(_memory(tensor)) not in given]
        for position, tensor in enumerate((*dispatch.written_by(operator, args, kwargs), *made)):
            if origin is None:
                self._origins.pop(_memory(tensor), None)
            else:
                self.mark(tensor, Origin(hash((origin.digest, position)), True, origin.carried))
        if "empty" in name and origin is None:  # or whatever was in that memory would count as its value
            for tensor in filter(is_plain, made):
                tensor.zero_()
        if origin is not None and isinstance(result, bool | int | float | complex):
            self.decisions.append(origin)
        return result


def _fills_memory(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and is_plain(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
