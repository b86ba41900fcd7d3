"""Which backends could run an artifact on this machine, found without importing any of them."""

import importlib.util
import re
from pathlib import Path

from trainexport.artifact.manifest import Manifest
from trainexport.backends.native import machine


def _torch_version() -> str | None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"__version__ = ['\"](.+?)['\"]", Path(spec.origin).with_name("version.py").read_text())
    return found[1] if found else "of an unknown version"


def why_not(manifest: Manifest, device: str = "cpu") -> dict[str, str]:
    """For each backend, why it cannot run here, or an empty text if it can. A GPU's own kind is checked at load."""
    torch = _torch_version()
    found = dict.fromkeys(("fx", "native"), "" if torch else "torch is not installed")
    found["onnx"] = "" if importlib.util.find_spec("onnxruntime") else "onnxruntime is not installed"
    if manifest.kind == "stage":
        return found | dict.fromkeys(("native", "onnx"), "a stage runs on the fx backend")
    native = next((each for kind, each in manifest.native.items() if device.startswith(kind)), None)
    if native is None:
        found["native"] = f"it has no library for {device}; add one with `trainexport compile`"
    elif torch:
        found["native"] = machine.why_unusable(native, torch, native.gpu_capability) or ""
    if manifest.onnx is None:
        found["onnx"] = "it has no ONNX graphs; add them with `trainexport onnx`"
    return found
