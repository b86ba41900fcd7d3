"""Training loops of many kinds, and following one of them beside eager PyTorch.

`LOOPS[name]()` gives a fresh `Loop`, always with the same weights.
"""

import collections
import copy
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import trainexport
from cases.oracle import assert_close
from trainexport.objects.tree import Tree

LOOPS = {}


def classes(rows):
    return torch.randn(rows, 5), torch.randint(3, (rows,))


@dataclass
class Loop:
    """`methods` has a function and its example arguments for each name."""

    state: dict
    step: object
    draw: object = classes
    methods: dict = field(default_factory=dict)

    def batch(self, number):
        with torch.random.fork_rng():
            torch.manual_seed(number)
            return self.draw((7, 4, 10)[number % 3])

    def build(self, out, **options):
        methods = {name: trainexport.Method(*each) for name, each in self.methods.items()}
        return trainexport.build_step(self.step, out, self.batch(0), state=self.state, methods=methods, **options)


def loop(function):
    def seeded():
        torch.manual_seed(0)
        return function()

    LOOPS[function.__name__] = seeded
    return seeded


def layers(inputs=5, outputs=3, *middle):
    return nn.Sequential(nn.Linear(inputs, 12, bias=not middle), *middle, nn.Tanh(), nn.Linear(12, outputs))


