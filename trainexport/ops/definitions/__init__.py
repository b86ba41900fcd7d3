"""The ``trainexport.*`` operators, each defined by a function in plain torch operators.

They keep what a backend may want to run its own way recognisable in a stored graph. The source of a
definition is copied into an artifact's FX code, so it may use only torch and its own module's functions.
"""

from collections.abc import Callable
from typing import Any

from trainexport.ops.definitions import attention, ctc, grouped, guards, losses, packed, randomness, recurrent
from trainexport.ops.definitions.optimizers import OPTIMIZERS

DEFINITIONS: dict[str, Callable[..., Any]] = {op: each.update for op, each in OPTIMIZERS.items()} | {
    f"trainexport.{function.__name__}": function
    for function in (
        attention.attention,
        attention.attention_backward,
        ctc.ctc_loss,
        ctc.ctc_loss_backward,
        grouped.grouped_product,
        grouped.grouped_outer_product,
        guards.guard_index,
        guards.first_fault,
        guards.commit,
        losses.cross_entropy_backward,
        packed.unpack,
        randomness.random_key,
        randomness.uniform,
        randomness.bernoulli,
        recurrent.recurrent,
        recurrent.recurrent_backward,
    )
}
