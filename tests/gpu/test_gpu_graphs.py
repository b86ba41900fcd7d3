"""The graphs for a GPU give the CPU's numbers, on an imitation of one and on a real one."""

import functools
import shutil
from pathlib import Path

import gpu_models
import pytest
import torch
import torch.nn.functional as F
from fake_cuda import run_on_fake_cuda
from helpers import Formula, build_small, labelled, small_model, snapshot
from imitated_cuda import as_on_a_gpu
from lion_pytorch import Lion
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainexport
from cases.oracle import assert_close
from cases.workloads import Classifier
from trainexport.backends.fx.kernels.cuda import loss as gpu_loss
from trainexport.backends.fx.lowering import same_masks_as_cpu

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
QUICK = ("SGD", "AdamW", "NAdam", "Adafactor", "Muon")
GOLDEN = Path(__file__).parent.parent / "golden"


def imitated_gpu(path):
    """For each way to run a step: a trainer, the context to step it in, and how often to repeat a step."""
    for waits in (True, False):
        yield trainexport.load(path), functools.partial(as_on_a_gpu, path, waits_for_host=waits), 1


def real_gpu(path):
    """A CUDA graph's first step warms it up, its second is captured, and its third is only replayed."""
    yield trainexport.load(path, "cuda"), same_masks_as_cpu, 1
    yield trainexport.load(path, "cuda", cuda_graph=True), same_masks_as_cpu, 3


@pytest.fixture(params=[imitated_gpu, pytest.param(real_gpu, marks=pytest.mark.cuda)])
def gpu(request):
    return request.param


def assert_same_change(found, expected, start, tolerance):
    for key, wanted in expected.items():
        change = (wanted.double() - start[key].double()).abs().max()
        allowed = tolerance * change + 1e-6 * max(wanted.abs().max(), 1e-2)
        assert (found[key].double() - wanted.double()).abs().max() <= allowed, key


def assert_steps_as_on_the_cpu(gpu, path, batches, tolerance=1e-4):
    """Each step starts from the CPU's state. The last batch is then refused for its labels, if it has any."""
    usual, ways = trainexport.load(path), list(gpu(path))
    before, after, own = (path.with_name(name) for name in ("before", "after", "own"))
    for batch in batches:
        usual.save_checkpoint(before)
        loss = usual.step(*batch).loss
        usual.save_checkpoint(after)
        for trainer, context, repeats in ways:
            for _ in range(repeats):
                trainer.load_checkpoint(before)
                with context():
                    assert_close("the loss", trainer.step(*batch).loss, loss, tolerance)
                trainer.save_checkpoint(own)
                assert_same_change(load_file(own), load_file(after), load_file(before), tolerance)
    for trainer, context, _ in ways if not batch[-1].is_floating_point() else ():
        whole = snapshot(trainer, path.parent)
        with context(), pytest.raises(trainexport.InputError, match="labels"):
            trainer.step(*batch[:-1], batch[-1] + 1000)
        assert snapshot(trainer, path.parent) == whole


def built(make, out, **options):
    model, make_batch = make
    trainexport.build(model, out, make_batch(), optimizer={"name": "sgd", "lr": 0.1}, **options)
    return [make_batch(), [each[:3] for each in make_batch()]]


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in gpu_models.STOCK]
)
def test_every_stock_optimizer_with_clipping_accumulation_and_a_schedule(name, gpu, out):
    model = nn.Sequential(
        nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)
    )
    optimizers = gpu_models.optimizers(name, model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers[0], 20)
    options = {"clip_grad_norm": 0.5, "clip_grad_value": 0.2, "accumulate": 2}
    build_small(out, model, optimizer=optimizers, scheduler=schedule, **options)
    assert_steps_as_on_the_cpu(gpu, out, [labelled() for _ in range(14 if name == "RAdam" else 4)], 1e-3)
    assert run_on_fake_cuda(out).synchronisations == 1


def test_parameters_without_axes(gpu, out):
    model = Formula(lambda own, y: ((y * own.scale + own.shift) ** 2).mean())
    model.scale, model.shift = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(0.5))
    trainexport.build(model, out, labelled()[:1], optimizer=torch.optim.NAdam(model.parameters()))
    assert_steps_as_on_the_cpu(gpu, out, [labelled()[:1] for _ in range(2)])


