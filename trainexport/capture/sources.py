"""What ``build`` was given to export, as a module, an example batch and the axes that are dynamic."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from trainexport._torch.building import uncompiled
from trainexport.capture import losses, shapes
from trainexport.capture.batch import Batch, as_arguments
from trainexport.capture.mends import cond
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probing import probe, safeguards
from trainexport.capture.programs.files import load_program
from trainexport.capture.programs.modules import as_module, program_axes, require_distinct_inputs
from trainexport.errors import BuildError


@dataclass(frozen=True)
class Source:
    """A model and its example arguments. ``program`` is None for a live module."""

    model: Model
    args: tuple[object, ...]
    kwargs: dict[str, object]
    program: ExportedProgram | None = None

    def batch(self, target: object = None) -> Batch:
        return Batch(self.model.module.forward, self.args, self.kwargs, target, by_name=self.program is not None)

    def axes(self, batch: Batch, dynamic_shapes: object) -> shapes.Axes:
        if self.program is not None:
            if dynamic_shapes is not None:
                raise BuildError(
                    "A program's shapes are settled when it is exported. Pass dynamic_shapes to torch.export.export."
                )
            return shapes.with_target_axes(batch, program_axes(self.program, self.model.module, batch))
        if dynamic_shapes is None:
            return shapes.batch_axes(batch.tensors)
        return shapes.with_target_axes(batch, shapes.declared_axes(batch, dynamic_shapes))

    def reference(self, module: object) -> Model | None:
        """The model that was given as ``reference=``, unless it is the source itself."""
        if module is None or (self.program is None and _unwrapped(module) is self.model.module):
            return None
        return Model(_unwrapped(module))

    def made_up_target(self, loss: str) -> torch.Tensor:
        """An example target for a named loss, which fits the model's output on the example."""
        batch = self.batch()
        model_call = ModelCall(self.model, batch)
        with safeguards.untouched(model_call), probe.explained(), cond.as_branch():
            output = model_call.output({key: tensor.clone() for key, tensor in batch.tensors.items()})
        return losses.example_target(loss, output)


def _wrong_kind(source: object) -> BuildError:
    found = f"a {type(source).__name__}"
    if isinstance(source, Mapping):
        found = "a state dict, which holds weights and no computation"
    elif isinstance(source, torch.jit.ScriptModule):
        found = "a TorchScript module; pass the Python module that it was made from"
    elif isinstance(source, type):
        found = f"the class {source.__name__}; pass an instance"
    return BuildError(f"Expected an nn.Module, an ExportedProgram or the path of a .pt2 file, and found {found}.")


def _unwrapped(module: object) -> nn.Module:
    """The model inside ``torch.compile``."""
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise _wrong_kind(module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise BuildError(
            f"Pass the model inside {type(module).__name__} (its .module). A trainer does its own data parallelism."
        )
    return uncompiled(module)


def open_source(
    source: object, args: Sequence[object] | None, kwargs: Mapping[str, object] | None, like: Model | None = None
) -> Source:
    """A program takes its tied tensors from the model that it is ``like``, if that is given."""
    args, kwargs = as_arguments(args, kwargs)
    if isinstance(source, str | os.PathLike):
        source = load_program(Path(source))
    if not isinstance(source, ExportedProgram):
        module = _unwrapped(source)
        if not args and not kwargs:
            raise BuildError("A module needs an example batch: pass args=(x, ...) or kwargs={...}.")
        return Source(Model(module), tuple(args or ()), dict(kwargs or {}))
    if not args and not kwargs:
        if source.example_inputs is None:
            raise BuildError("The program was saved without its example. Pass one as args=(x, ...).")
        args, kwargs = source.example_inputs
    require_distinct_inputs(source)
    model = Model(as_module(source), by_memory=True, like=like)
    return Source(model, tuple(args or ()), dict(kwargs or {}), source)
