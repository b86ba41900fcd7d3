"""Which calls the native library covers, and how a user learns of those that run as on fx."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from helpers import records_of
from msgspec.structs import replace
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager
from trainexport.artifact.reader import Artifact
from trainexport.backends.native import runner
from trainexport.backends.native.size_one import least_sizes
from trainexport.builder.backend_check import add_backend

DYNAMIC = torch.export.Dim.DYNAMIC


@pytest.fixture
def told():
    """The records that the native backend logs."""
    with records_of("trainexport.native") as records:
        yield records


def images(rows):
    return torch.randn(rows, 3, 8, 8), torch.randint(4, (rows,))


@pytest.mark.compiled
@pytest.mark.inference
def test_one_build_covers_every_size_and_inference(out, monkeypatch, told):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 2, 1), nn.Flatten(), nn.Linear(128, 4)
    )
    x, y = images(8)
    trainexport.build(
        model, out, (x,), loss="cross_entropy", target=y, optimizer={"name": "sgd", "lr": 0.1}, native=True
    )
    fallbacks = trainexport.inspect(out)["backends"]["native"]["fallbacks"]
    assert fallbacks == {"gradients": "always", "update": "always"}

    trainer, twin = trainexport.load(out, backend="native"), copy.deepcopy(model)
    monkeypatch.setattr(runner.NativeRunner, "generated", lambda self, name: pytest.fail(f"{name} ran as on fx"))
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    for x, y in map(images, (1, 2, 15, 16, 700)):
        twin.load_state_dict(trainer.state_dict())
        with torch.no_grad():
            logits = twin.eval()(x)
        torch.testing.assert_close(trainer.predict(x), logits)
        torch.testing.assert_close(trainer.evaluate(x, y).loss, F.cross_entropy(logits, y))
        optimizer.zero_grad()
        F.cross_entropy(twin.train()(x), y).backward()
        optimizer.step()
        trainer.step(x, y)
        torch.testing.assert_close(trainer.state_dict(), dict(twin.state_dict()))
    assert not told


@pytest.mark.compiled
def test_a_sum_stays_accurate_far_beyond_the_examples_size(out):
    model = nn.Linear(1, 1)
    x = torch.ones(4, 1)
    trainexport.build(model, out, (x,), loss="l1", target=x * 9, optimizer={"name": "sgd", "lr": 1.0}, native=True)
    trainer, many = trainexport.load(out, backend="native"), torch.ones(3_000_000, 1)
    trainer.step(many, many * 9)
    torch.testing.assert_close(trainer.state_dict()["bias"], model.bias.detach() + 1, rtol=0, atol=1e-4)


class FirstTwo(nn.Module):
    """At a length of 1 the slice is shorter than at any other."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        hidden = self.layer(x)
        return hidden.square().mean() + hidden[:, :2].detach().sum()


def test_a_size_of_one_is_left_out_where_a_slice_is_cut_short(out):
    trainexport.build(
        FirstTwo(), out, (torch.randn(4, 6, 3),), dynamic_shapes=({0: DYNAMIC, 1: DYNAMIC},), optimizer="sgd"
    )
    artifact = Artifact(out)
    graph, signature = artifact.graph("step"), artifact.manifest.signatures["train"]
    rows, length = signature.dims
    from_one = replace(signature, dims={name: replace(dim, min=1) for name, dim in signature.dims.items()})
    stored = next(node for node in graph.nodes if node.op == "aten.slice.Tensor").result
    fixed = replace(stored, shape=(rows, 2, 3))
    nodes = tuple(replace(node, results=(fixed,)) if stored in node.results else node for node in graph.nodes)
    assert least_sizes(replace(graph, nodes=nodes), from_one) == {rows: 1, length: 2}


@pytest.mark.compiled
@pytest.mark.inference
def test_code_that_fails_the_check_is_given_up_and_the_user_is_told(out, monkeypatch, told, cli):
    """The step is wrong at size 1 alone, and `evaluate` at every size."""
    model, batch = nn.Linear(3, 2), (torch.randn(4, 3), torch.randn(4, 2))
    trainexport.build(model, out, batch[:1], loss="mse", target=batch[1], optimizer={"name": "sgd", "lr": 0.1})
    load = runner.NativeRunner._load

    def faulty(self, path):
        def run(tensors):
            is_wrong = "evaluate" in path or len(tensors[-1]) == 1
            loss, *rest = compiled(tensors)
            return [loss + is_wrong, *rest]

        compiled = load(self, path)
        return run

    with monkeypatch.context() as patch:
        patch.setattr(runner.NativeRunner, "_load", faulty)
        add_backend(out, "native", optional=["evaluate"])
    assert [path.name for path in (out / "native/cpu").iterdir()] == ["step.pt2"]
    assert "step unless batch > 1" in " ".join(cli("inspect", out)[1].split())
    assert json.loads(cli("inspect", out, "--json")[1])["backends"]["native"]["fallbacks"]["evaluate"] == "always"

    trainer = trainexport.load(out, backend="native")
    trainer.step(*batch)
    assert not told
    for _ in range(2):
        trainer.step(batch[0][:1], batch[1][:1])
        trainer.evaluate(*batch)
    assert [(record.levelname, record.getMessage().split(".")[0]) for record in told] == [
        ("WARNING", "With batch = 1, step runs as on fx, as it does unless batch > 1"),
        ("WARNING", "The native library has no evaluate, so that runs as on fx"),
    ]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)

    def forward(self, ids, labels):
        return F.cross_entropy(self.layer(self.words(ids)).flatten(0, 1), labels.flatten())


@pytest.mark.slow
def test_two_dynamic_axes_are_covered_down_to_one(out, told):
    model, shapes = Tagger(), [(4, 6), (1, 6), (4, 1), (1, 1), (2, 300)]
    batches = [(torch.randint(20, shape), torch.randint(16, shape)) for shape in shapes]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    axes = [{0: DYNAMIC, 1: DYNAMIC}] * 2
    trainexport.build(model, out, batches[0], optimizer=optimizer, dynamic_shapes=axes, native=True)
    assert "step" not in trainexport.inspect(out)["backends"]["native"]["fallbacks"]
    assert_trains_as_eager(trainexport.load(out, backend="native"), model, optimizer, batches)
    assert not told
