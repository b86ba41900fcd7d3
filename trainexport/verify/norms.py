"""Measuring arrays of any dtype, with no overflow, underflow or warning."""

import math

import numpy as np

from trainexport.verify.sides import Values, with_role

_SAFE_FROM_UNDERFLOW = 1e-12  # the squares that make up a smaller float32 norm may have rounded to zero


def is_inexact(array: np.ndarray) -> bool:
    """Whether its values can round. NumPy does not count bfloat16 as inexact."""
    return array.dtype.kind not in "biu"


def computable(array: np.ndarray) -> np.ndarray:
    """In at least 32 bits."""
    return array.astype(np.float32) if is_inexact(array) and array.itemsize < 4 else np.asarray(array)


def norm(array: np.ndarray) -> float:
    """Over the finite elements."""
    values = computable(array).reshape(-1)
    with np.errstate(all="ignore"):
        found = float(np.linalg.norm(values))
    if _SAFE_FROM_UNDERFLOW < found < math.inf or not values.any():
        return found
    magnitudes = np.abs(values[np.isfinite(values)]).astype(np.float64)
    largest = float(magnitudes.max(initial=0.0))
    return largest * float(np.linalg.norm(magnitudes / largest)) if largest else 0.0


def gap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The one less the other."""
    with np.errstate(all="ignore"):
        return np.asarray(computable(first) - computable(second))


def overall_norm(values: Values) -> float:
    """The norm of all gradients together."""
    return math.hypot(*map(norm, with_role(values, "gradient").values()))
