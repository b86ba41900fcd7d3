import copy

import pytest
import torch
import torch.nn.functional as F
from fake_cuda import run_on_fake_cuda
from torch import nn

import trainexport
from trainexport import InputError
from trainexport.artifact.reader import Artifact


class Front(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.norm = nn.Embedding(9, 6), nn.Linear(6, 64), nn.BatchNorm1d(6)

    def forward(self, ids):
        skip = self.norm(self.table(ids).mean(1))
        return F.gelu(self.mix(skip)).tanh().sigmoid(), skip, ids[:, 0] > 2


class Back(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 6)

    def forward(self, hidden, skip, keep):
        return (self.head(hidden) + skip) * keep[:, None]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    front, back, ids, folder = Front(), Back(), torch.randint(9, (4, 3)), tmp_path_factory.mktemp("stages")
    for recompute in (False, True):
        trainexport.build_stage(front, folder / f"front-{recompute}", (ids,), optimizer=sgd(front), recompute=recompute)
    trainexport.build_stage(back, folder / "back", copy.deepcopy(front)(ids), optimizer=sgd(back))
    return front, back, folder


@pytest.mark.parametrize("recompute", [False, True])
def test_two_stages_over_micro_batches_give_the_whole_models_weights(built, recompute):
    whole = copy.deepcopy(nn.ModuleList(built[:2]))
    optimizer = sgd(whole)
    first, second = (trainexport.load_stage(built[2] / name) for name in (f"front-{recompute}", "back"))
    for _ in range(4):
        batches = [(torch.randint(9, (rows, 3)), torch.randint(6, (rows,))) for rows in (4, 7, 2)]
        in_flight = [first.forward(ids) for ids, _ in batches]
        for (boundary, saved), (_, y) in reversed(list(zip(in_flight, batches, strict=True))):
            logits, later = second.forward(*boundary)
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits.requires_grad_(), y), logits)
            gradients = second.backward(later, gradient)
            assert gradients[2] is None and first.backward(saved, gradients) == (None,)
        assert first.update().updated and second.update().updated
        optimizer.zero_grad()
        for ids, y in batches:
            F.cross_entropy(whole[1](*whole[0](ids)), y).backward()
        optimizer.step()
    for stage, part in zip((first, second), whole, strict=True):
        torch.testing.assert_close(stage.state_dict(), dict(part.state_dict()))


def test_recomputing_saves_less_and_forward_computes_no_gradient(built):
    paths = [built[2] / f"front-{recompute}" for recompute in (False, True)]
    plain, lean = (trainexport.load_stage(path).forward(torch.randint(9, (500, 3)))[1].nbytes for path in paths)
    assert lean < plain / 2
    for path in paths:
        assert not [node for node in Artifact(path).graph("forward").nodes if "backward" in node.phase + node.op]
        assert run_on_fake_cuda(path, "forward").synchronisations <= 1
        assert list(trainexport.graphs(path)) == ["forward", "backward", "joint", "update"]


def test_misuse_is_refused(built):
    stage, ids = trainexport.load_stage(built[2] / "front-False"), torch.randint(9, (4, 3))
    (hidden, _, _), saved = stage.forward(ids)
    stale = stage.forward(ids)[1]
    for bad, message in [
        ((hidden[:2], None, None), "shape"),
        ((hidden.double(), None, None), "float32"),
        (hidden, "structure"),
    ]:
        with pytest.raises(InputError, match=message):
            stage.backward(saved, bad)
    stage.backward(saved, (hidden, None, None))
    with pytest.raises(InputError, match="already"):
        stage.backward(saved, (hidden, None, None))
    stage.update()
    with pytest.raises(InputError, match="weights have changed"):
        stage.backward(stale, (hidden, None, None))
    assert not stage.update().updated
