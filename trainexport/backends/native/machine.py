"""What a native library depends on, and whether this machine has it. Imports no torch."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from trainexport.artifact.manifest import Library, Manifest, Native
from trainexport.ir import sizes

# The processor features that a compiler may use unasked, by their names in /proc/cpuinfo.
_INSTRUCTION_SETS = re.compile(
    r"sse.*|ssse3|pni|avx.*|amx.*|fma4?|f16c|bmi\d|abm|popcnt|movbe|adx|gfni|apx.*"
    r"|asimd.*|sve.*|sme.*|fp|fphp|bf16|i8mm|atomics|lrcpc|ilrcpc|fcma|jscvt|flagm2?|frint|sha3"
)
_USUAL_CUDA_HOME = "/usr/local/cuda"
_SHOWN_CONDITIONS, _SHORT_CONDITION = 4, 32  # how many a message shows, and of how many characters at most


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call is there."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX") or usual) is not None


def _has_cuda_toolkit() -> bool:
    """Whether CUDA's headers are where torch will look for the toolkit."""
    nvcc = shutil.which("nvcc")
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    home = Path(named or (Path(nvcc).parent.parent if nvcc else _USUAL_CUDA_HOME))
    folders = [home / "include", *home.glob("targets/*/include")]
    if extra := os.environ.get("CUDA_INC_PATH"):
        folders.append(Path(extra))
    return home.is_dir() and any((folder / "cuda_runtime.h").is_file() for folder in folders)


def missing_for_cuda() -> list[str]:
    """What Inductor needs to compile for a GPU and this machine lacks, each with its remedy."""
    missing = []
    if not _has_cuda_toolkit():
        missing.append("the CUDA toolkit, which was not found (install it, and set CUDA_HOME to its folder)")
    if find_spec("triton") is None:
        missing.append("Triton, which is not installed (install the version that your torch asks for)")
    return missing


def torch_version() -> str | None:
    """The version of the installed torch, read from its files, or None if there is none."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"__version__ = ['\"](.+?)['\"]", Path(spec.origin).with_name("version.py").read_text())
    return found[1] if found else "of an unknown version"


def platform_name() -> str:
    return f"{platform.system()}-{platform.machine()}".lower()


def cpu_features() -> tuple[str, ...]:
    """The processor's instruction sets or, where the system does not list them, its name."""
    try:
        listed = re.search(r"^(?:flags|Features)\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        listed = None
    if listed is None:
        return (platform.processor() or platform.machine(),)
    return tuple(sorted(flag for flag in listed[1].split() if _INSTRUCTION_SETS.fullmatch(flag)))


def why_unusable(native: Native, torch_version: str, gpu_capability: str | None) -> str:
    """Why the library must not be loaded here, or an empty text if it may be."""
    if native.torch != torch_version:
        return f"it was built for torch {native.torch}, and this is torch {torch_version}"
    if native.platform != platform_name():
        return f"it was built for {native.platform}, and this is {platform_name()}"
    if missing := sorted(set(native.cpu_features) - set(cpu_features())):
        return f"it was built for a processor with {', '.join(missing)}, which this one lacks"
    if native.gpu_capability != gpu_capability:
        return f"it was built for a GPU of compute capability {native.gpu_capability}, and this has {gpu_capability}"
    return ""


def compiled_for(manifest: Manifest, device: str) -> Native | None:
    """The record of the libraries for this kind of device, if the artifact has any."""
    return next((each for kind, each in manifest.native.items() if device.startswith(kind)), None)


def library_for(native: Native, entry: str, dims: Mapping[str, int]) -> Library | None:
    """The library that runs an entry point at these sizes, if there is one."""
    own = (library for library in native.libraries if library.entry == entry)
    return next((library for library in own if all(sizes.evaluate(each, dims) for each in library.conditions)), None)


def _in_short(conditions: Sequence[str]) -> str:
    """The ranges come first. What a compiler assumes beyond them is mostly the same again, in longer words."""
    shown = [each for each in conditions if len(each) <= _SHORT_CONDITION][:_SHOWN_CONDITIONS]
    rest = len(conditions) - len(shown)
    return " and ".join([*shown, *([f"{rest} more in the manifest"] if rest else [])])


def fallbacks(native: Native, entries: Iterable[str]) -> dict[str, str]:
    """For each of these entry points that has no library for some sizes, when it runs as on fx."""
    found = {}
    for entry in entries:
        covered = [_in_short(library.conditions) for library in native.libraries if library.entry == entry]
        if all(covered):
            found[entry] = f"unless {', or '.join(covered)}" if covered else "always"
    return found
