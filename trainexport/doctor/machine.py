"""The machine's details, for the head of the report."""

import contextlib
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from trainexport.backends.devices import gpu_capability
from trainexport.doctor.processes import cores
from trainexport.version import __version__

_PACKAGES = ("triton", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "numpy")


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def details(device: str) -> str:
    facts = {
        "trainexport": __version__,
        "system": platform.platform(),
        "processor": f"{_processor()}; usable cores: {cores()}; torch's threads: {torch.get_num_threads()}",
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if device != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        facts |= {
            "GPU": f"{torch.cuda.get_device_name(device)} ({device} of {torch.cuda.device_count()})",
            "capability": str(gpu_capability(torch.device(device))),
            "GPU memory": f"{free >> 20} MiB free of {total >> 20}",
            "driver": _driver(),
            "CUDA": str(torch.version.cuda),
            "cuDNN": str(torch.backends.cudnn.version()),
        }
    facts |= {package: _version(package) for package in _PACKAGES}
    return "\n".join(f"{name:16} {value}" for name, value in facts.items())
