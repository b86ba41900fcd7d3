"""Recurrent layers, packed sequences and CTC, at other lengths than the example's."""

import copy
import importlib.util

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import trainexport
from cases.oracle import assert_close, assert_trains_as_eager
from trainexport.artifact.reader import Artifact

FREE = torch.export.Dim.DYNAMIC
BACKENDS = ["fx", "onnx", pytest.param("native", marks=pytest.mark.compiled)]
LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "projected": lambda: nn.LSTM(4, 6, proj_size=3, bias=False, batch_first=True),
    "gru": lambda: nn.GRU(4, 6, 2, batch_first=True, bidirectional=True),
    "tanh": lambda: nn.RNN(4, 6, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu", batch_first=True, bidirectional=True),
}


class Tagger(nn.Module):
    """Its loss reads the output and all of the last state, and its first state is trained."""

    def __init__(self, layer, packed, total_length=False):
        super().__init__()
        self.layer, self.packed, self.total_length = layer, packed, total_length
        count = layer.num_layers * (1 + layer.bidirectional)
        widths = [layer.proj_size or 6, 6] if isinstance(layer, nn.LSTM) else [6]
        self.first = nn.ParameterList(torch.randn(count, 1, width) for width in widths)

    def forward(self, x, lengths):
        first = [each.expand(-1, x.shape[0], -1).contiguous() for each in self.first]
        given = pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False) if self.packed else x
        output, last = self.layer(given, tuple(first) if len(first) > 1 else first[0])
        if self.packed:
            output, _ = pad_packed_sequence(output, True, 0.5, x.shape[1] if self.total_length else None)
        weights = torch.arange(x.shape[0]).cos().view(-1, 1)
        return (output.sin().mean(1) * weights).sum() + sum((each * weights).sin().sum() for each in last)


class Recogniser(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, 2, batch_first=True, bidirectional=True), nn.Linear(16, 7)
        self.loss = nn.CTCLoss(**options)

    def forward(self, x, lengths, labels, label_lengths):
        packed, _ = self.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        output, lengths = pad_packed_sequence(packed)
        return self.loss(self.head(output).log_softmax(2), labels, lengths, label_lengths)


