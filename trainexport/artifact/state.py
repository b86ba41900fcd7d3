"""State as it is held in memory: each tensor says what it is, so that no other module takes a key apart.

A stored manifest says only a tensor's role, and leaves the rest in its key. This is the one place that reads it there.
"""

from msgspec.structs import asdict

from trainexport.artifact.manifest import RANDOM, Manifest, State, StateRole


class TypedState(State, frozen=True):
    """A stored ``State``, with what its key stands for. It is never written to a file.

    Attributes:
        parameter: The key of the parameter that an optimizer's tensor or a sum of gradients belongs to.
        slot: An optimizer's tensor's name in ``torch.optim``, such as "exp_avg", or a group's "lr" or "momentum".
        group: The number of the parameter group whose own "lr" or "momentum" this is.
    """

    parameter: str | None = None
    slot: str | None = None
    group: int | None = None


def typed_state(manifest: Manifest) -> dict[str, TypedState]:
    """The manifest's state, in its order. ``Artifact.state`` holds the result."""
    groups = {f"group{number}": number for number in range(len(manifest.recipe.groups))}

    def typed(key: str, stored: State) -> TypedState:
        match stored.role, key.split("/", 2):  # a parameter's name comes last, and may hold anything
            case "optimizer", [_, group, slot] if group in groups:
                return TypedState(**asdict(stored), slot=slot, group=groups[group])
            case "optimizer", [_, slot, parameter]:
                return TypedState(**asdict(stored), slot=slot, parameter=parameter)
            case "accumulator", [_, _, parameter]:
                return TypedState(**asdict(stored), parameter=parameter)
        return TypedState(**asdict(stored))

    return {key: typed(key, stored) for key, stored in manifest.state.items()}


def restarting_keys(manifest: Manifest) -> list[str]:
    """The state that a reset of the optimizer puts back to its first values."""
    return [key for key, each in manifest.state.items() if each.restarts or each.role in ("optimizer", "accumulator")]


def is_added_by_training(key: str) -> bool:
    """Whether a tensor is not the model's own. It is for a checkpoint whose manifest is not at hand."""
    return key.startswith(("optimizer/", "accumulation/", "random/", "python/"))


def is_python_state(key: str) -> bool:
    """Whether it is kept by one of the user's objects that is neither a module nor an optimizer."""
    return key.startswith("python/")


def is_optimizers(key: str) -> bool:
    return key.startswith("optimizer/")


def added_role(key: str, is_written: bool) -> StateRole:
    """The role of a tensor that is not a module's own."""
    if is_python_state(key):
        return "variable" if is_written else "constant"
    if is_optimizers(key):
        return "optimizer"
    return "random" if key in RANDOM else "accumulator"
