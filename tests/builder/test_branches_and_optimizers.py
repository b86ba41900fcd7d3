"""build, on models that branch or count, and with optimizers and schedulers that have no operator of ours."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled, small_model, snapshot
from lion_pytorch import Lion
from torch import nn
from torch.distributions import Categorical, Normal
from torch.optim import lr_scheduler

import trainexport
from cases.loops import assert_same_objects
from cases.oracle import assert_close
from trainexport import BuildError, InputError, Method

X, Y = labelled(seed=0)


class Net(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.first, self.last, self.body = nn.Linear(5, 8), nn.Linear(8, 3), body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y):
        return self.body(self, self.first(x).tanh(), y)

    def loss(self, h, y):
        return F.cross_entropy(self.last(h), y)


def warming_up(m, h, y):
    m.calls += m.training
    return m.loss(h, y) + (h.square().mean() * math.sqrt(m.calls) / 5 if m.calls < 5 else 0)


def with_mask(m, h, y):
    tokens = h.view(-1, 2, 4)
    mask = nn.Transformer.generate_square_subsequent_mask(2)
    return m.loss(m.extra(tokens, tokens, src_mask=mask, tgt_mask=mask).flatten(1), y)


MODELS = {
    "categorical": lambda: Net(lambda m, h, y: -Categorical(logits=m.last(h)).log_prob(y).mean()),
    "normal": lambda: Net(lambda m, h, y: -Normal(m.last(h), h[:, :3].exp()).log_prob(y[:, None] / 2).mean()),
    "gaussian_nll": lambda: Net(lambda m, h, y: F.gaussian_nll_loss(m.last(h), h[:, :3], h[:, 3:6].exp())),
    "transformer": lambda: Net(with_mask, extra=nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True)),
    "cond": lambda: Net(lambda m, h, y: m.loss(torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)), y)),
    "size_one": lambda: Net(lambda m, h, y: m.loss(h if h.size(0) == 1 else m.extra(h), y), extra=nn.BatchNorm1d(8)),
    "large_batches": lambda: Net(lambda m, h, y: m.loss(h * 2 if h.shape[0] > 8 else h, y)),
    "optional_layer": lambda: Net(lambda m, h, y: m.loss(m.extra(h) if y.sum() > 5 else h, y), extra=nn.Linear(8, 8)),
    "masked_rows": lambda: Net(lambda m, h, y: m.loss(h, y) + (h[y == 2].amax() if (y == 2).any() else 0)),
    "counter": lambda: Net(warming_up, calls=0),
}
QUICK = ("categorical", "gaussian_nll", "size_one", "optional_layer", "masked_rows", "counter")


def assert_same_weights(trainer, model):
    for name, expected in model.state_dict().items():
        assert_close(name, trainer.state_dict()[name], expected, 1e-5)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in MODELS])
def test_a_model_that_branches_trains_as_eager(name, out):
    model = MODELS[name]()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.1)
    trainexport.build(model, out, (X, Y), optimizer=optimizer, onnx=True)
    trainers = [trainexport.load(out, backend=backend) for backend in ("fx", "onnx")]
    for seed, rows in enumerate([6, 1, 3, 12, 1, 2, 9, 6]):
        optimizer.zero_grad()
        (loss := model(*labelled(rows, seed))).backward()
        optimizer.step()
        used = {key for key, parameter in model.named_parameters() if parameter.grad is not None}
        for trainer in trainers:
            assert trainer.gradients(*labelled(rows, seed)).keys() == used
            assert float(trainer.step(*labelled(rows, seed)).loss) == pytest.approx(loss.item(), rel=1e-4)
    for trainer in trainers:
        assert_same_weights(trainer, model)
        assert float(trainer.evaluate(X, Y).loss) == pytest.approx(model.eval()(X, Y).item(), rel=1e-4)
    trainer.copy_to(fresh := MODELS[name]())
    assert getattr(fresh, "calls", 8) == 8


def test_a_side_that_raises_is_a_guard_and_needs_no_new_format(out, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # any torch.compile turns it off
    trainer = trainexport.load(trainexport.build(MODELS["categorical"](), out, (X, Y), optimizer="sgd"))
    before = snapshot(trainer, tmp_path)
    with pytest.raises(InputError, match="ValueError: Expected parameter logits"):
        trainer.step(X * math.nan, Y)
    assert snapshot(trainer, tmp_path) == before and trainexport.inspect(out)["format_version"] == 1


class ByCount:
    """As timm's schedulers are: not one of torch's, and told the count."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, count):
        self.optimizer.param_groups[0]["lr"] = 0.01 * (count / 3 if count < 3 else 0.9**count)