def sequences(rows, steps):
    return torch.randn(rows, steps, 4), torch.randint(max(steps // 2, 1), steps + 1, (rows,))


def utterances(rows, steps, labels):
    return *sequences(rows, steps), torch.randint(1, 7, (rows, labels)), torch.randint(labels + 1, (rows,))


def built(model, out, example, backend="fx", **options):
    axes = [dict.fromkeys(range(min(each.dim(), 2)), FREE) for each in example if isinstance(each, torch.Tensor)]
    options = {"dynamic_shapes": axes, **({backend: True} if backend != "fx" else {}), **options}
    return trainexport.load(trainexport.build(model, out, example, optimizer="sgd", **options), backend=backend)


def follows(trainer, model, batches, **options):
    model = copy.deepcopy(model)
    assert_trains_as_eager(trainer, model, torch.optim.SGD(model.parameters(), lr=1e-3), batches, **options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [pytest.param(n, marks=() if n == "gru" else pytest.mark.slow) for n in LAYERS])
def test_a_layer_takes_any_length(kind, packed, out):
    model = Tagger(LAYERS[kind](), packed, total_length=kind == "gru")
    built(model, out, sequences(3, 6), "onnx")
    batches = [sequences(5, 23), sequences(1, 4), sequences(2, 1)]
    for backend in ("fx", "onnx"):
        follows(trainexport.load(out, backend=backend), model, batches, draws=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_speech_recognition_is_built_from_12_steps_and_trains_at_500(backend, out):
    model = Recogniser()
    trainer = built(model, out, utterances(3, 12, 3), backend)
    follows(trainer, model, [utterances(4, 500, 60), utterances(2, 30, 5), utterances(1, 9, 2)])
    x, lengths, labels, counts = utterances(3, 20, 4)
    before = trainer.state_dict()
    for bad, problem in [
        ((x, lengths * 0, labels, counts), "lengths of packed sequences"),
        ((x, lengths + 20, labels, counts), "lengths of packed sequences"),
        ((x, lengths, labels + 7, counts * 0 + 1), "targets of ctc_loss"),
        ((x, lengths, labels, counts + 5), "target_lengths of ctc_loss"),
    ]:
        with pytest.raises(trainexport.InputError, match=problem):
            trainer.step(*bad)
    assert all((value == trainer.state_dict()[key]).all() for key, value in before.items())


@pytest.mark.compiled
def test_a_plain_lstm_runs_in_the_native_library(out):
    model = Tagger(LAYERS["lstm"](), packed=False)
    follows(built(model, out, sequences(3, 6), "native"), model, [sequences(5, 23), sequences(2, 3)], draws=True)


@pytest.mark.slow
def test_the_graph_does_not_grow_with_the_example(tmp_path):
    counts = []
    for steps in (5, 200):
        built(Tagger(LAYERS["gru"](), packed=False), tmp_path / str(steps), sequences(3, steps), dynamic_shapes=None)
        counts.append(len(Artifact(tmp_path / str(steps)).graph("step").nodes))
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_concatenated_targets_and_impossible_alignments(out):
    def batch(rows, steps):
        counts = torch.randint(1, 4, (rows,))
        counts[0] = steps + 1
        return *sequences(rows, steps), torch.randint(6, (int(counts.sum()),)), counts

    model = Recogniser(blank=6, zero_infinity=True, reduction="sum")
    built(model, out, batch(3, 12), "onnx")
    for backend in ("fx", "onnx"):
        follows(trainexport.load(out, backend=backend), model, [batch(5, 20), batch(2, 8)])


@pytest.mark.slow
def test_a_packed_sequence_may_be_the_input(out):
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 6)

        def forward(self, packed):
            output, last = self.gru(packed)
            return output.data.square().mean() + last.sin().sum()

    def batch(*lengths):
        return (pack_sequence([torch.randn(length, 4) for length in lengths], enforce_sorted=False),)

    model = Last()
    built(model, out, batch(4, 6, 2), "onnx", dynamic_shapes=None)
    for backend in ("fx", "onnx"):
        follows(trainexport.load(out, backend=backend), model, [batch(9, 1, 3, 3, 7), batch(2, 5)])


def test_a_tagger_takes_its_loss_on_the_padded_output(out):
    class Tagger(nn.GRU):
        def forward(self, x, lengths, tags):
            packed, _ = super().forward(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
            return nn.functional.cross_entropy(pad_packed_sequence(packed, batch_first=True)[0].transpose(1, 2), tags)

    def batch(*lengths):
        shape = len(lengths), max(lengths)
        return torch.randn(*shape, 4), torch.tensor(lengths), torch.randint(6, shape)

    model, free = Tagger(4, 6), torch.export.Dim.AUTO
    trainer = built(model, out, batch(7, 3, 4), dynamic_shapes=({0: free, 1: free}, {0: free}, {0: free, 1: free}))
    follows(trainer, model, [batch(5, 9), batch(2, 2, 3, 1)])


@pytest.mark.slow
def test_a_gradient_penalty_goes_through_a_layer(out):
    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 6, batch_first=True)

        def forward(self, x):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                (slope,) = torch.autograd.grad(self.gru(x)[0].sum(), x, create_graph=True)
            return slope.square().sum()

    model = Penalised()
    follows(built(model, out, (torch.randn(3, 3, 4),), dynamic_shapes=None), model, [(torch.randn(5, 3, 4),)])


@pytest.mark.parametrize("kind", ["projected", "gru"])
@pytest.mark.slow
def test_under_autocast(kind, out):
    model, batch = Tagger(LAYERS[kind](), packed=True), sequences(4, 9)
    trainer = built(model, out, sequences(3, 6), autocast="bfloat16")
    assert_close("the loss", trainer.step(*batch).loss.float(), model(*batch), 0.05, 0.05)


@pytest.mark.slow
def test_the_stored_code_runs_by_itself(out):
    model, batch = Recogniser(), utterances(4, 15, 3)
    built(model, out, utterances(3, 12, 3))
    specification = importlib.util.spec_from_file_location("stored", out / "graphs/step.py")
    code = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(code)
    outputs, _ = code.step(code.initial_state(), *batch)
    assert_close("the loss", outputs["loss"]["loss"], model(*batch))
