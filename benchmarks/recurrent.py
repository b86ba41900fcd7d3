"""Recurrent models beside eager PyTorch, built from 12 time steps and run at 500: python -m benchmarks.recurrent

Run it on an idle machine. The contenders take turns, and each figure is the median round.
"""

import argparse
import functools
import statistics
import tempfile
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import trainexport
from benchmarks.loops import seconds_each

ROWS, FEATURES, CLASSES = 8, 40, 30


class Recogniser(nn.Module):
    """Two bidirectional layers and CTC."""

    def __init__(self, kind, width, packed):
        super().__init__()
        self.layers, self.packed = kind(FEATURES, width, 2, batch_first=True, bidirectional=True), packed
        self.head = nn.Linear(2 * width, CLASSES)

    def forward(self, x, lengths, labels, label_lengths):
        if self.packed:
            x, _ = pad_packed_sequence(self.layers(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0])
        else:
            x = self.layers(x)[0].transpose(0, 1)
        return F.ctc_loss(self.head(x).log_softmax(2), labels, lengths, label_lengths)


MODELS = {
    "packed LSTM, 32 wide": functools.partial(Recogniser, nn.LSTM, 32, True),
    "packed LSTM, 256 wide": functools.partial(Recogniser, nn.LSTM, 256, True),
    "LSTM, 128 wide": functools.partial(Recogniser, nn.LSTM, 128, False),
    "GRU, 128 wide": functools.partial(Recogniser, nn.GRU, 128, False),
}


def batch(steps):
    """The lengths are spread evenly from half of the steps to all."""
    lengths = torch.linspace(steps // 2, steps, ROWS).long()
    return torch.randn(ROWS, steps, FEATURES), lengths, torch.randint(1, CLASSES, (ROWS, steps // 4)), lengths // 5


def build(model, out, steps, **options):
    """The seconds that it takes."""
    example, started = batch(steps), time.perf_counter()
    axes = [dict.fromkeys(range(min(each.dim(), 2)), torch.export.Dim.DYNAMIC) for each in example]
    trainexport.build(model, out, example, optimizer="adamw", dynamic_shapes=axes, **options)
    return time.perf_counter() - started


def contenders(model, out, backends):
    optimizer, given = torch.optim.AdamW(model.parameters()), batch(500)
    build(model, out, 12, onnx="onnx" in backends, native="native" in backends)

    def eager(*tensors):
        optimizer.zero_grad()
        model(*tensors).backward()
        optimizer.step()

    return {"eager": (eager, given)} | {each: (trainexport.load(out, backend=each).step, given) for each in backends}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--backends", nargs="+", default=["fx", "native", "onnx"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            steps = contenders(MODELS[name](), f"{folder}/step", options.backends)
            rounds = [{each: seconds_each(*call) for each, call in steps.items()} for _ in range(options.rounds + 1)]
            medians = {each: statistics.median(times[each] for times in rounds[1:]) for each in steps}
            for each, seconds in medians.items():
                print(f"{name:24}{each:8}{seconds * 1e3:8.0f} ms{medians['eager'] / seconds:7.2f}x", flush=True)
        for steps in (12, 50, 500):
            print(f"Building from {steps} steps: {build(MODELS[options.models[0]](), f'{folder}/build', steps):.1f} s")


if __name__ == "__main__":
    main()
