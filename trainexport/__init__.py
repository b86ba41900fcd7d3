"""Export a PyTorch model's whole training step, and train from it without the model's code.

``build`` captures a model, its loss and its optimizer, checks the result against PyTorch, and writes a folder called an
artifact. ``load`` opens that folder, on any machine, as a ``Trainer``::

    trainexport.build(model, "artifact", args=(x,), loss="cross_entropy", target=y, optimizer=optimizer)

    trainer = trainexport.load("artifact")
    for x, y in batches:
        print(float(trainer.step(x, y).loss))
    trainer.save_checkpoint("run.safetensors")

``build_step`` takes the body of your own training loop instead, whatever it does.

``build_stage`` and ``load_stage`` do the same for a model whose loss is computed elsewhere. ``inspect`` and ``graphs``
show what an artifact holds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainexport._torch.versions import explaining_missing_names
from trainexport.errors import ArtifactError, BuildError, BuildWarning, Error, InputError
from trainexport.method import Method
from trainexport.version import __version__ as __version__

if TYPE_CHECKING:
    from trainexport.builder.build import build, build_stage
    from trainexport.builder.step import build_step
    from trainexport.inspection.modules import graphs
    from trainexport.inspection.summary import inspect
    from trainexport.runtime.loading import load
    from trainexport.runtime.result import Result
    from trainexport.runtime.stage import Stage, load_stage
    from trainexport.runtime.trainer import Trainer

__all__ = [
    "ArtifactError",
    "BuildError",
    "BuildWarning",
    "Error",
    "InputError",
    "Method",
    "Result",
    "Stage",
    "Trainer",
    "build",
    "build_stage",
    "build_step",
    "graphs",
    "inspect",
    "load",
    "load_stage",
]

# Imported on first use, so that loading an artifact never pays for the builder's imports.
_HOMES = {
    "build": "builder.build",
    "build_stage": "builder.build",
    "build_step": "builder.step",
    "load_stage": "runtime.stage",
    "Stage": "runtime.stage",
    "graphs": "inspection.modules",
    "inspect": "inspection.summary",
    "load": "runtime.loading",
    "Result": "runtime.result",
    "Trainer": "runtime.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainexport' has no attribute {name!r}")
    with explaining_missing_names(BuildError if name.startswith("build") else ArtifactError):
        return getattr(import_module(f"trainexport.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
