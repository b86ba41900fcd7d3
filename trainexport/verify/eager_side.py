"""Eager PyTorch as a side: the user's own model, and copies of their own optimizers and schedulers."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainexport.artifact.manifest import COUNTER, SEED, input_gradient
from trainexport.capture.batch import Tensors, describe
from trainexport.capture.mends.randomness import ExplicitRandomness
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probing.carried_state import CarriedState
from trainexport.capture.routines import ModelRoutine
from trainexport.capture.running.eager import holding
from trainexport.errors import first_line
from trainexport.execution.custom_ops import ops
from trainexport.recipe.plan import UpdatePlan
from trainexport.recipe.sparse import NeedsSparseGradient, require_same_when_dense
from trainexport.verify.eager_update import eager_update
from trainexport.verify.precision import InFloat64, widen
from trainexport.verify.sides import Call, Dims, Port, Refused, Values
from trainexport.verify.tensors import as_arrays, as_tensor


@dataclass(frozen=True)
class EagerSide:
    """Runs the ``model_call``, whose model must be borrowed, and updates as the ``plan`` says. The ``routine`` that was
    traced has the objects whose Python-side state is part of the state.

    ``keys`` maps the artifact's state to the model's tensors, and ``frozen`` has the state that no call is given.
    ``wanted`` are the parameters whose gradients count, and ``differentiable`` the inputs whose gradients do.
    If the graphs have random ``draws``, eager takes the same ones. ``is_wide`` says that it runs in float64.
    """

    model_call: ModelCall
    routine: ModelRoutine
    keys: Mapping[str, str]
    frozen: Mapping[str, Tensor]
    draws: bool
    plan: UpdatePlan | None = None
    wanted: Collection[str] = ()
    differentiable: Collection[str] = ()
    after_loading: Callable[[], object] | None = None
    is_wide: bool = False
    name: str = "eager"

    def runs(self, entry: str, dims: Dims) -> bool:
        return entry != "flush" or (self.plan is not None and self.plan.accumulates)

    def in_float64(self) -> "EagerSide":
        return replace(self, is_wide=True)

    def _in_precision(self, tensor: Tensor) -> Tensor:
        return widen(tensor) if self.is_wide else tensor

    def run(self, call: Call) -> Values:
        state = {key: self._in_precision(as_tensor(array)) for key, array in call.state.items()}
        given = {port: self._in_precision(as_tensor(array)) for port, array in call.given.items()}
        frozen = {key: self._in_precision(tensor) for key, tensor in self.frozen.items()}
        try:
            with warnings.catch_warnings(), InFloat64() if self.is_wide else contextlib.nullcontext():
                warnings.simplefilter("ignore")
                if self.plan is not None and call.entry in ("update", "flush"):
                    results = eager_update(self.plan, call.entry, state, given)
                else:
                    results = self._observe(frozen | state, given, trains=call.entry == "gradients")
        except (CarriedState, NeedsSparseGradient):
            raise
        except Exception as error:  # the user's code may raise anything
            raise Refused(first_line(error)) from error
        return as_arrays(results)

    def _observe(self, state: Tensors, given: Mapping[Port, Tensor], *, trains: bool) -> dict[Port, Tensor]:
        """The loss and the outputs and, if it ``trains``, the gradients and the state that the model has changed."""
        model = self.model_call.model
        keys = {key: own for key, own in self.keys.items() if key in state}
        model.load({own: state[key] for key, own in keys.items()})
        if self.after_loading:
            self.after_loading()
        leaves = {
            key: tensor.clone().requires_grad_(key in self.differentiable)
            for (role, key), tensor in given.items()
            if role == "batch"
        }
        outputs: Tensors = {}
        with holding(self.routine, state) as kept, torch.enable_grad(), contextlib.ExitStack() as modes:
            if self.draws:
                modes.enter_context(ExplicitRandomness(ops.random_key(state[SEED], state[COUNTER])))
            loss, output = self.model_call.run({key: tensor.clone() for key, tensor in leaves.items()})
            describe(output, "output", outputs, strict=False)
            tangents = {key: tensor for (role, key), tensor in given.items() if role == "tangent"}
            roots = [(each, tangents[key]) for key, each in outputs.items() if key in tangents and each.requires_grad]
            if loss is not None and loss.requires_grad and trains:
                roots.append((loss, torch.ones_like(loss)))
            if roots:
                torch.autograd.backward([root for root, _ in roots], [tangent for _, tangent in roots])
            current = {key: model.held[own].current() for key, own in keys.items() if own not in model.lent.tensors}
        found: dict[Port, object] = {("loss", "loss"): loss}
        found |= {("output", key): tensor for key, tensor in outputs.items()}
        if trains:
            found |= {("gradient", key): model.held[self.keys[key]].tensor.grad for key in self.wanted}
            found |= {("gradient", input_gradient(key)): leaves[key].grad for key in self.differentiable}
            found |= self._unreached(found, state)
            for key in self.wanted if self.plan else ():
                if getattr(found["gradient", key], "is_sparse", False):
                    require_same_when_dense(self.plan, key)
            current |= kept
            found |= {("pending", key): tensor for key, tensor in current.items() if _has_changed(tensor, state[key])}
        return {port: tensor.detach() for port, tensor in found.items() if isinstance(tensor, Tensor)}

    def _unreached(self, found: Mapping[Port, object], state: Tensors) -> dict[Port, Tensor]:
        """Where eager leaves a gradient None on this path, a graph gives zeros, and says so in a flag."""
        added: dict[Port, Tensor] = {}
        for key, flag in self.plan.reached.items() if self.plan else ():
            added["gradient", flag] = torch.tensor(float(found["gradient", key] is not None))
            if found["gradient", key] is None:
                added["gradient", key] = torch.zeros_like(state[key])
        return added


def _has_changed(now: object, before: Tensor) -> bool:
    if not isinstance(now, Tensor):
        return False
    if (now.dtype, now.shape) != (before.dtype, before.shape):
        return True
    return not torch.equal(now, before) and not torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)
