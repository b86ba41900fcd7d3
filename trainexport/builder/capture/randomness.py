"""Random operators as functions of a key. The trace and the eager check draw through the same mode."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainexport.builder import torch_internals
from trainexport.builder.custom_ops import ops
from trainexport.errors import BuildError

_SEED = 0x7E57ED
_SMALLEST = 2.0**-25


class ExplicitRandomness(torch_internals.TorchDispatchMode):
    """Numbers each draw by its place in the call.

    The place is recognised by a token from the global generator. Activation checkpointing rewinds that
    generator before it recomputes a block, so the block meets its own draws again.
    """

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self._key = key
        self._sites: dict[int, int] = {}
        torch.default_generator.manual_seed(_SEED)

    def _site(self) -> int:
        if torch.initial_seed() != _SEED:
            raise BuildError(
                "The model seeds torch's generator as it runs. Remove that: load(seed=...) sets the stream."
            )
        with torch_internals.outside_modes():
            token = int(torch.empty((), dtype=torch.int64).random_())
        return self._sites.setdefault(token, len(self._sites))

    def mask(self, size: Sequence[int], p: float) -> Tensor:
        return ops.bernoulli(self._key, self._site(), list(size), float(p))

    def uniform(self, size: Sequence[int]) -> Tensor:
        return ops.uniform(self._key, self._site(), list(size))

    def exponential(self, size: Sequence[int]) -> Tensor:
        return -torch.log1p(-self.uniform(size).clamp(min=_SMALLEST))

    def normal(self, size: Sequence[int]) -> Tensor:
        return (2 * self.exponential(size)).sqrt() * (2 * math.pi * self.uniform(size)).cos()

    def integers(self, size: Sequence[int], low: int, high: int) -> Tensor:
        fraction = self.uniform(size).double() + self.uniform(size).double() * 2.0**-24
        return (fraction * (high - low)).long() + low

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        declared = func._schema.arguments
        named = {a.name: a.default_value for a in declared} | dict(zip((a.name for a in declared), args, strict=False))
        named |= kwargs
        if named.get("generator") is not None:
            raise BuildError(f"The model calls {name} with a generator of its own. Leave out `generator=`.")
        if name in _WHOLE:
            return _WHOLE[name](self, named)
        if (draw := _DRAWS.get(name.removesuffix("_").removesuffix("_like"))) is None:
            with self:
                found = func.decompose(*args, **kwargs)
            return func(*args, **kwargs) if found is NotImplemented else found
        like = next((named[k] for k in ("self", "mean", "std") if isinstance(named.get(k), Tensor)), None)
        drawn = draw(self, named, named.get("size") if like is None else like.shape)
        if name.endswith("_"):
            return named["self"].copy_(drawn)
        dtype = named.get("dtype") if isinstance(named.get("dtype"), torch.dtype) else None
        dtype = dtype or (drawn.dtype if like is None else like.dtype)
        if dtype.is_complex:
            raise BuildError(f"The model calls {name} for complex numbers. Draw the two parts separately.")
        return drawn.to(dtype)


Named = dict[str, Any]


def _bernoulli(draws: ExplicitRandomness, named: Named, size: Sequence[int]) -> Tensor:
    p: Any = named.get("p", named["self"])
    return draws.uniform(size) < p if isinstance(p, Tensor) else draws.mask(size, p)


def _normal(draws: ExplicitRandomness, named: Named, size: Sequence[int]) -> Tensor:
    if isinstance(named["mean"], Tensor) and isinstance(named["std"], Tensor):
        size = torch.broadcast_shapes(named["mean"].shape, named["std"].shape)
    return draws.normal(size) * named["std"] + named["mean"]


def _dropout(draws: ExplicitRandomness, named: Named) -> tuple[Tensor, Tensor]:
    tensor, p = named["input"], named["p"]
    if named["train"] is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    mask = draws.mask(tensor.shape, 1 - p)
    return torch.ops.aten.native_dropout_backward(tensor, mask, 1 / (1 - p) if p < 1 else 0.0), mask


def _rrelu(draws: ExplicitRandomness, named: Named, in_place: bool = False) -> Tensor:
    tensor, lower, upper = named["self"], named["lower"], named["upper"]
    if named["training"]:
        slope = (draws.uniform(tensor.shape) * (upper - lower) + lower).to(tensor.dtype)
        found = tensor * named["noise"].copy_(slope.masked_fill(tensor > 0, 1.0))
    else:
        found = torch.nn.functional.leaky_relu(tensor, (lower + upper) / 2)
    return tensor.copy_(found) if in_place else found


def _multinomial(draws: ExplicitRandomness, named: Named) -> Tensor:
    """The largest of weight / exponential is a draw in proportion to the weights."""
    weights, count = named["self"], named["num_samples"]
    if not named["replacement"]:
        return (weights / draws.exponential(weights.shape)).topk(count).indices
    return (weights.unsqueeze(-2) / draws.exponential((*weights.shape[:-1], count, weights.shape[-1]))).argmax(-1)


def _permutation(draws: ExplicitRandomness, named: Named) -> Tensor:
    order = draws.integers([named["n"]], 0, 2**48).argsort(stable=True)
    return order.to(named["dtype"]) if isinstance(named["dtype"], torch.dtype) else order


_WHOLE: dict[str, Callable[[ExplicitRandomness, Named], Any]] = {
    "native_dropout": _dropout,
    "rrelu_with_noise": _rrelu,
    "rrelu_with_noise_": lambda draws, named: _rrelu(draws, named, in_place=True),
    "multinomial": _multinomial,
    "randperm": _permutation,
}
# Each stands for the operator, its in-place form and its _like form.
_DRAWS: dict[str, Callable[[ExplicitRandomness, Named, Any], Tensor]] = {
    "bernoulli": _bernoulli,
    "normal": _normal,
    "rand": lambda draws, named, size: draws.uniform(size),
    "randn": lambda draws, named, size: draws.normal(size),
    "randint": lambda draws, named, size: draws.integers(size, named.get("low", 0), named["high"]),
    "uniform": lambda draws, named, size: draws.uniform(size) * (named["to"] - named["from"]) + named["from"],
    "exponential": lambda draws, named, size: draws.exponential(size) / named["lambd"],
    "log_normal": lambda draws, named, size: _normal(draws, named, size).exp(),
}
