"""An operator or an optimizer's definition on lists of tensors, by torch's kernels for whole lists."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import cuda_kernels
from trainexport.backends.fx.kernels.writes import in_layout
from trainexport.backends.fx.passes.lists import ON_LISTS
from trainexport.execution.operators import implements, resolve


def _as_operand(value: Any) -> Any:
    """A scalar on the host is a number, which costs the kernel nothing."""
    if isinstance(value, TensorList):
        return value.tensors
    return value.item() if isinstance(value, Tensor) and value.is_cpu else value


class TensorList:
    """Tensors of one dtype that take a tensor's place in an optimizer's definition. It has what those use."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = list(tensors)
        self.dtype, self.dim = tensors[0].dtype, tensors[0].dim

    def apply(self, name: str, *operands: object, **options: object) -> "TensorList":
        given = [_as_operand(each) for each in operands]
        kernel = cuda_kernels.for_each(name, with_scalar=any(isinstance(each, Tensor) for each in given))
        return TensorList(kernel(self.tensors, *given, **options))

    __add__ = __radd__ = functools.partialmethod(apply, "add")
    __sub__ = functools.partialmethod(apply, "sub")
    __mul__ = __rmul__ = functools.partialmethod(apply, "mul")
    __truediv__ = functools.partialmethod(apply, "div")
    __neg__ = functools.partialmethod(apply, "neg")
    abs = functools.partialmethod(apply, "abs")
    sqrt = functools.partialmethod(apply, "sqrt")
    rsqrt = functools.partialmethod(apply, "rsqrt")

    def clamp(self, min: float | None = None, max: float | None = None) -> "TensorList":
        raised = self if min is None else self.apply("clamp_min", min)
        return raised if max is None else raised.apply("clamp_max", max)

    def mean(self, *axes: int, keepdim: bool = False) -> "TensorList":
        return TensorList([each.mean(axes, keepdim) if axes else each.mean() for each in self.tensors])

    def masked_fill(self, condition: Tensor, value: float) -> "TensorList":
        if condition.is_cpu and not condition:
            return self
        if condition.is_cpu:
            filled = cuda_kernels.for_each("neg")(self.tensors)
            cuda_kernels.for_each("zero_")(filled)
            return TensorList(filled) + value
        return TensorList([each.masked_fill(condition, value) for each in self.tensors])

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].apply("maximum", args[1]) if function is torch.maximum else NotImplemented


def _aten(name: str, arguments: dict[str, Any]) -> list[Tensor]:
    tensors = arguments.pop("self")
    if name == "clamp":
        return tensors.clamp(**arguments).tensors
    options = {option: arguments.pop(option) for option in ("alpha", "value") if option in arguments}
    if "alpha" in options and not isinstance(arguments["other"], TensorList):
        arguments["other"] *= options.pop("alpha")
    if name == "addcmul" and isinstance(arguments["tensor2"], Tensor):
        return (tensors + arguments["tensor1"] * (arguments["tensor2"] * options.get("value", 1))).tensors
    if name == "sgn":  # the same for real numbers
        return tensors.apply("sign").tensors
    if name in ("addcmul", "addcdiv"):
        return tensors.apply(name, arguments["tensor1"], arguments["tensor2"], **options).tensors
    if name == "lerp":
        return tensors.apply(name, arguments["end"], arguments["weight"]).tensors
    return tensors.apply(name.removeprefix("linalg_vector_"), *arguments.values(), **options).tensors


def _optimizer(
    definition: Callable[..., Any], lists: dict[str, Sequence[Tensor]], shared: dict[str, Any]
) -> list[Tensor]:
    """Parameters with axes go together if their scalar slots are known to be equal, as they nearly always are."""
    params = lists["param"]
    scalars = [name for name, tensors in lists.items() if not tensors[0].dim()]
    lists["grad"] = in_layout(lists["grad"], params)
    groups: dict[object, list[int]] = defaultdict(list)
    for position in range(len(params)):
        slots = [lists[name][position] for name in scalars]
        is_alone = definition.__name__ == "muon" or "param" in scalars or not all(each.is_cpu for each in slots)
        groups[position if is_alone else tuple(each.item() for each in slots)].append(position)
    found: dict[int, list[Tensor]] = {}
    for positions in groups.values():
        own: dict[str, Any] = {name: tensors[positions[0]] for name, tensors in lists.items()}
        if len(positions) > 1:
            own |= {name: TensorList([lists[name][at] for at in positions]) for name in lists if name not in scalars}
        results = definition(**shared, **own)
        for number, position in enumerate(positions):
            found[position] = [each.tensors[number] if isinstance(each, TensorList) else each for each in results]
    return [found[position][slot] for slot in range(len(found[0])) for position in range(len(params))]


@implements(ON_LISTS)
def on_lists(operator: str, listed: Sequence[str], **arguments: Any) -> list[Tensor] | Tensor:
    callee, lists = resolve(operator), {name: arguments.pop(name) for name in listed}
    if callee.row.optimizer:
        results = _optimizer(callee.function, lists, arguments)
    else:
        results = _aten(callee.row.name, {name: TensorList(tensors) for name, tensors in lists.items()} | arguments)
    return results if len(results) > 1 else results[0]
