"""The federated example's rounds are FedProx's, and its Flower app learns the digits without torch."""

import copy
import itertools
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import trainexport
from cases.oracle import assert_close, same_draws

pytestmark = pytest.mark.xdist_group("federated")
ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples/federated"
BUILD, LOCAL = runpy.run_path(EXAMPLE / "build.py"), runpy.run_path(EXAMPLE / "local.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federated")
    BUILD["build"](folder)
    return folder


def first_batches(folder, client, count):
    with np.load(folder / f"client{client}.npz") as data:
        return [(data["x"][rows], data["y"][rows]) for rows in np.arange(16 * count).reshape(count, 16)]


def weighted_mean(replies, sizes):
    shares = [size / sum(sizes) for size in sizes]
    return {name: sum(s * reply[name] for s, reply in zip(shares, replies, strict=True)) for name in replies[0]}


def eager_round(server, mu, batches, seed, steps):
    """FedProx on the bare classifier, with the term's gradient written out."""
    model = copy.deepcopy(server)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for x, y in batches:
        optimizer.zero_grad()
        with same_draws(next(steps), seed):
            torch.nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        for own, shared in zip(model.parameters(), server.parameters(), strict=True):
            own.grad += mu * (own - shared).detach()
        optimizer.step()
    return model.state_dict()


def classifier_with(weights):
    model = BUILD["classifier"]()
    model.load_state_dict({name.removeprefix("model."): torch.from_numpy(value) for name, value in weights.items()})
    return model


@pytest.mark.parametrize("mu", [0.0, 0.5])
def test_two_rounds_match_eager(folder, mu):
    clients, sizes = range(3), (3, 4, 5)
    batches = [first_batches(folder, c, sizes[c]) for c in clients]
    trainers = [trainexport.load(folder / "artifact", backend="onnx", seed=c) for c in clients]
    steps = [itertools.count() for _ in clients]  # a trainer's random stream goes on from round to round
    weights = trainers[0].state_dict(trainable=True)
    server = classifier_with(weights)
    for number in (1, 2):
        before = copy.deepcopy(server.state_dict())
        weights = weighted_mean([LOCAL["train_round"](trainers[c], weights, mu, batches[c]) for c in clients], sizes)
        server.load_state_dict(
            weighted_mean([eager_round(server, mu, batches[c], c, steps[c]) for c in clients], sizes)
        )
        found = classifier_with(weights).state_dict()  # strict, so neither the anchor nor mu has travelled
        for name, expected in server.state_dict().items():
            assert_close(f"round {number}'s change of {name}", found[name] - before[name], expected - before[name])


def test_the_reported_loss_has_no_proximal_term(folder):
    trainer = trainexport.load(folder / "artifact", backend="onnx")
    batches = first_batches(folder, 0, 5)
    weights = LOCAL["train_round"](trainer, trainer.state_dict(trainable=True), 1.0, batches)
    x, y = batches[0]
    expected = torch.nn.functional.cross_entropy(classifier_with(weights).eval()(torch.from_numpy(x)), torch.tensor(y))
    assert_close("the loss", LOCAL["score"](trainer, weights, x, y)["loss"], expected, relative=1e-5)


@pytest.mark.slow
def test_three_flower_clients_learn_the_digits_without_torch(folder, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "slim"], check=True)
    python, pip = tmp_path / "slim/bin/python", [tmp_path / "slim/bin/pip", "install", "--quiet"]
    flower = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["dependencies"]
    subprocess.run([*pip, "--requirement", ROOT / "requirements-slim.txt", *flower], check=True)
    subprocess.run([*pip, "--no-deps", ROOT], check=True)
    assert (
        "No module named 'torch'" in subprocess.run([python, "-c", "import torch"], capture_output=True).stderr.decode()
    )

    printed = subprocess.check_output([python, EXAMPLE / "run.py", "--out", folder], text=True)
    assert "Starting FedProx" in printed and set(re.findall(r"Received (\d+) results", printed)) == {"3"}
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) >= 95
    commands = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
    assert [command for command in commands if str(tmp_path / "slim") in command] == []
