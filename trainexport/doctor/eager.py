"""A trainer's steps beside those of eager PyTorch on the CPU."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trainexport.backends.protocol import Array
from trainexport.capture.mends.randomness import ExplicitRandomness
from trainexport.doctor.contender import Contender
from trainexport.doctor.plan import Failed
from trainexport.ops.definitions.randomness import random_key

_GRADIENT_NOISE = 2e-3  # of the tolerance, times the norm of all gradients: some are rounding and nothing else
_LAST_BITS = 2e-7  # of a weight, in which its change cannot show
_CLEAR_GRADIENT = 1e-2  # of the typical one. Adam takes a whole step on less, in a direction that rounding decides


def on_host(values: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: torch.as_tensor(value).cpu() for name, value in values.items()}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double()))


class BesideEager:
    """Each step starts from the trainer's weights, and eager's optimizer is given the trainer's gradients.

    So errors do not pile up. ``worst`` is the largest share of its allowed error that any tensor has had.
    """

    def __init__(self, contender: Contender) -> None:
        self._contender, self._case, self._trainer = contender, contender.case, contender.trainer(seed=0)
        self._model = self._case.small.model()
        self._optimizer = self._case.optimizer(self._model.parameters())
        self.steps, self.worst = 0, 0.0

    def _require_close(self, what: str, found: Tensor, expected: Tensor, relative: float, floor: float) -> None:
        error, allowed = _norm(found - expected), relative * _norm(expected) + floor
        if not error <= allowed:
            raise Failed(f"in step {self.steps + 1}, {what} is off by {error:.3g}, where rounding allows {allowed:.3g}")
        self.worst = max(self.worst, error / allowed if error else 0.0)

    def _backward(self) -> Tensor:
        """Eager's loss, with the draws that the trainer makes in this step."""
        batch = self._case.small.batch(self.steps)
        self._model.zero_grad()
        with ExplicitRandomness(random_key(torch.tensor(0), torch.tensor(self.steps))):
            with torch.autocast("cpu", torch.bfloat16, enabled=self._case.bfloat16):
                loss = self._model(*batch)
            loss.backward()
        return loss.detach()

    def _compare_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        expected = {name: each.grad for name, each in self._model.named_parameters() if each.grad is not None}
        floor = _GRADIENT_NOISE * self._case.tolerance * math.hypot(*map(_norm, expected.values()))
        for name, gradient in expected.items():
            self._require_close(f"the gradient of {name}", gradients[name], gradient, self._case.tolerance, floor)

    def _compare_update(self, before: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.grad = gradients[name].contiguous().clone()
        if self._case.clip:
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._case.clip)
        self._optimizer.step()
        after = on_host(self._trainer.state_dict())
        typical = float(torch.cat([each.flatten() for each in gradients.values()]).square().mean().sqrt())
        for name, expected in self._model.state_dict().items():
            clear = gradients[name].abs() > _CLEAR_GRADIENT * typical if name in gradients else ...
            start = before[name][clear]
            changes = after[name][clear] - start, expected[clear] - start
            self._require_close(f"the change of {name}", *changes, self._case.tolerance, _LAST_BITS * _norm(start))

    def compare_step(self) -> None:
        """Raises Failed unless the loss, the gradients and the change of each weight and buffer are eager's."""
        batch, before = self._contender.batch(self.steps), on_host(self._trainer.state_dict())
        self._model.load_state_dict(before)
        expected = self._backward()
        gradients = on_host(self._trainer.gradients(*batch))
        self._compare_gradients(gradients)
        loss = torch.tensor(float(self._trainer.step(*batch).loss))
        self._require_close("the loss", loss, expected, self._case.tolerance / 10, 0.0)
        self._compare_update(before, gradients)
        self.steps += 1
