"""The bookkeeping around CUDA graphs, with a stand-in that replays a call on the very tensors that it captured."""

import contextlib

import pytest
import torch
from helpers import Formula, labelled, snapshot
from imitated_cuda import as_on_a_gpu

import trainexport
from cases.oracle import assert_close
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import CudaGraphBackend, cuda_graphs


@pytest.fixture
def replays(monkeypatch):
    """The list of replays so far."""
    made, calls, runners = [], [], []
    generated = cuda_graphs.CudaGraphRunner.generated

    def recording(runner, *args):
        run = generated(runner, *args)
        runners.append(runner)
        return lambda *batch: calls.append((run, batch, results := run(*batch))) or results

    class Graph:
        def replay(self):
            run, batch, results = self.call
            made.append(torch._foreach_copy_(results, run(*batch)))

    @contextlib.contextmanager
    def capturing(graph):
        before = {key: tensor.clone() for key, tensor in runners[-1].state.items()}
        yield
        graph.call = calls[-1]
        torch._foreach_copy_(list(runners[-1].state.values()), list(before.values()))

    monkeypatch.setattr(cuda_graphs.CudaGraphRunner, "generated", recording)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    return made


def test_replayed_steps_are_the_usual_ones(small, replays, tmp_path):
    usual, batches = trainexport.load(small), [labelled(rows) for rows in (6, 6, 5, 6, 5, 6, 6)]
    expected = [usual.step(*batch).loss for batch in batches]
    with as_on_a_gpu(small, host_state=frozenset()):
        trainer = trainexport.Trainer(Artifact(small), "cpu", CudaGraphBackend(), 0)
        results = [trainer.step(*batch) for batch in batches]
        before = snapshot(trainer, tmp_path)
        with pytest.raises(trainexport.InputError, match="labels"):
            trainer.step(batches[0][0], batches[0][1] + 5)
    assert snapshot(trainer, tmp_path) == before and len(replays) == 6 and trainer.updates == 2
    assert_close("the losses", torch.stack([each.loss for each in results]), torch.stack(expected), 1e-3)


def test_it_is_refused_where_it_cannot_work(out, small):
    with pytest.raises(trainexport.InputError, match="needs the fx backend on a CUDA device"):
        trainexport.load(small, cuda_graph=True)
    trainexport.build(Formula(lambda _, y: y[y[:, 0] > 0].sum()), out, labelled()[:1], optimizer="sgd")
    with pytest.raises(trainexport.InputError, match="cannot be a CUDA graph: index in"):
        trainexport.load(out, "cuda", cuda_graph=True)