def minimise(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@loop
def adversaries():
    forger, judge = layers(2, 5, nn.BatchNorm1d(12)), layers(5, 1)
    optimizers = [torch.optim.Adam(each.parameters(), 3e-3, betas=(0.5, 0.99)) for each in (forger, judge)]

    def step(real, noise):
        forged = forger(noise)
        judged = minimise(F.softplus(judge(forged.detach())).mean() + F.softplus(-judge(real)).mean(), optimizers[1])
        return {"judge": judged.item(), "loss": minimise(F.softplus(-judge(forged)).mean(), optimizers[0])}

    @torch.no_grad()
    def sample(noise):
        drawn = forger.eval()(noise)
        forger.train()
        return drawn

    state = {"forger": forger, "judge": judge, "optimizers": optimizers}
    return Loop(
        state, step, lambda n: (torch.randn(n, 5), torch.randn(n, 2)), {"sample": (sample, (torch.randn(3, 2),))}
    )


@loop
def penalised_critic():
    state = {"forger": layers(2, 5), "critic": layers(5, 1), "turn": 0}
    state |= {f"for_{name}": torch.optim.RMSprop(state[name].parameters(), 2e-3) for name in ("forger", "critic")}

    def step(real, noise):
        forger, critic = state["forger"], state["critic"]
        (slope,) = torch.autograd.grad(critic(real.requires_grad_()).sum(), real, create_graph=True)
        loss = critic(forger(noise).detach()).mean() - critic(real).square().mean() / 9 + slope.square().sum(1).mean()
        minimise(loss, state["for_critic"])
        state["turn"] += 1
        if state["turn"] % 4:
            return {"critic": loss}
        return {"critic": loss, "forger": minimise(-critic(forger(noise)).mean(), state["for_forger"])}

    return Loop(state, step, lambda n: (torch.randn(n, 5), torch.randn(n, 2)))


@loop
def moving_average():
    model = layers(5, 3, nn.BatchNorm1d(12))
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8), use_buffers=True).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: min(1.0, (n + 1) / 8) * math.exp(-max(0, n - 30) / 20))

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        size = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        average.update_parameters(model)
        return loss, float(size), scheduler.get_last_lr()[0]

    state = {"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler}
    return Loop(state, step, methods={"averaged": (average, (torch.randn(2, 5),))})


@loop
def equal_average():
    model = layers()
    average, optimizer = swa_utils.AveragedModel(model), torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [7, 20], 0.5)

    def step(x, y):
        loss = minimise(F.cross_entropy(model(x), y), optimizer)
        scheduler.step()
        if scheduler.last_epoch > 10:
            average.update_parameters(model)
        return loss

    return Loop({"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler}, step)


class Learner:
    def __init__(self):
        self.values = layers()
        self.frozen = copy.deepcopy(self.values).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.values.parameters(), 5e-3)
        self.steps, self.exploration, self.best = 0, 1.0, math.inf

    def learn(self, seen, action):
        wanted = seen[:, 0] + 0.5 * self.frozen(seen.flip(1)).amax(1)
        loss = minimise(F.huber_loss(self.values(seen).gather(1, action[:, None]).squeeze(1), wanted), self.optimizer)
        self.steps += 1
        self.exploration = max(0.2, self.exploration * 0.95)
        self.best = min(self.best, loss.item())
        if self.steps % 13 == 0:
            self.frozen.load_state_dict(self.values.state_dict())
        return loss

    def act(self, seen):
        return self.values(seen).argmax(1), self.exploration


@loop
def target_network():
    learner = Learner()
    return Loop({"learner": learner}, learner.learn, methods={"act": (learner.act, (torch.randn(1, 5),))})


@loop
def trust_region():
    policy, spread = layers(5, 2), nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.Adam([*policy.parameters(), spread], 3e-3)

    def step(seen, action, advantage):
        likelihood = torch.distributions.Normal(policy(seen), spread.exp()).log_prob(action).sum(1)
        loss = -(likelihood * advantage).mean()
        if abs(loss.item()) < 0.8:
            minimise(loss, optimizer)
        return loss

    state = {"policy": policy, "spread": spread, "optimizer": optimizer}
    return Loop(state, step, lambda n: (torch.randn(n, 5), torch.randn(n, 2), torch.randn(n)))


class Sharpness(torch.optim.Optimizer):
    """It wraps another optimizer, and swaps the weights' memory."""

    def __init__(self, parameters):
        super().__init__(parameters, {"radius": 0.05})
        self.inner = torch.optim.SGD(self.param_groups, 0.05, momentum=0.8, dampening=0.2)

    @torch.no_grad()
    def step(self, closure):
        (group,) = self.param_groups
        length = torch.stack([each.grad.norm() for each in group["params"]]).norm()
        for each in group["params"]:
            self.state[each]["before"] = each.data.clone()
            each.add_(each.grad, alpha=group["radius"] / length.item())
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for each in group["params"]:
            each.data = self.state[each]["before"]
        self.inner.step()


@loop
def two_passes():
    model = layers()
    optimizer = Sharpness(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step(lambda: F.cross_entropy(model(x), y).backward())
        return loss

    return Loop({"model": model, "optimizer": optimizer}, step)


@loop
def hidden_state():
    cell, head, carried = nn.LSTM(5, 6), nn.Linear(6, 5), SimpleNamespace(hidden=None)
    optimizer = torch.optim.Adadelta([*cell.parameters(), *head.parameters()])

    def step(x):
        out, hidden = cell(x[:-1], carried.hidden)
        carried.hidden = tuple(each.detach() for each in hidden)
        return minimise(F.mse_loss(head(out), x[1:]), optimizer)

    state = {"cell": cell, "head": head, "carried": carried, "optimizer": optimizer}
    forget = lambda: setattr(carried, "hidden", None)  # noqa: E731
    return Loop(state, step, lambda _: (torch.randn(3, 2, 5),), {"forget": (forget, ())})


@loop
def accumulating():
    model, progress = layers(), {"batches": 0, "right": 0, "recent": collections.deque(maxlen=2)}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def step(x, y):
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        (loss / 3).backward()
        progress["batches"] += 1
        progress["right"] += (logits.argmax(1) == y).sum().item()
        progress["recent"].append(loss.detach())
        if progress["batches"] % 3 == 0:
            for group in optimizer.param_groups:
                group["lr"] = 1e-2 * (1 + np.cos(np.pi * progress["batches"] / 90)) / 2
            optimizer.step()
            optimizer.zero_grad()
        return {"loss": loss, "recent": sum(progress["recent"]) / len(progress["recent"])}

    return Loop({"model": model, "optimizer": optimizer, "progress": progress}, step)


@loop
def by_hand():
    """No module and no optimizer."""
    weight, start = torch.randn(5, 3, requires_grad=True), torch.zeros(5, 3)
    state = {"weight": weight, "velocity": start, "count": torch.zeros((), dtype=torch.long)}

    def step(x, y):
        loss = F.cross_entropy(x @ weight, y)
        (slope,) = torch.autograd.grad(loss, weight)
        state["count"] += 1
        state["velocity"] = 0.7 * state["velocity"] + slope
        with torch.no_grad():
            weight.sub_(state["velocity"], alpha=[0.1, 0.05, 0.2][int(state["count"]) % 3])
        return loss

    return Loop(state, step, methods={"halt": (lambda: state.update(velocity=start), ())})


@loop
def unfreezing():
    """A layer starts to train late, the rate follows a plateau, and a loss that is not finite is skipped."""
    model, clock = layers(), SimpleNamespace(steps=0)
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    def step(x, y):
        clock.steps += 1
        if clock.steps == 25:
            model[0].requires_grad_(True)
        loss = F.cross_entropy(model(x), y)
        if not math.isfinite(loss.item()):
            return None
        return minimise(loss, optimizer)

    state = {"model": model, "optimizer": optimizer, "plateau": plateau, "clock": clock}
    return Loop(state, step, methods={"end_epoch": (plateau.step, (torch.tensor(1.0),))})


@loop
def timm_average():
    from timm.scheduler import CosineLRScheduler
    from timm.utils import ModelEmaV3

    model, progress = layers(5, 3, nn.BatchNorm1d(12)), {"updates": 0}
    average, optimizer = ModelEmaV3(model, 0.95, use_warmup=True), torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = CosineLRScheduler(optimizer, 40, warmup_t=10, warmup_lr_init=1e-4, t_in_epochs=False)

    def step(x, y):
        loss = minimise(F.cross_entropy(model(x), y), optimizer)
        progress["updates"] += 1
        scheduler.step_update(progress["updates"])
        average.update(model, step=progress["updates"])
        return loss

    state = {"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler, "progress": progress}
    return Loop(state, step, methods={"averaged": (average, (torch.randn(2, 5),))})


def assert_same_results(name, found, expected):
    """What eager does not return on its path is NaN in the trainer's results."""
    if isinstance(found, dict):
        for key, value in found.items():
            assert_same_results(f"{name}[{key!r}]", value, expected.get(key))
    elif isinstance(found, tuple):
        for position, pair in enumerate(zip(found, expected, strict=True)):
            assert_same_results(f"{name}[{position}]", *pair)
    elif expected is None:
        assert found is None or math.isnan(found), name
    else:
        assert_close(name, found, torch.as_tensor(expected, dtype=torch.as_tensor(found).dtype), 1e-5)


def values_in(state):
    """Every tensor and plain value that the objects hold, by route. A gradient that is left over does not count."""
    tensors = [value for value in Tree.of(state, {}).values.values() if isinstance(value, torch.Tensor)]
    names = {id(each): str(n) for n, each in enumerate(each for each in tensors if isinstance(each, nn.Parameter))}
    kinds = torch.Tensor | int | float | None
    return {
        route: each
        for route, each in Tree.of(state, names).values.items()
        if isinstance(each, kinds) and route[-1] != "grad"
    }


def assert_same_objects(found, expected):
    found, expected = values_in(found), values_in(expected)
    assert found.keys() == expected.keys()
    for route, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert_close(str(route), found[route], value, 2e-5)
        else:
            assert found[route] == value or math.isclose(found[route], value, rel_tol=1e-4), route


def assert_follows_eager(trainer, make, steps=60):
    """The trainer beside a fresh loop, with the methods called now and then. Its state must then go back whole."""
    eager = make()
    for number in range(steps):
        batch = eager.batch(number)
        assert_same_results(f"step {number}", trainer.step(*batch).outputs, eager.step(*batch))
        for name, (function, args) in eager.methods.items() if number % 16 == 9 else ():
            assert_same_results(f"{name} after step {number}", trainer.call(name, *args), function(*args))
    fresh = make()
    trainer.copy_to(fresh.state)
    assert_same_objects(fresh.state, eager.state)
    for number in range(steps, steps + 4):
        assert_same_results(
            "a step after copy_to", trainer.step(*eager.batch(number)).outputs, fresh.step(*eager.batch(number))
        )
