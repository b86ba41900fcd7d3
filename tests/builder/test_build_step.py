"""build_step: what it refuses, and what its artifact promises beyond following eager."""

import json
import random
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import labelled, small_model, snapshot
from torch import nn

import trainexport
from cases.loops import LOOPS, assert_same_objects, minimise
from trainexport import ArtifactError, BuildError, InputError, Method
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import pipeline
from trainexport.capture.paths import explore

X, Y = labelled(seed=0)
calls = 0


def objects():
    torch.manual_seed(0)
    model = small_model()
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01), "count": 0}


def descend(state, x, y, scale=1.0):
    return minimise(F.cross_entropy(state["model"](x), y) * scale, state["optimizer"])


def build(out, state, before=lambda x: 1.0, **options):
    return trainexport.build_step(
        lambda x, y: descend(state, x, y, before(x) or 1.0), out, (X, Y), state=state, **options
    )


def count_globally(x):
    global calls
    calls += 1


def outside_changes():
    log, total, other, late = [], torch.zeros(()), nn.BatchNorm1d(5), {"flag": False}
    return {
        "calls": count_globally,
        "log": lambda x: log.append(x.mean().item()),
        "total": lambda x: total.add_(1).sign(),
        "other.running_mean": lambda x: other(x).sum() * 0 + 1,
        "late.flag": lambda x: late.update(flag=True) if x.sum() > 1e4 else None,
    }


@pytest.mark.parametrize("name", outside_changes())
def test_a_change_outside_the_state_is_refused_by_name_and_undone(name, out):
    state = objects()
    with pytest.raises(BuildError, match=rf"changes .*{name}'.* not under `state`"):
        build(out, state, outside_changes()[name])
    assert_same_objects(state, objects())
    assert calls == 0 and state["model"][0].weight.grad is None and not out.exists()


def test_an_optimizer_that_was_left_out_is_named(out):
    state = objects()
    with pytest.raises(BuildError, match=r"optimizer.state'.* not under `state`"):
        trainexport.build_step(lambda x, y: descend(state, x, y), out, (X, Y), state={"model": state["model"]})
    assert not state["optimizer"].state


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_draw_in_python_is_refused(draw, out):
    with pytest.raises(BuildError, match="random generator"):
        build(out, objects(), lambda x: draw())


def test_a_list_that_grows_for_ever_is_refused_by_name(out):
    state = {"weight": torch.ones(3), "history": []}
    with pytest.raises(BuildError, match="'history' grows at every call"):
        trainexport.build_step(lambda x: state["history"].append(x.sum().item()), out, (X,), state=state)
    assert state["history"] == []


def test_too_many_paths_are_refused_with_the_line(out, monkeypatch):
    monkeypatch.setattr(explore, "MAX_PATHS", 3)
    state = {"total": torch.zeros(())}

    def step(x):
        for column in range(5):
            if x[0, column] > 0:
                state["total"] += column

    with pytest.raises(BuildError, match=rf"more than 3 paths.*test_build_step.py:{step.__code__.co_firstlineno + 2}"):
        trainexport.build_step(step, out, (X,), state=state)


def test_a_number_that_python_needs_outright_is_refused_with_the_line(out):
    state = objects()

    def before(x):
        state["count"] += 1
        return sum(range(state["count"]))

    with pytest.raises(BuildError, match=r"test_build_step.py:\d+ .*range.*length of a loop"):
        build(out, state, before)


def test_tensors_that_come_to_share_memory_are_refused(out):
    state = objects() | {"best": None}

    def before(x):
        if state["best"] is not None:
            return state["best"].square().mean()
        state["best"] = state["model"][0].weight.detach()

    with pytest.raises(BuildError, match="'best' share memory"):
        build(out, state, before)


def test_a_side_that_the_example_never_takes_is_checked(out):
    """It goes wrong only while it is traced, and only for a batch that no scaling of the example gives."""
    state = objects()
    with pytest.raises(BuildError, match="does not do what the step does"):
        build(out, state, lambda x: 1.0 + torch.compiler.is_compiling() if x.sum().item() == 12345 else 1.0)


