"""Reading a .pt2 file, and saying what a file is if it is not one."""

import importlib
import re
import sys
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from trainexport._torch import exported
from trainexport.errors import BuildError, first_line

_EXPECTED = "Expected a program saved with torch.export.save(torch.export.export(model, example_args), 'model.pt2')."


def _what_else(path: Path) -> str | None:
    """What a file is, if it is one of those that people mistake for a program."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            start = file.read(16)
        if start[8:9] == b"{":
            return "a safetensors file, which holds weights and no computation"
        return "a cut-off zip archive" if start.startswith(b"PK") else "not a .pt2 archive"
    with zipfile.ZipFile(path) as archive:
        names = [name.partition("/")[2] for name in archive.namelist()]
    if "constants.pkl" in names:
        return "a TorchScript file"
    if "data.pkl" in names:
        return "a torch.save file, such as a state dict, which holds no computation"
    if any(name.startswith("data/aotinductor") for name in names) and not any(n.startswith("models/") for n in names):
        return "an AOTInductor package, compiled for inference"
    return None


def load_program(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise BuildError(f"{path} does not exist or is not a file. {_EXPECTED}")
    causes: list[BaseException] = []
    try:
        if found := _what_else(path):
            raise BuildError(f"{path} is {found}. {_EXPECTED}")
        with path.open("rb") as file, exported.logging_errors_to(causes):
            return torch.export.load(file)
    except BuildError:
        raise
    except Exception as error:
        cause = first_line(causes[0] if causes else error)
        if "transformers" in cause and _import_output_classes(cause):
            return load_program(path)
        raise BuildError(
            f"Cannot read {path} with torch {torch.__version__}: {cause.rstrip('.')}. If another torch version "
            "wrote it, export it again with this one. If it names a class or an operator of yours, import that first."
        ) from error


def _import_output_classes(cause: str) -> bool:
    """A program that returns a Hugging Face output loads only once its class is imported. True if that was new."""
    named = re.search(r"\b(transformers(?:\.\w+)*)\.\w+", cause)
    if named is None or named[1] in sys.modules:
        return False
    try:
        importlib.import_module(named[1])
    except ImportError:
        return False  # the caller reports the error that named the class
    return True
