"""State as it is held in memory: each tensor says what it is, so that no other module takes a key apart.

A stored manifest says only a tensor's role. The rest is found here, by building every key that the recipe could have
and looking it up. A parameter's name may hold any character, so splitting a key would not be safe.
"""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict

from trainexport.artifact.manifest import (
    ACCUMULATED,
    RANDOM,
    UPDATES,
    Manifest,
    State,
    StateRole,
    accumulator_state,
    group_state,
    slot_state,
)

# OLD: remove when the operator table lists the optimizers' arguments
_SLOTS = (
    "momentum_buffer exp_avg exp_avg_sq max_exp_avg_sq sum square_avg acc_delta exp_inf mu_product grad_avg "
    "row_var col_var variance"
).split()


class Purpose(Struct, frozen=True):
    """What one of trainexport's own keys stands for. The fields are those of ``TypedState``."""

    role: StateRole
    parameter: str | None = None
    slot: str | None = None
    group: int | None = None


class TypedState(State, frozen=True):
    """A stored ``State``, with what its key stands for. It is never written to a file.

    - ``parameter``: the key of the parameter that an optimizer's tensor or a sum of gradients belongs to.
    - ``slot``: an optimizer's tensor's name in ``torch.optim``, such as "exp_avg", or a group's "lr" or "momentum".
    - ``group``: the number of the parameter group whose own "lr" or "momentum" this is.
    """

    parameter: str | None = None
    slot: str | None = None
    group: int | None = None


def training_keys(parameters: Iterable[str], groups: int) -> dict[str, Purpose]:
    """Every key that any recipe may add to a model's own, given the parameters and the number of groups."""
    found = dict.fromkeys(RANDOM, Purpose("random"))
    found |= {UPDATES: Purpose("optimizer"), ACCUMULATED: Purpose("accumulator")}
    for group in range(groups):
        found |= {group_state(group, slot): Purpose("optimizer", slot=slot, group=group) for slot in ("lr", "momentum")}
    for parameter in parameters:
        found[accumulator_state(parameter)] = Purpose("accumulator", parameter)
        found |= {slot_state(parameter, slot): Purpose("optimizer", parameter, slot) for slot in _SLOTS}
    return found


def typed_state(manifest: Manifest) -> dict[str, TypedState]:
    """The manifest's state, in its order. ``Artifact.state`` holds the result."""
    groups = manifest.recipe.groups
    purposes = training_keys((key for group in groups for key in group.parameters), len(groups))
    found = {}
    for key, stored in manifest.state.items():
        fields = asdict(stored)
        if key in purposes and purposes[key].role == stored.role:
            fields |= asdict(purposes[key])
        found[key] = TypedState(**fields)
    return found