def test_a_side_that_only_a_late_step_takes_is_checked(out):
    state = objects()

    def before(x):
        state["count"] += 1
        return 1.0 + torch.compiler.is_compiling() * 0.01 if state["count"] == 370_371 else 1.0

    with pytest.raises(BuildError, match="does not do what the step does"):
        build(out, state, before)


@pytest.fixture(scope="module")
def two_updates(tmp_path_factory):
    """Its labels are first looked at after its first update, and only while the count is even."""
    state = objects() | {"table": torch.tensor([0.5, 1.0, 2.0])}

    def step(x, y):
        minimise(state["model"](x).square().mean(), state["optimizer"])
        state["count"] += 1
        assert x.abs().max() < 100, "the inputs must be normalised"
        if state["count"] % 2:
            return descend(state, x, y, state["table"][state["count"] % 3] / state["count"])

    methods = {"noise": Method(lambda x: x + torch.randn_like(x), (X,)), "count": Method(lambda: state["count"])}
    out = tmp_path_factory.mktemp("two") / "artifact"
    return trainexport.build_step(step, out, (X, Y), state=state, methods=methods, onnx=True)


on_both = pytest.mark.parametrize("backend", ["fx", "onnx"])
together = pytest.mark.xdist_group("two updates")


@together
@on_both
def test_a_bad_batch_changes_nothing_even_after_the_first_update(two_updates, backend, tmp_path):
    trainer = trainexport.load(two_updates, backend=backend)
    before = snapshot(trainer, tmp_path)
    with pytest.raises(InputError, match="from 0 to 2"):
        trainer.step(X, Y + 3)
    with pytest.raises(InputError, match="AssertionError: the inputs must be normalised"):
        trainer.step(X * 1000, Y)
    assert snapshot(trainer, tmp_path) == before
    assert np.isfinite(float(trainer.step(X, Y).loss))
    assert np.isnan(float(trainer.step(X, Y + 3).loss))  # this path does not look at the labels
    assert (trainer.call("count"), trainer.updates) == (2, 2)


@together
@on_both
def test_a_method_checks_its_arguments_and_draws_afresh(two_updates, backend):
    trainer, other = (trainexport.load(two_updates, backend=backend) for _ in range(2))
    first, second = (trainer.call("noise", X[:3]) for _ in range(2))
    assert (first != second).all() and (first == other.call("noise", x=X[:3])).all()
    with pytest.raises(InputError, match=r"Expected 'x' to have shape \[batch, 5\]"):
        trainer.call("noise", X[:, :2])
    with pytest.raises(InputError, match=r"no method 'nose'. Did you mean 'noise'"):
        trainer.call("nose")
    with pytest.raises(ArtifactError, match="Give build_step a method"):
        trainer.predict(X)


@together
def test_it_shows_in_inspect_in_graphs_and_in_the_stored_code(two_updates, cli):
    summary = trainexport.inspect(two_updates)
    assert (summary["kind"], summary["format_version"]) == ("loop", 2)
    assert (
        summary["signatures"].keys() == trainexport.graphs(two_updates).keys() == {"step", "call_noise", "call_count"}
    )
    code, text = cli("inspect", two_updates)
    assert code == 0 and "python/count" in text and "test_build_step.py" in text
    stored = runpy.run_path(str(two_updates / "graphs/step.py"))
    outputs, changed = stored["step"](stored["initial_state"](), X, Y)
    torch.testing.assert_close(outputs["loss"]["loss"], trainexport.load(two_updates).step(X, Y).loss)
    assert changed["python/count"] == 1
    assert str(two_updates.parent) not in (text := (two_updates / "manifest.json").read_text()) and __file__ not in text


