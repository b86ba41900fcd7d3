"""The graphs that write state: accumulation, clipping, the optimizers and the schedule.

Each takes what ``gradients`` gives (gradients, pending buffers and the fault), and ends in commits.
"""

from collections.abc import Callable, Mapping

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport._torch import tracing
from trainexport._torch.fakes import new_fake_mode
from trainexport.artifact.manifest import ACCUMULATED, COUNTER, UPDATES, accumulator_state, group_state, slot_state
from trainexport.capture.canonical import canonicalise
from trainexport.capture.encode import Constants, Encoder, Port
from trainexport.execution import interpreter
from trainexport.execution.custom_ops import ops
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.ops.definitions.optimizers.description import rates_of
from trainexport.passes.naming import name_values
from trainexport.recipe.optimizers import ParameterGroup
from trainexport.recipe.options import Options
from trainexport.recipe.plan import CapturedUpdate, UpdatePlan

Tensors = dict[str, Tensor]


def initial_state(plan: UpdatePlan, weights: Mapping[str, Tensor]) -> Tensors:
    """The recipe's own state, as it stands at build time."""
    state = {UPDATES: torch.tensor(0)}
    for number, group in enumerate([] if plan.is_captured else plan.groups):
        for name, rate in rates_of(group.options).items():
            state[group_state(number, name)] = torch.tensor(rate, dtype=torch.float64)
        for key in group.parameters:
            state |= {slot_state(key, name): tensor for name, tensor in group.slots(key).items()}
    if plan.accumulates:
        state[ACCUMULATED] = torch.tensor(0)
        state |= {accumulator_state(k): weights[k].new_zeros(()).expand(weights[k].shape) for k in plan.trained}
        state |= {accumulator_state(key): torch.zeros(()) for key in plan.reached.values()}
    return state


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _one_more(count: Tensor) -> Tensor:
    """torch would make a tensor of a plain 1 at every step, which a tiny step feels. This one is made at loading."""
    return count + torch.ones_like(count)


def _clip(grads: Tensors, options: Options, metrics: Tensors) -> Tensors:
    if limit := options["clip_grad_value"]:
        grads = {key: grad.clamp(-limit, limit) for key, grad in grads.items()}
    if (limit := options["clip_grad_norm"]) and grads:
        norms = [torch.linalg.vector_norm(_real(grad)) for grad in grads.values()]
        metrics["grad_norm"] = torch.linalg.vector_norm(torch.stack(norms))
        scale = (limit / (metrics["grad_norm"] + 1e-6)).clamp(max=1.0)
        grads = {key: (grad * scale).to(grad.dtype) for key, grad in grads.items()}
    return grads


def _all_finite(grads: Tensors) -> Tensor:
    """A sum is finite only if every term is."""
    sums = [_real(grad).sum(dtype=torch.promote_types(_real(grad).dtype, torch.float32)) for grad in grads.values()]
    return torch.stack(sums).abs().sum() < float("inf")


