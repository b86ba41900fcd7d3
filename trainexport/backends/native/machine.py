"""What a native library depends on, and whether this machine has it. Imports no torch."""

import platform
import re
from pathlib import Path

from trainexport.artifact.manifest import Native

# The processor features that a compiler may use unasked, by their names in /proc/cpuinfo.
_INSTRUCTION_SETS = re.compile(
    r"sse.*|ssse3|pni|avx.*|amx.*|fma4?|f16c|bmi\d|abm|popcnt|movbe|adx|gfni|apx.*"
    r"|asimd.*|sve.*|sme.*|fp|fphp|bf16|i8mm|atomics|lrcpc|ilrcpc|fcma|jscvt|flagm2?|frint|sha3"
)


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


def why_unusable(native: Native, torch_version: str, gpu_capability: str | None) -> str | None:
    """Why the library must not be loaded here, or None if it may be."""
    if native.torch != torch_version:
        return f"it was built for torch {native.torch}, and this is torch {torch_version}"
    if native.platform != platform_name():
        return f"it was built for {native.platform}, and this is {platform_name()}"
    if missing := sorted(set(native.cpu_features) - set(cpu_features())):
        return f"it was built for a processor with {', '.join(missing)}, which this one lacks"
    if native.gpu_capability != gpu_capability:
        return f"it was built for a GPU of compute capability {native.gpu_capability}, and this has {gpu_capability}"
    return None
