"""``build`` and ``build_stage``: the order in which a source is opened, captured, checked and written."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace

from trainexport import progress
from trainexport.artifact.manifest import Recipe, Verification
from trainexport.artifact.reader import StrPath
from trainexport.builder import advice, cuda_code, freezing, stages
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.evaluation import add_evaluation
from trainexport.builder.finishing import backends_asked_for, finish, staging
from trainexport.builder.methods import checked_methods
from trainexport.builder.request import BuildRequest
from trainexport.builder.training import add_training
from trainexport.capture import losses
from trainexport.capture.frozen import torchao_weights
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probing import probe
from trainexport.capture.python_state import snapshot
from trainexport.capture.sources import Source, open_source
from trainexport.capture.variables.sparse import dense_within
from trainexport.errors import BuildError
from trainexport.method import Method
from trainexport.recipe.options import BuildOptions, Options, StageOptions, checked, taking_options
from trainexport.recipe.plan import UpdatePlan, make_plan


@taking_options(BuildOptions)
def build(
    source: Any,
    out: StrPath,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[BuildOptions],
) -> Path:
    """Export a model's training step as an artifact, once it has matched eager PyTorch.

    The step is the forward pass, the loss, the backward pass and the optimizer's update. ``build`` traces it on one
    example batch, runs the result beside the model itself, and writes the artifact only if the two agree. ``load`` then
    trains from the artifact without the model's code. The source, the loss, the optimizer, the scheduler and the global
    random generators are left as they were.

    Args:
        source: The model, in training mode. It is an ``nn.Module``, or a program that ``torch.export`` made of one: an
            ``ExportedProgram`` or the path of a ``.pt2`` file.
        out: The folder to write. An artifact that is already there is replaced, and any other content is refused.
        args: The model's positional arguments for one example batch, as in ``args=(x,)``. The example decides the
            dtypes and shapes that the artifact takes, and is not stored. A program brings its own.
        kwargs: The model's keyword arguments for that batch.
        loss: Leave it out if the model returns its own loss. Otherwise it is "cross_entropy", "mse", "l1",
            "bce_with_logits" or a ``callable(output, target)``, and each step takes a target after the model's
            arguments.
        target: The example batch's target. A callable loss needs one, and a named loss can do without.
        optimizer: Any optimizer object over the model's parameters, a name such as "adamw", or a mapping of the
            name and its options, such as ``{"name": "adamw", "lr": 3e-4}``. A list of those gives several optimizers,
            each with its own parameters. Training goes on from the state that an object already has.
        scheduler: Any object with a ``step``, which is called once for each update. If it needs an argument, it gets
            the number of updates so far. If the optimizer is given by name, the scheduler may be a name such as
            "cosine", or a mapping of the name and its options.
        total_steps: The schedule's length, in updates. A schedule that has no formula, such as a ``LambdaLR``, is
            stored as a table of this length.
        clip_grad_norm: Before each update, scale the gradients down so that their global norm is at most this.
        clip_grad_value: Before each update, and before clipping by norm, limit each gradient value to this size.
        accumulate: The number of batches whose mean gradient makes one update. By default, every batch makes one.
        autocast: With "bfloat16", the model and the loss run under ``torch.autocast``. The weights keep their dtype.
        skip_nonfinite: If true, a batch whose gradients hold NaN or an infinity changes nothing.
        outputs: If true, each step's result has the model's outputs as well as the loss.
        memory_budget_mb: The most megabytes that a step on the example batch should take on the fx backend, above
            what the trainer holds between steps. The backward pass computes again as few activations as that needs.
        frozen: How to store the matrices that training never changes: "bfloat16", "int8" or "int4". The arithmetic
            stays the model's own, on the rounded weights. A warning says how far rounding moved the example's loss.
        dynamic_shapes: The axes whose size may change from batch to batch, written as for ``torch.export.export``. By
            default, the first axis of each of a module's inputs may. A program's axes were settled by its export.
        reference: For a program, the module that it was exported from. The build checks against it, which finds what
            the export left out, and takes eval mode from it.
        eval_source: For a program, the same model exported in eval mode. ``evaluate`` and ``predict`` come from it.
        methods: A ``Method`` for each further function that ``Trainer.call`` should be able to run, by name.
        onnx: If true, also write the graphs in ONNX, for ``load(..., backend="onnx")``.
        native: If true, also compile the step for this kind of machine, for ``load(..., backend="native")``. This
            needs a C++ compiler.

    Returns:
        The folder ``out``.

    Raises:
        BuildError: An argument is not valid, the model cannot be traced, or the traced step does not train as the
            model does. The message names the cause, and ``out`` is left as it was.
    """
    return _build(source, out, args, kwargs, checked(options, BuildOptions, "build"), is_stage=False)


@taking_options(StageOptions)
def build_stage(
    source: Any,
    out: StrPath,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[StageOptions],
) -> Path:
    """Export a stage: a model that has no loss, because the gradients of its outputs arrive from outside.

    ``load_stage`` opens the artifact, and gives its ``forward``, ``backward`` and ``update`` as separate calls.
    ``backward`` gives a gradient for each floating-point input. If some of the example's inputs have ``requires_grad``
    set, it gives one for those alone. A stage with no trainable parameter needs no optimizer.

    Args:
        source: The model, as for ``build``.
        out: The folder to write, as for ``build``.
        args: The model's positional arguments for one example batch. A program brings its own example.
        kwargs: The model's keyword arguments for that batch.
        optimizer: An object, a name, a mapping or a list of those, as for ``build``. Each ``update`` applies it to the
            sum of the gradients of every ``backward`` since the last one.
        scheduler: An object, a name or a mapping, as for ``build``. It steps once for each ``update``.
        total_steps: The schedule's length, in updates.
        clip_grad_norm: The most that the norm of this stage's own gradients may be. Other stages' do not count.
        clip_grad_value: The most that each gradient value may be. This clipping comes first.
        autocast: With "bfloat16", the model runs under ``torch.autocast``. The weights keep their dtype.
        skip_nonfinite: If true, gradients that hold NaN or an infinity are skipped.
        recompute: If true, ``forward`` saves as few bytes as it can without repeating a matrix product, and
            ``backward`` computes the rest again.
        dynamic_shapes: The axes whose size may change, as for ``build``.
        reference: For a program, the module that it was exported from, to check against.

    Returns:
        The folder ``out``.

    Raises:
        BuildError: As for ``build``, and also if none of the model's outputs needs a gradient.
    """
    return _build(source, out, args, kwargs, checked(options, StageOptions, "build_stage"), is_stage=True)


def _build(
    source: object,
    out: StrPath,
    args: Sequence[object] | None,
    kwargs: Mapping[str, object] | None,
    options: Options,
    *,
    is_stage: bool,
) -> Path:
    """Open the source, plan the update, capture and check each entry point, write them, and add the backends."""
    loss_name, loss = ("none", None) if is_stage else _loss(options)
    methods = checked_methods(options["methods"])
    added_backends = backends_asked_for(options)
    with (
        staging(out, stages.listed(added_backends, evaluates=not is_stage)) as folder,
        dense_within(options["optimizer"]),
        torchao_weights.as_plain(source) as quantised,
    ):
        opened = open_source(source, args, kwargs)
        reference = opened.reference(options["reference"])
        plan = make_plan(opened.model, reference, options, is_program=opened.program is not None, is_stage=is_stage)
        capture = functools.partial(_capture, opened, reference, plan, options, methods, loss_name, loss)
        given = [opened.model.tensors(), opened.args, opened.kwargs]
        draft, recipe, verification = freezing.with_frozen_weights(
            opened.model,
            plan.trained,
            options["frozen"],
            quantised,
            lambda: cuda_code.capture_for_its_device(capture, given),
        )
        finish(folder, draft, recipe, verification, added_backends, callers=2)
    return Path(out)


def _capture(
    source: Source,
    reference: Model | None,
    plan: UpdatePlan,
    options: Options,
    methods: dict[str, Method],
    loss_name: str,
    loss: losses.LossFunction | None,
) -> tuple[ArtifactDraft, Recipe, Verification]:
    """A draft with every entry point captured and checked."""
    with _drafting(source, reference, plan, loss) as draft:
        is_made_up = options["target"] is None and loss is not None
        batch = source.batch(source.made_up_target(loss_name) if is_made_up else options["target"])
        model_call = ModelCall(source.model, batch, loss, autocast=bool(options["autocast"]), is_stage=plan.is_stage)
        axes = source.axes(batch, options["dynamic_shapes"])
        flexible = source.program is None and options["dynamic_shapes"] is None
        request = BuildRequest(source, model_call, axes, flexible, reference, options, methods)
        if methods and not request.may_watch:
            raise BuildError("Methods share the live model's tensors, so build from the module, with no reference.")
        draft.warnings += advice.about_erased(request, plan)
        training = add_training(request, plan, draft)
        draft, verification = training.draft, training.verification
        if not plan.is_stage:
            progress.enter(stages.EVALUATING)
            verification = replace(verification, evaluation=add_evaluation(request, training))
        example_loss = functools.partial(probe.example_loss, model_call, draft.initial)
        draft.warnings += freezing.about_rounding(source.model, options["frozen"], example_loss)
        return draft, training.captured.plan.recipe(loss_name), verification


def _loss(options: Options) -> tuple[str, losses.LossFunction | None]:
    """The loss's name for the manifest, and its function unless the model computes it."""
    name, loss = losses.find(options["loss"])
    if options["target"] is not None and loss is None:
        raise BuildError("A target needs a loss to go with it. If the model takes the target itself, put it in args.")
    if options["target"] is None and loss is not None and name not in losses.NAMED:
        raise BuildError("A callable loss needs an example target: pass target=.")
    return name, loss


@contextlib.contextmanager
def _drafting(source: Source, reference: Model | None, plan: UpdatePlan, loss: object) -> Iterator[ArtifactDraft]:
    """A new draft. Inside the context the models and the loss may be called, as all of them are restored at its end."""
    draft = ArtifactDraft.of(source.model)
    draft.warnings += [schedule.warning for schedule in plan.schedules if schedule.warning]
    draft.warnings += advice.about_mode(source.model.module, is_program=source.program is not None)
    draft.warnings += freezing.about_bfloat16(source.model)
    models = [source.model] if reference is None else [source.model, reference]
    with contextlib.ExitStack() as stack:
        held = [tensor for model in models for tensor in model.tensors()]
        stack.enter_context(snapshot.restoring([("the loss", loss)], held))
        for model in models:
            stack.enter_context(model.borrowed())
        yield draft