class _Update:
    """One writing graph while it is traced.

    ``state`` is read, with pending values in force; ``writes`` collects each new value and its condition.
    """

    def __init__(self, plan: UpdatePlan, given: Mapping[Port, Tensor], constants: Constants) -> None:
        self.plan, self.constants = plan, constants
        self.old = {key: tensor for (role, key), tensor in given.items() if role == "state"}
        self.pending = {key: tensor for (role, key), tensor in given.items() if role == "pending"}
        self.grads = {key: tensor for (role, key), tensor in given.items() if role == "gradient"}
        self.state = self.old | self.pending
        self.fault = given.get(("fault", "fault"))
        self.writes: dict[str, tuple[Tensor, Tensor]] = {}
        self.metrics: Tensors = {}
        self.own_fault: Tensor | None = None  # of a captured update that has guards

    def write(self, when: Tensor, values: Mapping[str, Tensor]) -> None:
        """A second write to a key happens only when the first does, and overrides it."""
        for key, value in values.items():
            if key in self.writes and self.writes[key][0] is not when:
                first, earlier = self.writes[key]
                self.writes[key] = first, torch.where(when, value, earlier)
            else:
                self.writes[key] = when, value

    def accept(self) -> Tensor:
        """Write what the forward pass changed, and return whether the batch counts."""
        assert self.fault is not None
        accepted = self.fault == 0
        # A skipped batch uses up its draws too: they may be why it was skipped.
        self.write(accepted, {COUNTER: _one_more(self.state[COUNTER])})
        if self.plan.options["skip_nonfinite"] and self.grads:
            self.metrics["skipped"] = ~_all_finite(self.grads)
            accepted = accepted & ~self.metrics["skipped"]
        self.write(accepted, self.pending)
        return accepted

    def accumulate(self, when: Tensor) -> None:
        sums = {accumulator_state(key): self.state[accumulator_state(key)] + grad for key, grad in self.grads.items()}
        sums[ACCUMULATED] = _one_more(self.state[ACCUMULATED])
        self.write(when, sums)
        self.state |= sums

    def apply_accumulated(self, when: Tensor) -> None:
        """Update with the gradients' mean (a stage: with their sum), and start the sums afresh."""
        sums = {key: self.state[accumulator_state(key)] for key in self.plan.gradient_keys}
        count = self.state[ACCUMULATED].clamp(min=1)
        self.metrics["updated"] = when
        cleared = (*map(accumulator_state, sums), ACCUMULATED)
        self.write(when, {key: torch.zeros_like(self.state[key]) for key in cleared})
        if self.plan.is_stage and self.plan.options["skip_nonfinite"] and sums:
            self.metrics["skipped"] = ~_all_finite(sums)
            when = self.metrics["updated"] = when & ~self.metrics["skipped"]
        self.apply(when, sums if self.plan.is_stage else {key: total / count for key, total in sums.items()})

    def apply(self, when: Tensor, grads: Tensors) -> None:
        """Clip the gradients, update each parameter, and move the schedule on."""
        grads = grads | _clip({key: grads[key] for key in self.plan.trained}, self.plan.options, self.metrics)
        updates = _one_more(self.state[UPDATES])
        if self.plan.update:
            self._apply_captured(self.plan.update, when, grads)
        else:
            self._apply_known(when, grads, updates)
        self.write(when, {UPDATES: updates})

    def _apply_captured(self, update: CapturedUpdate, when: Tensor, grads: Tensors) -> None:
        state = self.constants.tensors | self.state
        inputs = [(state if port.role == "state" else grads)[port.key] for port in update.graph.inputs]
        results = interpreter.retrace(update.graph, inputs)
        for port, tensor in zip(update.graph.outputs, results, strict=True):
            if port.role == "pending":
                self.write(when, {port.key: tensor})
            elif update.guards:
                self.own_fault = (tensor + update.earlier_guards) * (when & (tensor != 0))

    def _apply_known(self, when: Tensor, grads: Tensors, updates: Tensor) -> None:
        steps = {0: updates}  # a parameter's "step", by the updates that it had taken before the build
        for number, group in enumerate(self.plan.groups):
            rates = {name: self.state.get(group_state(number, name)) for name in ("lr", "momentum")}
            for key in group.parameters:
                if (taken := group.steps_taken(key)) not in steps:
                    steps[taken] = updates + taken
                self.write(when, self._optimize(group, key, {**rates, "step": steps[taken], "grad": _real(grads[key])}))
            if schedule := self.plan.schedule_of(group):
                moved = schedule.advance(group.position, updates.to(torch.float64), rates["lr"], rates["momentum"])  # type: ignore[arg-type]
                for name, rate in zip(rates, moved, strict=True):
                    if rates[name] is not None and rate is not rates[name]:
                        self.write(when, {group_state(number, name): rate})

    def _optimize(self, group: ParameterGroup, key: str, given: Mapping[str, Tensor | None]) -> Tensors:
        """One parameter's new value and new slots, by state key. A complex tensor is updated as pairs of reals."""
        keys = {"param": key} | {name: slot_state(key, name) for name in group.slot_names(key)}
        tensors = {name: _real(self.state[state_key]) for name, state_key in keys.items()}
        arguments = group.description.arguments(group.options, group.parameters[key], {**given, **tensors})
        results = getattr(ops, group.description.update.__name__)(*arguments)
        pairs = zip(keys.values(), results, strict=True)
        return {k: torch.view_as_complex(new) if self.state[k].is_complex() else new for k, new in pairs}

    def outputs(self) -> dict[Port, Tensor]:
        found: dict[Port, Tensor] = {("metric", key): tensor for key, tensor in self.metrics.items()}
        flags = {id(when): when for when, _ in self.writes.values()}
        if self.own_fault is not None:  # it is 0 unless the batch was accepted
            found["fault", "fault"] = self.own_fault if self.fault is None else self.fault + self.own_fault
            passed = self.own_fault == 0
            flags = {identity: when & passed for identity, when in flags.items()}
        return found | {
            ("state", k): ops.commit(flags[id(when)], new, self.old[k]) for k, (when, new) in self.writes.items()
        }


