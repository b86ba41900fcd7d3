"""Write the conformance files into a new folder: python -m loaders.conformance FOLDER"""

import shutil
import sys
from pathlib import Path

import torch

from loaders.conformance import damage, training

GOLDEN = Path(__file__).parents[2] / "tests/golden/format-1/images"
SCRIPTS = [
    training.images,
    training.text,
    training.text_in_bfloat16,
    training.loop,
    training.branches,
    training.first_release,
    damage.damaged,
    damage.unusable,
]

if __name__ == "__main__":
    out = Path(sys.argv[1])
    shutil.copytree(GOLDEN, out / "first_release")
    for write in SCRIPTS:
        torch.manual_seed(0)
        write(out / write.__name__)
