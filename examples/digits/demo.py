"""Export a small CNN, build it, train it in a process that cannot import it, and load the result back.

The data is scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from model import DigitsNet
from safetensors.numpy import save_file
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def write_data(folder):
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, x_test, y, y_test = train_test_split(
        images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    for name, arrays in (("train", {"x": x, "y": y}), ("test", {"x": x_test, "y": y_test})):
        np.savez(folder / f"{name}.npz", **arrays)
        save_file(arrays, folder / f"{name}.safetensors")  # for the examples in C and JavaScript
    return torch.from_numpy(x_test), torch.from_numpy(y_test)


def export(folder, example):
    torch.manual_seed(0)
    program = torch.export.export(DigitsNet(), (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, folder / "model.pt2")


def trainexport(folder, command):
    """Python's -I keeps this script's folder, and with it model.py, off the child's path."""
    print(f"\n$ trainexport {command}", flush=True)
    subprocess.run([sys.executable, "-I", "-m", "trainexport", *command.split()], cwd=folder, check=True)


def main():
    has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/digits"))
    parser.add_argument("--backend", choices=("native", "fx", "onnx"))
    options = parser.parse_args()
    folder, backend = options.out, options.backend or ("native" if has_compiler else "fx")
    if not options.backend and not has_compiler:
        print("There is no C++ compiler here, so this trains on the fx backend and not the native one.")
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = write_data(folder)
    export(folder, images[:32].clone())

    extra = "" if backend == "fx" else f" --{backend}"
    trainexport(folder, f"build model.pt2 -o digits --loss cross_entropy --optimizer adamw --lr 1e-3{extra}")
    files = "--data train.npz --validation test.npz --checkpoint run.safetensors --log run.jsonl"
    trainexport(folder, f"train digits {files} --epochs 15 --batch-size 32 --backend {backend}")
    trainexport(folder, "weights digits --checkpoint run.safetensors -o model.safetensors")

    model = DigitsNet().eval()
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"\nHeld-out accuracy of the original class, with the weights trained on {backend}: {accuracy:.1%}")
    sys.exit(accuracy < 0.97)


if __name__ == "__main__":
    main()
