"""Building from_c.c and the C library, with what scripts/setup-loaders has installed."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def command(mode, artifact, inputs):
    """The command that runs the program. ``inputs`` has each input's batches, in the order of the signature."""
    import numpy as np
    from safetensors.numpy import save_file

    build, source = ROOT / "build/release", ROOT / "loaders/c"
    link = [f"-I{source}/include", f"-L{build}", f"-Wl,-rpath,{build}", "-ltrainexport"]
    for step in (
        ["cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={ROOT}/build/tools/x86_64"],
        ["cmake", "--build", build, "--target", "trainexport"],
        ["cc", "-O2", ROOT / "benchmarks/from_c.c", "-o", build / "from_c", *link],
    ):
        subprocess.run(step, check=True, stdout=subprocess.DEVNULL)
    names = json.loads((artifact / "manifest.json").read_text())["signatures"]["train"]["tensors"]
    batches = artifact.with_name("batches.safetensors")
    save_file({name: np.stack(each) for name, each in zip(names, inputs, strict=True)}, batches)
    return [build / "from_c", mode, artifact, batches]
