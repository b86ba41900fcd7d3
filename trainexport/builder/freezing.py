"""Choosing the frozen weights that a build lends and packs, and telling the user what packing did."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import torch

from trainexport._torch import running
from trainexport.capture.frozen import quantising
from trainexport.capture.frozen.lending import LentWeights, NotFrozen
from trainexport.capture.frozen.quantising import PackedWeight
from trainexport.capture.model import Model
from trainexport.errors import BuildError, some

T = TypeVar("T")
_WORTH_LENDING = 1 << 20  # bytes


def with_frozen_weights(
    model: Model, trained: Collection[str], storage: str | None, given: Mapping[int, PackedWeight], run: Callable[[], T]
) -> T:
    """Run a build that borrows the model. Its parameters count as frozen until the build sees one of them change.

    Those that are ``trained`` never do. ``given`` has the weights that came packed, by their tensors' ids.
    """
    frozen = {key: held.tensor for key, held in model.held.items() if held.kind == "parameter" and key not in trained}
    packed = {key: given[id(held.tensor)] for key, held in model.held.items() if id(held.tensor) in given}
    quantised = set(packed)
    if storage is not None:
        bits = quantising.BITS[storage]
        plain = {key: weight.detach() for key, weight in frozen.items() if key not in packed}
        packed |= {
            key: quantising.quantised(each, bits) for key, each in plain.items() if quantising.can_shrink(each, bits)
        }
    lent = {key: weight for key, weight in frozen.items() if key in packed or weight.nbytes >= _WORTH_LENDING}
    model.lent, changing = LentWeights(lent, packed), quantised & set(trained)
    while not changing:
        try:
            return run()
        except NotFrozen as found:
            model.lent, changing = model.lent.without(found.keys), quantised & found.keys
    raise BuildError(
        f"torchao has quantised {some(sorted(changing))}, which must then stay frozen, and yet it changes."
    )


def about_rounding(model: Model, storage: str | None, loss: Callable[[], float | None]) -> list[str]:
    """``loss`` runs the example in eager, with the same draws each time. The model must be borrowed."""
    packed = model.lent.packed
    if storage is None:
        return []
    if not packed:
        return [f'frozen="{storage}" changed nothing: the model has no frozen matrix that it would make smaller.']
    before = sum(model.lent.tensors[key].nbytes for key in packed)
    after = sum(part.nbytes for each in packed.values() for part in each.parts.values())
    text = f"The frozen matrices are stored in {after / 1e6:.4g} MB instead of {before / 1e6:.4g} MB."
    with model.lent.unrounded():
        exact = loss()
    if exact is None or (rounded := loss()) is None:
        return [text]
    change = f" ({(rounded - exact) / abs(exact):+.2%})" if exact and math.isfinite(exact) else ""
    return [f"{text} Rounding them moved the example's loss from {exact:.5g} to {rounded:.5g}{change}."]


def about_bfloat16(model: Model) -> list[str]:
    """A warning if a large model computes in bfloat16, and this processor has no instructions for that."""
    size = sum(each.nbytes for each in model.tensors() if each.dtype is torch.bfloat16 and each.dim() > 1)
    if size < _WORTH_LENDING or running.has_fast_bfloat16():
        return []
    return [
        "The model computes in bfloat16, which a processor like this one does several times slower than float32. For "
        'float32 arithmetic over the same small weights, call model.float() and build with frozen="bfloat16".'
    ]
