"""``build`` and ``build_stage``."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from trainexport._torch.versions import explaining_missing_names
from trainexport.artifact import writer
from trainexport.artifact.reader import StrPath
from trainexport.backends.native.exporter import compile_into, require_compiler
from trainexport.backends.onnx.exporter import export_into, require_packages
from trainexport.builder import advice
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.evaluation import add_evaluation
from trainexport.builder.sources import Source, open_source, unwrapped
from trainexport.builder.training import BuildRequest, add_training
from trainexport.capture import erased, losses, probe, program_signs, python_state, safeguards, shapes
from trainexport.capture.batch import Tensors
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.errors import BuildError, BuildWarning
from trainexport.passes.memory_budget import checked_budget
from trainexport.recipe.plan import Settings, UpdatePlan, make_plan

# Tracing switches some of torch's process-wide settings.
_ONE_AT_A_TIME = threading.RLock()


def build(
    source: Any,
    out: StrPath,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: str | Callable[[Any, Any], Any] | None = None,
    target: Any = None,
    optimizer: Any = None,
    scheduler: Any = None,
    total_steps: int | None = None,
    clip_grad_norm: float | None = None,
    clip_grad_value: float | None = None,
    accumulate: int = 1,
    autocast: Any = None,
    skip_nonfinite: bool = False,
    outputs: bool = False,
    memory_budget_mb: float | None = None,
    dynamic_shapes: Any = None,
    reference: torch.nn.Module | None = None,
    eval_source: Any = None,
    onnx: bool = False,
    native: bool = False,
) -> Path:
    """Export a model's training step to the folder ``out``, once it has matched eager PyTorch. Returns that folder.

    The source, the loss, the optimizer, the scheduler and the global random generators are left as they were.

    Args:
        source: An ``nn.Module``, an ``ExportedProgram``, or the path of a ``.pt2`` file.
        args, kwargs: An example batch. A program brings its own.
        loss: None if the source returns its loss. Otherwise "cross_entropy", "mse", "l1", "bce_with_logits",
            or a ``callable(output, target)``.
        target: An example target for ``loss``. A named loss can do without.
        optimizer: A ``torch.optim`` object, a name, a mapping of ``name`` and options, or a list of those.
        scheduler: A ``torch.optim.lr_scheduler`` object, a name or a mapping. It steps once per update.
        total_steps: The length of a schedule that has no formula, such as a ``LambdaLR``.
        clip_grad_norm, clip_grad_value: Clip the gradients before each update, by value first.
        accumulate: The number of batches whose mean gradient makes one update.
        autocast: "bfloat16" runs the model and the loss under autocast, over its own weights.
        skip_nonfinite: A batch whose gradients are not finite changes nothing.
        outputs: Keep the model's outputs in each step's result.
        memory_budget_mb: The most that a step on the example batch should take above the resting state, on the fx
            backend. The backward pass computes again as few activations as that needs.
        dynamic_shapes: As in ``torch.export``. By default the first axis of a module's inputs is dynamic.
        reference: With a program: the original model, to check against and to take eval mode from.
        eval_source: With a program: the same model, exported in eval mode.
        onnx: Also write the graphs in ONNX.
        native: Also compile the step for this machine. This needs a C++ compiler.
    """
    settings = Settings(clip_grad_norm, clip_grad_value, accumulate, autocast, skip_nonfinite, total_steps)
    (loss_name, loss_function), budget = losses.find(loss), checked_budget(memory_budget_mb)
    if target is not None and loss is None:
        raise BuildError("A target needs a loss to go with it. If the model takes the target itself, put it in args.")
    if target is None and loss is not None and loss_name not in losses.NAMED:
        raise BuildError("A callable loss needs an example target: pass target=.")
    if onnx:
        require_packages()
    if native:
        require_compiler()
    with explaining_missing_names(BuildError), _staged(out) as folder:
        opened = open_source(source, args, kwargs)
        original = _reference(opened, reference)
        plan = make_plan(opened.model, original, opened.program is not None, optimizer, scheduler, settings, False)
        with _drafting(opened, original, plan, loss_function) as draft:
            if target is None and loss is not None:
                target = _made_up_target(opened, loss_name)
            batch = opened.batch(target)
            model_call = ModelCall(opened.model, batch, loss_function, bool(plan.settings.autocast))
            flexible = opened.program is None and dynamic_shapes is None
            request = BuildRequest(
                opened, model_call, opened.axes(batch, dynamic_shapes), flexible, original, outputs, budget
            )
            draft.warnings += _about_erased(opened, model_call, original, plan)
            plan, verification, state = add_training(request, plan, draft)
            verification = replace(verification, evaluation=add_evaluation(request, draft, eval_source, state))
            del state
        draft.write(folder, plan.recipe(loss_name), verification)
        _add_backends(folder, shapes.widened(batch.tensors, request.axes), onnx, native)
        _announce(draft)
    return Path(out)


def build_stage(
    source: Any,
    out: StrPath,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Any = None,
    scheduler: Any = None,
    total_steps: int | None = None,
    clip_grad_norm: float | None = None,
    clip_grad_value: float | None = None,
    autocast: Any = None,
    skip_nonfinite: bool = False,
    recompute: bool = False,
    dynamic_shapes: Any = None,
    reference: torch.nn.Module | None = None,
) -> Path:
    """Export a model that has no loss: the gradients of its outputs arrive from outside. Returns ``out``.

    ``backward`` gives a gradient for each floating-point input. If some of the example's inputs have
    ``requires_grad`` set, it gives one for those alone. With ``recompute``, ``forward`` saves as few bytes as
    it can without repeating a matrix product. The other arguments are those of ``build``.
    """
    settings = Settings(clip_grad_norm, clip_grad_value, 1, autocast, skip_nonfinite, total_steps)
    with explaining_missing_names(BuildError), _staged(out) as folder:
        opened = open_source(source, args, kwargs)
        original = _reference(opened, reference)
        plan = make_plan(opened.model, original, opened.program is not None, optimizer, scheduler, settings, True)
        with _drafting(opened, original, plan) as draft:
            batch = opened.batch()
            model_call = ModelCall(opened.model, batch, None, bool(plan.settings.autocast), is_stage=True)
            flexible = opened.program is None and dynamic_shapes is None
            request = BuildRequest(opened, model_call, opened.axes(batch, dynamic_shapes), flexible, original, True)
            draft.warnings += _about_erased(opened, model_call, original, plan)
            plan, verification, _ = add_training(request, plan, draft, batch.differentiable, recompute)
        draft.write(folder, plan.recipe("none"), replace(verification, evaluation="unavailable"))
        _announce(draft)
    return Path(out)


@contextlib.contextmanager
def _staged(out: StrPath) -> Iterator[Path]:
    """Yields the folder to write, in torch's default modes."""
    if not isinstance(out, str | os.PathLike):
        raise BuildError(f"Expected out to be the path of a folder, and found a {type(out).__name__}.")
    with _ONE_AT_A_TIME, probe.generators_restored(), torch.inference_mode(False), torch.enable_grad():  # noqa: SIM117
        with _without_autocast(), writer.staging(Path(out)) as folder:
            yield folder