def _after_batch(update: _Update) -> None:
    accepted = update.accept()
    if not update.plan.accumulates:
        return update.apply(accepted, update.grads)
    update.accumulate(accepted)
    update.apply_accumulated(accepted & (update.state[ACCUMULATED] >= update.plan.options["accumulate"]))


# What each graph does, and the roles that it takes besides state.
_KINDS: dict[str, tuple[Callable[[_Update], object], tuple[str, ...]]] = {
    "update": (_after_batch, ("gradient", "pending", "fault")),
    "flush": (lambda update: update.apply_accumulated(update.state[ACCUMULATED] > 0), ()),
    "after_forward": (_Update.accept, ("pending", "fault")),
    "after_backward": (lambda update: update.accumulate(torch.ones((), dtype=torch.bool)), ("gradient",)),
}


def update_graph(
    kind: str, plan: UpdatePlan, state: Mapping[str, Tensor], pending: list[str], constants: Constants
) -> Graph:
    """Trace one of ``_KINDS``. ``state`` gives the types, and ``pending`` the keys that the forward pass changes."""
    action, roles = _KINDS[kind]
    like: dict[Port, Tensor] = {("state", key): tensor for key, tensor in state.items()}
    passed: dict[Port, Tensor] = {("gradient", key): state[key] for key in plan.trained}
    passed |= {("gradient", key): torch.zeros(()) for key in plan.reached.values()}
    passed |= {("pending", key): state[key] for key in pending} | {("fault", "fault"): state[UPDATES]}
    like |= {port: tensor for port, tensor in passed.items() if port[0] in roles}
    ports: list[Port] = []

    def run(*tensors: Tensor) -> list[Tensor]:
        update = _Update(plan, dict(zip(like, tensors, strict=True)), constants)
        action(update)
        found = update.outputs()
        ports.extend(found)
        return list(found.values())

    with new_fake_mode():
        fakes = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in like.values()]
    graph = Encoder({}, constants, "update").encode(tracing.trace_plain(run, fakes), list(like), ports)
    return name_values(_with_layers(canonicalise(graph), plan))


def _with_layers(graph: Graph, plan: UpdatePlan) -> Graph:
    """Each parameter's update belongs to its layer."""
    trained = set(plan.trained)
    # A trained parameter's key is its name in the model, which is its layer's path and then its own name.
    layer_of = {port.value.name: port.key.rpartition(".")[0] for port in graph.inputs if port.key in trained}
    nodes = [
        replace(n, layer=next((layer_of[name] for name in n.reads() if name in layer_of), "")) for n in graph.nodes
    ]
    return edit.prune(replace(graph, nodes=tuple(nodes)))
