"""Random operators as functions of a key. The trace and the eager check draw through the same mode."""

import math
import traceback
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from trainexport._torch import dispatch, patches, traced_operators, tracing
from trainexport.capture.mends.distributions import Lengths, Sampler, neighbours, require
from trainexport.errors import BuildError

Named = dict[str, Any]  # all the arguments of a call, by name
_SEED = 0x7E57ED


class ExplicitRandomness(dispatch.OperatorMode):
    """Numbers each draw by its place in the call.

    The place is recognised by a token from the global generator. Activation checkpointing rewinds that
    generator before it recomputes a block, so the block meets its own draws again.

    A random operator that has no rule here reaches the trace as it is, and the build refuses it by name.
    """

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self._key, self._sampler = key, Sampler(key, self._site)
        self._sites: dict[int, int] = {}
        patches.seed_cpu_generator(_SEED)

    def _site(self) -> int:
        if torch.initial_seed() != _SEED:
            raise BuildError(
                "The model seeds torch's generator as it runs. Remove that: load(seed=...) sets the stream."
            )
        with dispatch.outside_modes():
            token = int(torch.empty((), dtype=torch.int64).random_())
        return self._sites.setdefault(token, len(self._sites))

    def _is_outside_trace(self, value: object) -> TypeGuard[Tensor]:
        """Whether, in a trace, this is a tensor that takes no writes: a constant, or one made from constants alone."""
        return isinstance(value, Tensor) and tracing.is_traced(self._key) and type(value) is not type(self._key)

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        if dispatch.is_random(operator):
            return self._draw(operator, args, kwargs)
        if operator is torch.ops.aten.sort.default and _is_packing():
            return torch.ops.aten.sort.stable(**dispatch.by_name(operator, args, kwargs), stable=True)
        result = operator(*args, **kwargs)
        if dispatch.returns_alias(operator):
            return result
        return tuple(map(self._writable, result)) if type(result) is tuple else self._writable(result)

    def _writable(self, result: object) -> object:
        """A new tensor that was made from constants may be drawn into, as gumbel_softmax does."""
        if not self._is_outside_trace(result) or result.layout is not torch.strided:
            return result
        fresh = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=result.device)
        return fresh.copy_(result)

    def _draw(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        name = operator.overloadpacket.__name__
        named: Named = dispatch.defaults(operator) | dispatch.by_name(operator, args, kwargs)
        if named.get("generator") is not None:
            raise BuildError(f"The model calls {name} with a generator of its own. Leave out `generator=`.")
        family = name.removesuffix("_").removesuffix("_like").removesuffix("_functional")
        if family not in _WHOLE and family not in _BY_ELEMENT:
            with self:
                found = operator.decompose(*args, **kwargs)
            return operator(*args, **kwargs) if found is NotImplemented else found
        target = named["self"] if name.endswith("_") else named.get("out")
        if self._is_outside_trace(target):
            raise BuildError(
                f"The model calls {name} on a tensor that is kept outside it, which a graph cannot change. "
                "Draw into a new tensor, or make this one a buffer."
            )
        if family in _WHOLE:
            drawn = _WHOLE[name if name in _WHOLE else family](self._sampler, named)
        else:
            size, dtype = _result_type(family, named)
            if dtype.is_complex:
                raise BuildError(f"The model calls {name} for complex numbers. Draw the two parts separately.")
            drawn = _BY_ELEMENT[family](self._sampler, named, size, dtype).to(dtype)
        if target is None:
            return drawn
        if target.shape != drawn.shape:
            raise BuildError(f"The model calls {name} with an `out=` of another shape. Use the result instead.")
        return target.copy_(drawn)


def _is_packing() -> bool:
    """Sequences of equal length may be packed in any order, but the order decides which draws each of them meets."""
    return any(frame.f_code is pack_padded_sequence.__code__ for frame, _ in traceback.walk_stack(None))


def _result_type(family: str, named: Named) -> tuple[Lengths, torch.dtype]:
    models = [named[name] for name in ("self", "mean", "std") if isinstance(named.get(name), Tensor)]
    size = torch.broadcast_shapes(*(tensor.shape for tensor in models)) if models else named["size"]
    if named.get("out") is not None:
        return size, named["out"].dtype
    if isinstance(named.get("dtype"), torch.dtype):
        return size, named["dtype"]
    if models:
        return size, models[0].dtype
    return size, torch.int64 if family == "randint" else torch.get_default_dtype()


def _bernoulli(sampler: Sampler, named: Named, size: Lengths, dtype: torch.dtype) -> Tensor:
    p: Tensor | float = named["p"] if "p" in named else named["self"]
    if not isinstance(p, Tensor):
        return sampler.mask(size, p)
    require((p >= 0) & (p <= 1), "bernoulli needs probabilities from 0 to 1")
    return sampler.fraction(size, p.dtype) < p


def _normal(sampler: Sampler, named: Named, size: Lengths, dtype: torch.dtype) -> Tensor:
    if isinstance(named["std"], Tensor):
        require(named["std"] >= 0, "normal needs standard deviations of 0 or more")
    return sampler.normal(size, dtype) * named["std"] + named["mean"]


def _exponential(sampler: Sampler, named: Named, size: Lengths, dtype: torch.dtype) -> Tensor:
    drawn = sampler.exponential(size, dtype) / named["lambd"]
    if dtype == torch.float16:  # it would round the smallest draws to 0, whose logarithm is Gumbel noise
        return drawn.clamp(min=neighbours(0, dtype)[2])
    return drawn


def _geometric(sampler: Sampler, named: Named, size: Lengths, dtype: torch.dtype) -> Tensor:
    return (sampler.exponential(size, torch.float64) / -math.log1p(-named["p"])).long() + 1


def _integers(sampler: Sampler, size: Lengths, dtype: torch.dtype, low: int, high: int | Tensor) -> Tensor:
    if isinstance(high, Tensor):
        require(high > low, "randint needs an upper bound above the lower one")
    elif dtype.is_floating_point and isinstance(low, int) and isinstance(high, int):
        # As in torch, the bounds move in to numbers that the dtype has, so that rounding cannot leave the range.
        low = int(min(each for each in neighbours(low, dtype) if each >= low))
        high = int(max(each for each in neighbours(high - 1, dtype) if each < high)) + 1
    return sampler.integers(size, low, high)


def _randint(sampler: Sampler, named: Named, size: Lengths, dtype: torch.dtype) -> Tensor:
    return _integers(sampler, size, dtype, named.get("low", 0), named["high"])


def _random(sampler: Sampler, named: Named, size: Lengths, dtype: torch.dtype) -> Tensor:
    """Without an upper bound, it goes up to the last integer before the dtype's first gap."""
    if named.get("to") is not None:
        high = named["to"]
    elif dtype.is_floating_point:
        high = int(2 / torch.finfo(dtype).eps) + 1
    else:
        high = 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1
    return _integers(sampler, size, dtype, named.get("from", 0), high)


def _dropout(sampler: Sampler, named: Named) -> tuple[Tensor, Tensor]:
    tensor, p = named["input"], named["p"]
    if named["train"] is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    if p == 1:  # eager's dropout draws nothing then
        return tensor * 0, torch.zeros_like(tensor, dtype=torch.bool)
    mask = sampler.mask(tensor.shape, 1 - p)
    return torch.ops.aten.native_dropout_backward(tensor, mask, 1 / (1 - p)), mask


def _rrelu(sampler: Sampler, named: Named) -> Tensor:
    tensor, lower, upper = named["self"], named["lower"], named["upper"]
    if not named["training"]:
        return torch.nn.functional.leaky_relu(tensor, (lower + upper) / 2)
    slope = (sampler.fraction(tensor.shape, tensor.dtype) * (upper - lower) + lower).to(tensor.dtype)
    return tensor * named["noise"].copy_(slope.masked_fill(tensor > 0, 1.0))


def _rrelu_and_noise(sampler: Sampler, named: Named) -> tuple[Tensor, Tensor]:
    noise = named["noise"].clone()
    return _rrelu(sampler, named | {"noise": noise}), noise


def _multinomial(sampler: Sampler, named: Named) -> Tensor:
    weights, count = named["self"], named["num_samples"]
    require((weights >= 0) & (weights < math.inf), "multinomial needs weights that are finite and not negative")
    require((weights > 0).any(-1), "multinomial needs a weight above 0 in each row")
    is_single = isinstance(count, int) and count == 1
    if named["replacement"] and not is_single:
        return sampler.classes(weights, count)
    return sampler.distinct_classes(weights, count)


def _permutation(sampler: Sampler, named: Named) -> Tensor:
    order = sampler.fraction([named["n"]], torch.float64).argsort(stable=True)
    return order.to(named["dtype"]) if isinstance(named.get("dtype"), torch.dtype) else order


def _gamma(sampler: Sampler, named: Named) -> Tensor:
    shape = named["self"]
    return sampler.gamma(shape).to(shape.dtype).clamp(min=torch.finfo(shape.dtype).tiny)


def _dirichlet(sampler: Sampler, named: Named) -> Tensor:
    """As in torch, no share is 0 or 1."""
    dtype, parts = named["self"].dtype, sampler.gamma(named["self"]).clamp(min=torch.finfo(torch.float64).tiny)
    return (parts / parts.sum(-1, keepdim=True)).to(dtype).clamp(torch.finfo(dtype).tiny, neighbours(1, dtype)[0])


# Each name in these tables stands for the operator and its in-place, _like and _functional forms.
_WHOLE: dict[str, Callable[[Sampler, Named], Any]] = {
    "native_dropout": _dropout,
    "rrelu_with_noise": _rrelu,
    "rrelu_with_noise_functional": _rrelu_and_noise,
    "multinomial": _multinomial,
    "randperm": _permutation,
    traced_operators.GAMMA_DRAW: _gamma,
    traced_operators.DIRICHLET_DRAW: _dirichlet,
}
_BY_ELEMENT: dict[str, Callable[[Sampler, Named, Lengths, torch.dtype], Tensor]] = {
    "bernoulli": _bernoulli,
    "cauchy": lambda sampler, named, size, dtype: sampler.cauchy(size, dtype) * named["sigma"] + named["median"],
    "exponential": _exponential,
    "geometric": _geometric,
    "log_normal": lambda sampler, named, size, dtype: _normal(sampler, named, size, dtype).exp(),
    "normal": _normal,
    "rand": lambda sampler, named, size, dtype: sampler.uniform(size, dtype, 0, 1),
    "randint": _randint,
    "randn": lambda sampler, named, size, dtype: sampler.normal(size, dtype),
    "random": _random,
    "uniform": lambda sampler, named, size, dtype: sampler.uniform(size, dtype, named["from"], named["to"]),
}
