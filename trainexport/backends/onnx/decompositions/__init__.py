"""Operators written in simpler ATen operators, where torch's own decomposition is missing or slow in ONNX Runtime."""

from collections.abc import Callable, Sequence

from torch import Tensor

from trainexport._torch import tracing
from trainexport._torch.dispatch import is_overload
from trainexport.backends.onnx.decompositions import (  # noqa: F401 (each enters its functions in the tables)
    attention,
    complex_numbers,
    fourier,
    grid_sampling,
    layers,
    losses,
    matrices,
    moves,
    products,
    quantisation,
    ranks,
    resampling,
    scans,
    sequences,
    special,
)
from trainexport.backends.onnx.decompositions.registry import OF_COMPLEX, OF_REALS, Decomposition, look_up
from trainexport.execution import operators
from trainexport.ops.definitions import DEFINITIONS

Finder = Callable[[str], Decomposition | None]  # from the name of an operator


def own(op: str) -> Decomposition | None:
    return look_up(OF_REALS, op) or DEFINITIONS.get(op)


def of_complex(op: str) -> Decomposition | None:
    return look_up(OF_COMPLEX, op) or DEFINITIONS.get(op)


def stock(op: str) -> Decomposition | None:
    """torch's decomposition, taking keyword-only arguments in their places too."""
    operator = operators.resolve(op)
    if not is_overload(operator.function) or (function := tracing.all_decompositions().get(operator.function)) is None:
        return None

    def call(*given: object) -> Tensor | Sequence[Tensor]:
        args, kwargs = operator.split(dict(zip(operator.row.parameters, given, strict=True)))
        return function(*args, **{name: value for name, value in kwargs.items() if value is not None})

    return call
