"""Frozen matrices that are stored in fewer bits train as the model with the same rounded weights does."""

import copy
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Formula, assert_follows_eager, build_small, cross_entropy, labelled, rows, small_model, twin
from language_models import FREE, Adapted, text
from torch import nn

import trainexport
from cases.oracle import assert_close, assert_trains_as_eager, weights_of
from trainexport._torch import running
from trainexport.artifact.reader import Artifact
from trainexport.passes.ordering import AFTER, recompute_late

STORAGES = ["bfloat16", "int8", "int4"]
pytestmark = pytest.mark.filterwarnings("ignore:.*frozen matrices are stored")


def texts():
    return [text(2, 6), text(3, 9), text(1, 4, ignored=0)]


def assert_rounded(found, exact, storage):
    """Each value is the nearest of evenly spaced levels between its group's least and greatest."""
    if storage == "bfloat16":
        assert torch.equal(found, exact.bfloat16().float())
        return
    group, levels = {"int8": (64, 256), "int4": (32, 16)}[storage]
    for own, given in zip(found.flatten(1).split(group, 1), exact.flatten(1).split(group, 1), strict=True):
        spacing = (given.amax(1) - given.amin(1)) / (levels - 1)
        assert ((own - given).abs().amax(1) <= 0.52 * spacing).all()
        assert all(len(row.unique()) <= levels for row in own[:9])
    assert not torch.equal(found, exact)


@pytest.mark.parametrize("storage", STORAGES)
def test_it_trains_as_eager_on_the_rounded_weights(storage, out):
    model = Adapted()
    exact = copy.deepcopy(model.state_dict())
    trainer = assert_follows_eager(model, out, texts(), frozen=storage, dynamic_shapes=(FREE, FREE))
    assert all(torch.equal(tensor, exact[name]) for name, tensor in model.state_dict().items())
    found, through_torch = weights_of(trainer), trainexport.load(out).state_dict()
    for name in ("table.weight", "head.weight", "up.weight", "down.weight"):
        assert_rounded(found[name], exact[name], storage)
        assert torch.equal(found[name], through_torch[name])
    assert torch.equal(found["up.bias"], exact["up.bias"])
    share = {"bfloat16": 0.52, "int8": 0.48, "int4": 0.28}[storage]  # a row of 40 is filled up to 64
    assert (out / "weights.safetensors").stat().st_size < share * sum(each.nbytes for each in model.parameters())


@pytest.mark.compiled
def test_the_compiling_backends_unpack_and_recompute(out):
    options = {"frozen": "int4", "dynamic_shapes": (FREE, FREE), "memory_budget_mb": 0.96}
    assert_follows_eager(Adapted(), out, [text(4, 40), *texts()], ["native", "onnx"], **options)
    assert AFTER in {node.op for node in recompute_late(Artifact(out).graph("step")).nodes}


def test_the_build_says_how_far_rounding_moved_the_loss(out):
    model, batch = Adapted(), text(2, 6)
    with pytest.warns(trainexport.BuildWarning, match="Rounding them moved") as said:
        trainexport.build(model, out, batch, optimizer="sgd", frozen="int4")
    exact, rounded = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", str(said[-1].message)).groups())
    assert exact == pytest.approx(model(*batch).item(), rel=1e-4) and exact != rounded
    assert rounded == pytest.approx(float(trainexport.load(out).step(*batch).loss), rel=1e-4)


def test_a_model_with_nothing_to_store_small_gets_a_warning_and_the_first_format(out):
    with pytest.warns(trainexport.BuildWarning, match="changed nothing"):
        build_small(out, frozen="int4")
    assert Artifact(out).manifest.version == 1


def test_an_unknown_storage_is_refused(out):
    with pytest.raises(trainexport.BuildError, match="'bfloat16', 'int8' or 'int4', and found 'nf4'"):
        build_small(out, frozen="nf4")


def test_a_weight_may_be_used_in_any_way(out):
    def function(self, hidden):
        images = self.convolution(hidden.repeat(1, 8).view(-1, 4, 4, 4)).flatten(1)
        first, second = self.stack.unbind()
        return (images[:, :8] @ first @ second.t() + self.stack[0, :, 3] * self.stack.norm()).tanh().mean()

    stack = nn.Parameter(torch.randn(2, 8, 7) / 3, requires_grad=False)
    model = Formula(function, convolution=nn.Conv2d(4, 3, 3).requires_grad_(False), stack=stack)
    assert_follows_eager(model, out, rows(3, 5, 1), frozen="int4")
    assert Artifact(out).manifest.packed.keys() == {"stack", "convolution.weight"}


def test_a_weight_that_the_model_writes_is_kept_whole(out):
    def function(self, hidden):
        with torch.no_grad():
            self.follower.lerp_(self.leader, 0.1)
        return (hidden @ self.follower.clone() * (hidden @ self.leader)).mean()

    follower, leader = (nn.Parameter(torch.randn(8, 32), requires_grad=False) for _ in range(2))
    model, before = Formula(function, follower=follower, leader=leader), follower.clone()
    assert_follows_eager(model, out, rows(3, 5, 2), ["fx"], frozen="int4")
    assert Artifact(out).manifest.packed.keys() == {"leader"} and torch.equal(follower, before)


