"""Operators from torch.library, mixtures of experts, state-space models and sparse gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Formula, assert_follows_eager, rows
from torch import Tensor, nn

import trainexport
from cases.architectures import MODELS
from cases.oracle import assert_close, assert_trains_as_eager


@torch.library.custom_op("users::rounded", mutates_args=())
def rounded(x: Tensor, steps: float) -> Tensor:
    levels = F.one_hot((x > 0).long(), 2).sum(-1)  # a function that has a stand-in
    return (F.linear(x, torch.eye(x.shape[1])) * steps).round() / steps * levels


rounded.register_fake(lambda x, steps: torch.empty_like(x))
rounded.register_autograd(lambda ctx, grad: (grad * 0.5, None))


@torch.library.custom_op("users::count_into", mutates_args=("total",))
def count_into(total: Tensor, x: Tensor) -> None:
    total += x.abs().mean(0)


@torch.library.custom_op("users::through_numpy", mutates_args=())
def through_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy() ** 2)


LIBRARY = torch.library.Library("users", "FRAGMENT")
LIBRARY.define("doubled.twice(Tensor x) -> Tensor")
LIBRARY.impl("doubled.twice", lambda x: x * 4, "CPU")


def test_an_operator_in_python_keeps_its_own_backward_and_its_writes(out):
    def loss(model, y):
        count_into(model.total, y.detach())
        return (rounded(y, 4.0) * torch.ops.users.doubled.twice(model.total.clone())).square().mean()

    assert_follows_eager(Formula(loss, total=nn.Buffer(torch.zeros(8))), out, rows(4, 7, 2))
    assert b"users" not in (out / "graphs/step.json").read_bytes()


def test_an_operator_that_leaves_torch_is_refused_with_its_line(out):
    model = Formula(lambda model, y: (y * through_numpy(y.detach())).sum())
    with pytest.raises(trainexport.BuildError, match=r"x\.numpy\(\) \*\* 2.*leaves torch for NumPy"):
        trainexport.build(model, out, rows(4)[0], optimizer="sgd")


@pytest.mark.parametrize("backends", [("fx", "onnx"), pytest.param(("native",), marks=pytest.mark.compiled)])
def test_a_mixture_of_experts_builds_as_it_is(backends, out):
    """With 16 experts and few tokens, some get none."""
    model, make_batch = MODELS["mixtral"](num_local_experts=16, num_hidden_layers=1)
    trainexport.build(model, out, kwargs=make_batch(0), optimizer="sgd", **{backends[-1]: True})
    for backend in backends:
        own, batches = copy.deepcopy(model), [make_batch(1, batch=5), make_batch(2, batch=1)]
        optimizer = torch.optim.SGD(own.parameters(), lr=1e-3)
        assert_trains_as_eager(trainexport.load(out, backend=backend), own, optimizer, batches)


@pytest.mark.slow
def test_a_state_space_model_keeps_its_batch_dynamic(out):
    sizes = {"vocab_size": 20, "hidden_size": 8, "state_size": 4, "num_hidden_layers": 1}
    model = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))
    example, *batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(20, (count, 7))) for count in (3, 5, 1)]
    trainer = trainexport.load(trainexport.build(model, out, kwargs=example, optimizer="sgd"))
    assert_trains_as_eager(trainer, model, torch.optim.SGD(model.parameters(), lr=1e-3), batches)


def sparse_model():
    return nn.Sequential(nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, 3))


def ids(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(20, (4, 2), generator=generator), torch.randint(3, (4,), generator=generator)


def eager_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def build_sparse(how, model, optimizer, out):
    if how == "build":
        return trainexport.build(model, out, ids(0)[:1], loss="cross_entropy", optimizer=optimizer)
    state = {"model": model, "optimizer": optimizer}
    return trainexport.build_step(eager_step(model, optimizer), out, ids(0), state=state)


@pytest.mark.parametrize("how", ["build", "build_step"])
@pytest.mark.parametrize("make", [torch.optim.Adagrad, lambda parameters, lr: torch.optim.SGD(parameters, lr, 0.9)])
def test_a_sparse_gradient_trains_as_in_eager(make, how, out):
    model = sparse_model()
    optimizer = make(model.parameters(), lr=0.1)
    eager_step(model, optimizer)(*ids(9))
    trainer = trainexport.load(build_sparse(how, model, optimizer, out))
    for seed in range(6):
        assert_close("the loss", trainer.step(*ids(seed)).loss, eager_step(model, optimizer)(*ids(seed)))
    for found, (name, expected) in zip(trainer.state_dict().values(), model.state_dict().items(), strict=True):
        assert_close(name, found, expected, relative=1e-5)


@pytest.mark.parametrize("how", ["build", "build_step"])
def test_an_optimizer_that_skips_unused_rows_is_refused_and_the_remedy_works(how, out):
    model = sparse_model()
    model[1].requires_grad_(False)
    with pytest.raises(trainexport.BuildError, match=r"sparse.*SGD and Adagrad.*sparse=False"):
        build_sparse(how, model, torch.optim.SparseAdam(model[0].parameters()), out)
    model[0].sparse = False
    build_sparse(how, model, torch.optim.Adam(model[0].parameters()), out)
