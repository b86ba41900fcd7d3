"""Checks of attention with dropout that need no eager: a GPU's fused kernel draws masks that nothing else can."""

import math

from trainexport._torch.switches import without_tf32
from trainexport.doctor.contender import Contender
from trainexport.doctor.eager import on_host
from trainexport.doctor.plan import Failed, Skipped
from trainexport.doctor.repeats import require_same, run_of

_STEPS = 6
_SAME_LOSS = 1e-6  # as a share of it
_DISTANCE = 0.05  # moves the loss far more than rounding does, and not so far that it curves
_SLOPE_TOLERANCE = 0.02


def repeat_from_seed(contender: Contender) -> str:
    first = run_of(contender, contender.trainer(seed=7))
    if math.isclose(first.losses[0], run_of(contender, contender.trainer(seed=8)).losses[0], rel_tol=_SAME_LOSS):
        raise Failed("another seed gives the same loss")
    return require_same(contender, first, lambda: run_of(contender, contender.trainer(seed=7)))


def differ_between_steps(contender: Contender) -> str:
    """With the weights and the batch held still, only the masks can move the loss."""
    trainer, batch = contender.trainer(), contender.batch(0)
    trainer.lr = 0.0
    losses = [float(trainer.step(*batch).loss) for _ in range(_STEPS)]
    if len(set(losses)) < _STEPS:
        raise Failed(f"steps repeat a mask: at a learning rate of 0, one batch has the losses {losses}")
    return f"{_STEPS} steps on one batch have {_STEPS} different losses"


def same_in_backward(contender: Contender) -> str:
    """Along the gradient of the weights before attention, the loss must rise by that gradient's norm."""
    if contender.name == "native":
        raise Skipped("the library does not show its gradients; gpt-dropout compares its step with eager")
    path, batch = contender.folder / "start.safetensors", contender.batch(0)
    with without_tf32():
        trainer = contender.trainer()
        run_of(contender, trainer)
        trainer.save_checkpoint(path)
        weights = on_host(trainer.state_dict())
        gradients = {name: each for name, each in on_host(trainer.gradients(*batch)).items() if ".qkv." in name}
        norm = math.hypot(*(float(each.norm()) for each in gradients.values()))

        def loss_at(distance: float) -> float:
            trainer.load_checkpoint(path)  # the same seed and counter, and so the same mask
            moved = {name: weights[name] + each * (distance / norm) for name, each in gradients.items()}
            trainer.load_state_dict(moved, strict=False)
            return float(trainer.step(*batch).loss)

        slope = (loss_at(_DISTANCE) - loss_at(-_DISTANCE)) / (2 * _DISTANCE)
    figures = f"the loss has a slope of {slope:.5g} along a gradient of norm {norm:.5g}"
    if not math.isclose(slope, norm, rel_tol=_SLOPE_TOLERANCE):
        raise Failed(f"the backward pass does not use the forward pass's mask: {figures}")
    return figures
