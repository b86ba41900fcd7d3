"""The model's state dict as an artifact holds it: which tensor has which names, and which of them never change."""

from trainexport.artifact.manifest import Manifest, State
from trainexport.artifact.packed import Packed, is_packed_part


def named_weights(manifest: Manifest, trainable: bool = False) -> dict[str, State | Packed]:
    """Each tensor of the model's state dict, by key. The ``trainable`` ones are those that training changes."""
    plain: dict[str, State | Packed] = {
        key: state for key, state in manifest.state.items() if state.keys and (state.written or not trainable)
    }
    return plain if trainable else plain | {key: packed for key, packed in manifest.packed.items() if packed.keys}


def frozen_keys(manifest: Manifest) -> set[str]:
    """The state that holds frozen parameters. A runner on the CPU maps it from the weights file."""
    return {
        key
        for key, state in manifest.state.items()
        if state.stored and not state.written and (state.role == "parameter" or is_packed_part(key))
    }