def _add_backends(folder: Path, example: Tensors, onnx: bool, native: bool) -> None:
    if onnx:
        export_into(folder, example)
    if native:
        compile_into(folder, "cpu", example)


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    enabled = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", enabled)


def _reference(source: Source, reference: Any) -> Model | None:
    if reference is None or (source.program is None and unwrapped(reference) is source.model.module):
        return None
    return Model(unwrapped(reference))


@contextlib.contextmanager
def _drafting(
    source: Source, reference: Model | None, plan: UpdatePlan, loss: object = None
) -> Iterator[ArtifactDraft]:
    draft = ArtifactDraft.of(source.model)
    draft.warnings += [schedule.warning for schedule in plan.schedules if schedule.warning]
    draft.warnings += advice.about_mode(source.model.module, source.program is not None)
    models = [source.model] if reference is None else [source.model, reference]
    with contextlib.ExitStack() as stack:
        held = [tensor for model in models for tensor in model.tensors()]
        stack.enter_context(python_state.restoring([("the loss", loss)], held))
        for model in models:
            stack.enter_context(model.borrowed())
        yield draft


def _about_erased(source: Source, model_call: ModelCall, reference: Model | None, plan: UpdatePlan) -> list[str]:
    """What ``torch.export`` left out of a program, found on the live model if there is one."""
    if source.program is None:
        return []
    if reference is None:
        return program_signs.lost_behaviour(source.model.module)
    return erased.judge(
        model_call, reference, plan.trained, model_call.batch.differentiable if model_call.is_stage else ()
    )


def _made_up_target(source: Source, loss: str) -> torch.Tensor:
    batch = source.batch()
    model_call = ModelCall(source.model, batch)
    with safeguards.untouched(model_call), probe.explained():
        output = model_call.output({key: tensor.clone() for key, tensor in batch.tensors.items()})
    return losses.example_target(loss, output)


def _announce(draft: ArtifactDraft) -> None:
    for text in draft.warnings:
        warnings.warn(text, BuildWarning, stacklevel=3)
