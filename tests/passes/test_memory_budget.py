"""A memory budget lowers what a step really holds, and changes no result."""

import re

import pytest
import torch
from helpers import build_small, cross_entropy, labelled, small_model, twin
from torch import nn
from torch.profiler import ProfilerActivity, profile

import trainexport
from cases.hard_models import CASES
from cases.oracle import assert_trains_as_eager
from cases.survey import outcome
from cases.workloads import WORKLOADS, Classifier
from trainexport.builder import training
from trainexport.passes import memory_budget


def estimated_mb(path):
    memory = trainexport.inspect(path)["memory"]
    return (memory["peak"] - memory["resting"]) / 1e6


def allocated_mb(path, batch):
    trainer = trainexport.load(path)
    trainer.step(*batch)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        trainer.step(*batch)
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max() / 1e6


def test_a_step_keeps_to_its_budget_with_no_more_work_than_it_needs(tmp_path):
    blocks = (layer for _ in range(9) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()))
    model, batch = Classifier(*blocks, nn.Linear(32, 10)), (torch.randn(2048, 32), torch.randint(10, (2048,)))
    paths = [trainexport.build(model, tmp_path / "whole", batch, optimizer="adamw")]
    for budget in (5, 3.2):
        paths.append(
            trainexport.build(model, tmp_path / str(budget), batch, optimizer="adamw", memory_budget_mb=budget)
        )
        assert allocated_mb(paths[0], batch) > budget >= estimated_mb(paths[-1])
        assert allocated_mb(paths[-1], batch) <= budget * 1.05
        assert_trains_as_eager(trainexport.load(paths[-1]), *twin(model), [batch, [each[:7] for each in batch]])
    flops = [trainexport.inspect(path)["phases"]["backward"]["flops"] for path in paths]
    assert flops[0] < flops[1] < flops[2]


def test_a_budget_that_cannot_be_met_says_what_can(out):
    with pytest.raises(trainexport.BuildError, match=r"cannot fit into 0\.0001 MB") as refusal:
        build_small(out, memory_budget_mb=1e-4)
    assert not out.exists()
    build_small(out, memory_budget_mb=float(re.search(r"it needs ([\d.]+) MB", str(refusal.value))[1]))


@pytest.mark.parametrize("budget", [0, -1, "1GB", True, float("nan")])
def test_a_budget_is_a_positive_number(budget, out):
    with pytest.raises(trainexport.BuildError, match="memory_budget_mb to be a positive number"):
        build_small(out, memory_budget_mb=budget)


@pytest.fixture
def recomputing_everything(monkeypatch):
    def finished(*arguments, usual=training.entries.finished):
        joint, signature = usual(*arguments)
        again = {value.name for node in memory_budget._repeatable(joint) for value in node.values()}
        return memory_budget.recomputing(joint, again), signature

    monkeypatch.setattr(training.entries, "finished", finished)


def test_recomputation_meets_the_same_masks_and_moves_statistics_once(recomputing_everything, out):
    model = small_model(nn.BatchNorm1d(8), nn.Dropout(0.4))
    build_small(out, model, optimizer="adamw")
    assert trainexport.inspect(out)["operators"]["_native_batch_norm_legit_functional"]["operators"] == 2
    assert_trains_as_eager(trainexport.load(out), *twin(model), [labelled(), labelled(9)], cross_entropy, draws=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(CASES)[::3])
def test_hard_models_when_everything_is_recomputed(name, recomputing_everything, out):
    found = outcome(name, "module", out)
    assert found.verdict != "WRONG" and "does not train as" not in found.detail, found


@pytest.mark.slow
@pytest.mark.parametrize(("name", "budget", "backends"), [("cnn", 14, ("onnx", "native")), ("gpt", 15, ("onnx",))])
def test_every_backend_runs_a_budgeted_step(name, budget, backends, out):
    model, make_batch = WORKLOADS[name]()
    options = dict.fromkeys(backends, True)
    trainexport.build(model, out, make_batch(), optimizer="adamw", memory_budget_mb=budget, **options)
    for backend in ("fx", *backends):
        batches = [make_batch() for _ in range(3)]
        assert_trains_as_eager(trainexport.load(out, backend=backend), *twin(model), batches, ties=name == "cnn")
