"""Finding the loss in a model's output, or attaching one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainexport.artifact.signature import fields_of
from trainexport.errors import BuildError, suggest

LossFunction = Callable[[Any, Any], object]  # takes the model's output and the target


def _predicted(output: object) -> Tensor:
    """The tensor that a named loss applies to: the output itself, its ``logits``, or its first item."""
    fields = fields_of(output)
    if fields is not None:
        output = next(iter(fields.values())) if len(fields) == 1 else fields.get("logits", output)
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, list | tuple) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise BuildError(
            f"A named loss needs the model to return a tensor, a tuple that starts with one, or `logits`, and it "
            f"returns a {type(output).__name__}. Pass loss=lambda output, target: ... to pick the tensor."
        )
    return output


def _cross_entropy(output: object, target: Tensor) -> Tensor:
    """Classes are on the last axis of ``[batch, time, classes]``, and otherwise on axis 1, as torch has them."""
    logits = _predicted(output)
    if logits.dim() == 3 and (target.is_floating_point() or target.shape[1:] == logits.shape[1:2]):
        logits, target = logits.flatten(0, 1), target.flatten(0, 1)
    return F.cross_entropy(logits, target)


def doubts(loss: LossFunction | None, output: object) -> list[str]:
    """A warning if it is not clear which axis of the logits holds the classes."""
    shape = _predicted(output).shape if loss is _cross_entropy else ()
    if len(shape) != 3 or shape[1] != shape[2]:
        return []
    return [
        f"The logits have shape {list(shape)}, which cross_entropy reads as [batch, time, classes]. If the classes are "
        "on axis 1, pass loss=torch.nn.functional.cross_entropy."
    ]


def _elementwise(function: Callable[[Tensor, Tensor], Tensor]) -> LossFunction:
    def loss(output: object, target: Tensor) -> Tensor:
        predicted = _predicted(output)
        if predicted.shape != target.shape:
            raise BuildError(
                f"Expected the target to have the shape of the model's output, {list(predicted.shape)}, and found "
                f"{list(target.shape)}. Broadcasting them would give a wrong loss: reshape the target."
            )
        return function(predicted, target if target.is_floating_point() else target.to(predicted.dtype))

    return loss


NAMED: dict[str, LossFunction] = {
    "cross_entropy": _cross_entropy,
    "mse": _elementwise(F.mse_loss),
    "l1": _elementwise(F.l1_loss),
    "bce_with_logits": _elementwise(F.binary_cross_entropy_with_logits),
}
_ALIASES = {"mse_loss": "mse", "l1_loss": "l1", "binary_cross_entropy_with_logits": "bce_with_logits"}


def find(loss: str | LossFunction | None) -> tuple[str, LossFunction | None]:
    """The loss's name for the manifest, and its function unless the model computes it."""
    if loss is None:
        return "model", None
    if isinstance(loss, str):
        name = _ALIASES.get(loss, loss)
        if name not in NAMED:
            raise BuildError(
                f"Expected the loss to be one of {', '.join(NAMED)}, and found {loss!r}.{suggest(loss, NAMED)}"
            )
        return name, NAMED[name]
    if isinstance(loss, type) or not callable(loss):
        raise BuildError(f"Expected the loss to be a name or a callable(output, target), and found {loss!r}.")
    return f"callable {getattr(loss, '__name__', type(loss).__name__)}", loss


def example_target(name: str, output: object) -> Tensor:
    """A made-up target that fits the output, for a named loss."""
    predicted = _predicted(output)
    if name != "cross_entropy":
        return torch.rand(predicted.shape, dtype=torch.promote_types(predicted.dtype, torch.float32))
    if predicted.dim() == 0:
        raise BuildError("The model returns a scalar. If that is its loss, leave out `loss`.")
    shape = list(predicted.shape)
    classes = shape.pop(1 if len(shape) > 3 else -1)
    return torch.randint(classes, shape)


def own_loss(output: object) -> object:
    """The loss in the output of a model that computes its own."""
    if isinstance(output, Mapping):
        return output.get("loss", output)
    if hasattr(output, "loss"):
        return output.loss
    return output[0] if isinstance(output, list | tuple) and output else output


def as_scalar(loss: object, attached: bool) -> Tensor:
    """The loss without axes. It is ``attached`` if it came from a loss function and not from the model."""
    if isinstance(loss, Tensor) and loss.is_floating_point() and loss.numel() == 1:
        return loss.reshape(()) if loss.dim() else loss
    if isinstance(loss, Tensor):
        found = f"a {str(loss.dtype).removeprefix('torch.')} tensor of shape {list(loss.shape)}"
    else:
        found = "None" if loss is None else f"a {type(loss).__name__} with no `loss`"
    remedy = "Reduce it, with .mean() for example."
    if not attached:
        remedy = "If the model returns predictions, attach a loss (loss='cross_entropy', or --loss) or pass its labels."
    raise BuildError(f"Expected the loss to be a floating-point scalar, and found {found}. {remedy}")