def test_a_program_is_checked_against_its_rounded_reference(out):
    model, batches = Adapted(), [text(2, 6) for _ in range(3)]
    program = torch.export.export(model, batches[0])
    trainexport.build(program, out, reference=model, optimizer="adamw", frozen="int8")
    assert_trains_as_eager(trainexport.load(out), *twin(model), batches)


def test_a_step_of_the_users_own(out):
    model, batches = Adapted(), [text(2, 6), text(3, 6)]
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1)

    def step(ids, labels):
        optimizer.zero_grad()
        (loss := model(ids, labels)).backward()
        optimizer.step()
        return loss

    state = {"model": model, "optimizer": optimizer}
    methods = {"logits": trainexport.Method(model.logits, batches[0][:1])}
    trainexport.build_step(step, out, batches[0], state=state, methods=methods, frozen="int4", onnx=True)
    assert "model.table.weight" in Artifact(out).manifest.packed
    for backend in ("fx", "onnx"):
        trainer = trainexport.load(out, backend=backend)
        trainer.copy_to(state)
        for batch in batches:
            assert_close("the loss", trainer.step(*batch).loss, step(*batch), relative=1e-5)
        assert_close("the logits", trainer.call("logits", batches[1][0]), model.logits(batches[1][0]), relative=1e-5)


def adapted_layer():
    return Formula(
        lambda self, x: self.base(x.repeat(1, 8)).tanh().mean(), base=nn.Linear(64, 32).requires_grad_(False)
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_that_torchao_has_quantised_are_taken_as_they_are(bits, out):
    ao = pytest.importorskip("torchao.quantization")
    model, (batch,) = adapted_layer(), rows(4)
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)) if bits == 4 else ao.Int8WeightOnlyConfig()
    ao.quantize_(model, config, lambda _, name: name == "base")
    theirs = model.base.weight
    trainexport.build(model, out, batch, optimizer="sgd", onnx=True)
    assert model.base.weight is theirs and Artifact(out).manifest.packed["base.weight"].bits == bits
    for backend in ("fx", "onnx"):
        trainer = trainexport.load(out, backend=backend)
        assert_close("the weight", trainer.state_dict()["base.weight"], theirs.dequantize(), relative=1e-6)
        assert_close("the loss", trainer.step(*batch).loss, model(*batch), relative=1e-5)
        with pytest.raises(trainexport.InputError, match=r"torchao has quantised 'base\.weight'.*strict=False"):
            trainer.load_state_dict(model.state_dict())
    trainer.copy_to(model)
    assert model.base.weight is theirs and torch.equal(model.linear.weight, weights_of(trainer)["linear.weight"])


def test_torchaos_quantised_activations_are_refused(out):
    ao = pytest.importorskip("torchao.quantization")
    model = adapted_layer()
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig(), lambda _, name: name == "base")
    with pytest.raises(trainexport.BuildError, match=r"'base\.weight', torchao also changes the layer's input"):
        trainexport.build(model, out, *rows(4), optimizer="sgd")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_onnx_takes_16_bit_weights_and_inputs(dtype, out):
    model = small_model().to(dtype)
    model[0].requires_grad_(False)
    x, y = labelled()
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.5)
    trainexport.build(model, out, (x.to(dtype),), loss="cross_entropy", target=y, optimizer=optimizer, onnx=True)
    trainer, trained = trainexport.load(out, backend="onnx"), copy.deepcopy(model)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := cross_entropy(model, x.to(dtype), y)).backward()
        optimizer.step()
        assert float(trainer.step(x.to(dtype), y).loss) == pytest.approx(loss.item(), rel=2 * torch.finfo(dtype).eps)
    trainer.copy_to(trained)
    assert_close("the weight", trained[2].weight.detach(), model[2].weight, relative=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, None), (torch.float32, "bfloat16")])
@pytest.mark.slow
def test_a_check_that_needs_float64_rounds_neither_side_and_leaves_the_model_as_it_was(dtype, autocast, out):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).to(dtype)
    model, ids = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])), torch.randint(256, (2, 16))
    batch = {"input_ids": ids, "labels": ids}
    trainexport.build(model, out, kwargs=batch, optimizer="adamw", frozen="int4", autocast=autocast)
    assert Artifact(out).manifest.verification.needed_float64
    trainer = trainexport.load(out)
    trainer.copy_to(model)
    with torch.autocast("cpu", enabled=bool(autocast)):
        assert float(trainer.evaluate(**batch).loss) == pytest.approx(model.eval()(**batch).loss.item(), rel=1e-3)


@pytest.mark.parametrize("is_fast", [False, True])
def test_a_bfloat16_model_hears_of_float32_arithmetic_where_that_is_faster(is_fast, out, monkeypatch):
    monkeypatch.setattr(running, "has_fast_bfloat16", lambda: is_fast)
    table = nn.Embedding(70_000, 8).requires_grad_(False)
    model = Formula(lambda self, x, ids: F.mse_loss(x, self.table(ids)), table=table).bfloat16()
    with warnings.catch_warnings(record=True, action="always") as said:
        trainexport.build(model, out, (torch.randn(3, 5).bfloat16(), torch.tensor([4, 9, 2])), optimizer="sgd")
    assert any('model.float() and build with frozen="bfloat16"' in str(each.message) for each in said) != is_fast