@together
def test_copy_to_refuses_other_objects_and_changes_nothing(two_updates):
    trainer, state = trainexport.load(two_updates), objects()
    trainer.step(X, Y)
    del state["count"]
    with pytest.raises(InputError, match="lack 'count'"):
        trainer.copy_to(state)
    with pytest.raises(InputError, match="one dict of objects"):
        trainer.copy_to(state["model"])
    assert_same_objects(state | {"count": 0}, objects())


@together
def test_a_process_group_is_refused_clearly(two_updates, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(InputError, match="cannot train in a process group"):
            trainexport.load(two_updates, process_group=torch.distributed.group.WORLD)
    finally:
        torch.distributed.destroy_process_group()


def test_a_rate_that_is_set_at_run_time_behaves_as_in_eager(out):
    def make():
        state = objects()
        state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 2, 0.5)
        return state, lambda x, y: (descend(state, x, y), state["scheduler"].step())[0]

    state, step = make()
    trainer = trainexport.load(trainexport.build_step(step, out, (X, Y), state=state))
    for number in range(7):
        if number in (0, 3):
            trainer.lr = state["optimizer"].param_groups[0]["lr"] = 0.05
        assert trainer.step(X, Y).loss == pytest.approx(step(X, Y).item(), rel=1e-4)
        assert trainer.lr == pytest.approx(state["optimizer"].param_groups[0]["lr"])
    assert trainer.state_dict().keys() == nn.ModuleDict({"model": state["model"]}).state_dict().keys()


def test_a_build_in_mid_training_goes_on_from_there(out):
    loop = LOOPS["accumulating"]()
    for number in range(4):
        loop.step(*loop.batch(number))
    trainer = trainexport.load(loop.build(out))
    for number in range(4, 10):
        expected = loop.step(*loop.batch(number))["loss"].item()
        assert trainer.step(*loop.batch(number)).loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name, kernels", [("adversaries", ["on_copies", "adam"]), ("moving_average", ["adam"])])
def test_a_stock_optimizer_is_one_fused_call_wherever_it_stands(name, kernels, out):
    nodes = pipeline.schedule(Artifact(LOOPS[name]().build(out)).graph("step")).nodes()
    assert [node.op for node in nodes if "fused" in node.op or "adam" in node.op] == [
        f"kernel.fused_{k}" for k in kernels
    ]


SCRIPT = """
import torch, trainexport

def make():
    model = torch.nn.Linear(5, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(x, y):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return {"error": loss.item()}

    return dict(
        step=step, args=(torch.randn(4, 5), torch.randint(3, (4,))),
        state={"model": model, "optimizer": optimizer, "scheduler": scheduler},
        methods={"end_epoch": trainexport.Method(scheduler.step)},
    )
"""


def test_the_command_line_builds_trains_and_verifies_a_step(cli, tmp_path):
    (tmp_path / "own_loop.py").write_text(SCRIPT)
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    code, text = cli("build", "own_loop.py:make", "-o", "artifact", "--lr", "1", "--optimizer", "sgd")
    assert code == 1 and "takes no optimizer" in text
    for command in (
        "build own_loop.py:make -o artifact --onnx",
        "train artifact --data data.npz --epochs 3 --each-epoch end_epoch --log-file log",
        "verify artifact --data data.npz",
    ):
        code, text = cli(*command.split())
        assert code == 0, text
    steps = [record for line in (tmp_path / "log").read_text().splitlines() if "lr" in (record := json.loads(line))]
    assert [record["lr"] for record in steps] == [0.5, 0.25, 0.125]
    assert steps[0]["outputs"]["error"] == pytest.approx(steps[0]["loss"]) and steps[2]["loss"] < steps[0]["loss"]


def test_a_changing_factor_is_not_rounded_to_the_16_bits_of_what_it_scales(out):
    state = {"total": torch.zeros(6, 5), "factor": 0.123}

    def step(x):
        state["factor"] *= 1.1
        return state["total"].add_(x.bfloat16(), alpha=state["factor"])

    trainer = trainexport.load(trainexport.build_step(step, out, (X,), state=state))
    torch.testing.assert_close(trainer.step(X).outputs, step(X), rtol=1e-6, atol=0)
