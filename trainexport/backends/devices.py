"""The devices that torch can use here."""

import torch

from trainexport.backends.protocol import DeviceLike
from trainexport.errors import ArtifactError, InputError


def find_device(name: DeviceLike) -> torch.device:
    """The device, with its index, or an error that says why it cannot be used here."""
    unknown = f"Expected the device to be 'cpu', 'cuda' or 'cuda:N', and found {name!r}."
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise InputError(unknown) from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(unknown)
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        why = "it sees no GPU" if torch.backends.cuda.is_built() else "it was built without CUDA"
        raise ArtifactError(f"Cannot use the device {name!r} with torch {torch.__version__}: {why}. Use device='cpu'.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ArtifactError(f"Cannot use the device {name!r}: this machine has {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", index)


def gpu_capability(device: torch.device) -> str | None:
    """A GPU's compute capability, such as "9.0". The CPU has none."""
    return ".".join(map(str, torch.cuda.get_device_capability(device))) if device.type == "cuda" else None