class Decaying(lr_scheduler.StepLR):
    """It moves an option that no formula or table of ours has."""

    def step(self):
        super().step()
        self.optimizer.param_groups[0]["weight_decay"] = 0.5 + self.last_epoch / 10


RECIPES = {
    "lion": (
        lambda parameters: Lion(parameters, 0.01, weight_decay=0.1),
        lambda o: lr_scheduler.OneCycleLR(o, 0.02, 9),
    ),
    "by count": (lambda parameters: torch.optim.AdamW(parameters, 0.01), ByCount),
    "decay": (lambda parameters: torch.optim.AdamW(parameters, 0.01), lambda optimizer: Decaying(optimizer, 2)),
    "rprop": (torch.optim.Rprop, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5)),
}


def objects(name):
    torch.manual_seed(0)
    model, (make_optimizer, make_scheduler) = small_model(), RECIPES[name]
    return [model, optimizer := make_optimizer(model.parameters()), make_scheduler(optimizer)]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ("lion", "by count") else pytest.mark.slow) for n in RECIPES]
)
def test_any_optimizer_and_scheduler_work_with_the_other_options(name, out):
    model, optimizer, scheduler = eager = objects(name)
    options = {"accumulate": 2, "clip_grad_norm": 0.4, "skip_nonfinite": True, "onnx": True}
    trainexport.build(
        model, out, (X,), loss="cross_entropy", target=Y, optimizer=optimizer, scheduler=scheduler, **options
    )
    trainers = [trainexport.load(out, backend=backend) for backend in ("fx", "onnx")]
    for update in range(1, 7):
        for x, y in (labelled(5, 2 * update), labelled(3, 2 * update + 1)):
            (F.cross_entropy(model(x), y) / 2).backward()
            for trainer in trainers:
                assert trainer.step(x * math.inf, y).skipped and not trainer.step(x, y).skipped
        nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(*([update] if name == "by count" else []))
    for trainer in trainers:
        assert trainer.lr == pytest.approx(optimizer.param_groups[0]["lr"])
        trainer.copy_to(*(fresh := objects(name)))
        assert_same_objects({"all": fresh}, {"all": eager})


@pytest.mark.slow
def test_methods_step_a_plateau_scheduler_and_share_the_weights(out):
    def make():
        torch.manual_seed(0)
        model = small_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return [model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)]

    model, optimizer, plateau = eager = make()
    arguments = {"loss": "cross_entropy", "target": Y, "optimizer": optimizer}
    with pytest.raises(BuildError, match="Give it to a method instead"):
        trainexport.build(model, out, (X,), scheduler=plateau, **arguments)
    methods = {"end_epoch": Method(plateau.step, (torch.tensor(1.0),)), "embed": Method(model[0], (X,))}
    trainer = trainexport.load(trainexport.build(model, out, (X,), methods=methods, **arguments))
    for metric in map(torch.tensor, (3.0, 2.0, 2.5, 2.6, 2.7, 1.0, 1.5, 1.6)):
        optimizer.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()
        plateau.step(metric)
        trainer.step(X, Y)
        trainer.call("end_epoch", metric)
        assert trainer.lr == optimizer.param_groups[0]["lr"]
    assert trainer.lr == 0.0025
    assert_close("the embedding", trainer.call("embed", X[:1]), model[0](X[:1]))
    trainer.copy_to(*(fresh := make()))
    assert_same_objects({"all": fresh}, {"all": eager})


class AsksWhichAreZeros(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if "start" not in self.state[parameter]:
                self.state[parameter]["start"] = parameter.detach().clone() if parameter.any() else torch.zeros(())
            parameter.data -= 0.1 * (parameter.grad + parameter.data - self.state[parameter]["start"])


def test_a_first_step_that_asks_about_each_weight_is_held_to_the_builds_weights(out):
    model = small_model()
    nn.init.zeros_(model[0].bias)
    optimizer = AsksWhichAreZeros(model.parameters(), {"lr": 1.0})
    trainer = trainexport.load(trainexport.build(model, out, (X,), loss="cross_entropy", target=Y, optimizer=optimizer))
    start = copy.deepcopy(model.state_dict())
    trainer.load_state_dict({name: tensor + 1 for name, tensor in start.items()})
    with pytest.raises(InputError, match="build's own weights"):
        trainer.step(X, Y)
    trainer.load_state_dict(start)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()
        trainer.step(X, Y)
    assert_same_weights(trainer, model)