def test_a_traced_optimizer_works_on_lists(gpu, out):
    model = small_model(nn.Linear(8, 8), nn.Linear(8, 8))
    build_small(out, model, optimizer=Lion(model.parameters(), 0.01, weight_decay=0.1), skip_nonfinite=True)
    assert_steps_as_on_the_cpu(gpu, out, [labelled() for _ in range(3)])
    launches = run_on_fake_cuda(out, waits_for_host=False).launches  # a fake read would say that the step is skipped
    assert launches["_foreach_sign"] == launches["_foreach_norm"] == 1 and not launches["addcmul"]
    trainer, (x, y) = trainexport.load(out), labelled()
    with as_on_a_gpu(out):
        assert trainer.step(x * torch.nan, y).skipped


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("autocast", [None, "bfloat16"])
@pytest.mark.parametrize("kind", ["causal", "masked", "grouped"])
def test_attention_is_fused(kind, autocast, dropout, gpu, out):
    assert_steps_as_on_the_cpu(
        gpu, out, built(gpu_models.attending(kind, dropout), out, autocast=autocast), 0.04 if autocast else 1e-4
    )
    kernel = "flash" if autocast and kind != "masked" else "efficient"
    launches = run_on_fake_cuda(out).launches
    assert launches[f"_scaled_dot_product_{kernel}_attention_backward"] == 1 and not launches["bmm"]
    older = run_on_fake_cuda(out, capability=(7, 5)).launches
    assert older["_scaled_dot_product_efficient_attention"] == (autocast is None)


def test_an_encoder(gpu, out):
    assert_steps_as_on_the_cpu(gpu, out, built(gpu_models.encoder(), out))
    assert run_on_fake_cuda(out, own_masks=False).launches["bmm"] > 0


class Recomputed(gpu_models.Attending):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_attention_that_is_computed_twice_keeps_one_mask(out):
    model = Classifier(Recomputed("causal", 0.2), nn.Flatten(), nn.Linear(160, 10))
    built((model, gpu_models.attending("causal")[1]), out)
    launches = run_on_fake_cuda(out).launches
    assert not launches["_scaled_dot_product_efficient_attention"] and launches["bmm"] > 6


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_a_stage_hands_attention_from_one_graph_to_the_other(dropout, recompute, out):
    x, tangent = torch.randn(4, 10, 16, requires_grad=True), torch.randn(4, 10, 16)
    trainexport.build_stage(gpu_models.Attending("causal", dropout), out, (x,), optimizer="sgd", recompute=recompute)

    def gradient():
        stage = trainexport.load_stage(out)
        return stage.backward(stage.forward(x)[1], tangent)[0]

    expected = gradient()
    with as_on_a_gpu(out):
        assert_close("the input's gradient", gradient(), expected)
    assert not (dropout and run_on_fake_cuda(out, "backward").launches["_scaled_dot_product_efficient_attention"])
    run_on_fake_cuda(out, "backward")


RECURRENT = {
    "lstm": {"num_layers": 2, "bidirectional": True},
    "projected": {"proj_size": 8, "bias": False},
    "gru": {"kind": nn.GRU, "bidirectional": True},
    "relu": {"kind": nn.RNN, "nonlinearity": "relu"},
    "tanh": {"kind": nn.RNN},
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_call_cudnn(name, gpu, out):
    assert_steps_as_on_the_cpu(gpu, out, built(gpu_models.recurrent(**RECURRENT[name]), out))
    assert run_on_fake_cuda(out).launches["_cudnn_rnn_backward"] >= 1


class Drawing(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).unflatten(1, (2, 2, 2))
        return F.group_norm(F.dropout2d(hidden + F.dropout(hidden, 1.0), 0.3), 2, self.bias[:2]).flatten(
            1
        ) * torch.rand(len(x), 8)


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_other_draws_and_group_norm(autocast, gpu, out):
    build_small(out, nn.Sequential(Drawing(5, 8), nn.Linear(8, 3)), optimizer="sgd", autocast=autocast)
    assert_steps_as_on_the_cpu(gpu, out, [labelled() for _ in range(2)], 0.04 if autocast else 1e-4)
    run_on_fake_cuda(out)


@pytest.mark.parametrize("name", ["format-1/images", "format-2/loop", "format-2/foreign", "format-2/packed"])
def test_paths_objects_and_packed_weights(name, gpu, out):
    data = load_file(GOLDEN / name / "expected.safetensors")
    assert_steps_as_on_the_cpu(
        gpu, shutil.copytree(GOLDEN / name / "artifact", out), list(zip(data["x"], data["y"], strict=True)), 1e-3
    )
    assert run_on_fake_cuda(out).synchronisations <= 1
    assert run_on_fake_cuda(out, waits_for_host=False).synchronisations == 0
    run_on_fake_cuda(out, host_state=frozenset())  # as the native backend falls back


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("rows", [1, 70, 200])
def test_the_loss_in_chunks(rows, device, monkeypatch):
    monkeypatch.setattr(gpu_loss, "CHUNK_BYTES", 1)
    hidden, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in ((rows, 6), (6, 9), (9,))]
    target = torch.randint(9, (rows,)).index_fill(0, torch.arange(1, rows, 3), -100)
    loss = F.cross_entropy(hidden @ weight + bias, target)
    of_hidden, of_weight, of_bias = torch.autograd.grad(loss, leaves)
    with torch.no_grad():
        operands = [each.to(device) for each in (hidden, weight, bias, target)]
        found = gpu_loss.by_rows(*operands, -100, ["hidden", "weight", "transposed", "bias"])
    for own, expected in zip(found, (loss, of_hidden, of_weight, of_weight.t(), of_bias[None]), strict=True):
        assert_close("a result", own, expected)
