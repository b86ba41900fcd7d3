import contextlib
import copy
import logging.handlers
import subprocess
import sys

import torch
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager


def small_model(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def labelled(rows=6, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.randn(rows, 5, generator=generator), torch.randint(3, (rows,), generator=generator)


def cross_entropy(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def build_small(out, model=None, **options):
    x, y = labelled(seed=0)
    options = {"optimizer": {"name": "adamw", "lr": 0.01}, **options}
    return trainexport.build(model or small_model(), out, (x,), loss="cross_entropy", target=y, **options)


def twin(model, **options):
    model = copy.deepcopy(model)
    return model, torch.optim.AdamW(model.parameters(), **{"lr": 1e-3, **options})


def snapshot(trainer, folder):
    """Every bit of state that a step could change."""
    trainer.save_checkpoint(folder / "snapshot")
    return (folder / "snapshot").read_bytes()


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(code, *args, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Formula(nn.Module):
    """A linear layer, and a loss that is any function of its output and of the other arguments."""

    def __init__(self, function, **parts):
        super().__init__()
        self.linear, self.function = nn.Linear(5, 8), function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *rest):
        return self.function(self, self.linear(x), *rest)


def assert_follows_eager(model, out, batches, backends=("fx", "onnx"), draws=False, **options):
    """It builds from the first batch, and compares on the others. Returns the last trainer."""
    extras = {backend: True for backend in backends if backend != "fx"}
    trainexport.build(model, out, batches[0], optimizer="sgd", **extras, **options)
    for backend in backends:
        own, trainer = copy.deepcopy(model), trainexport.load(out, backend=backend)
        assert_trains_as_eager(trainer, own, torch.optim.SGD(own.parameters(), lr=1e-3), batches[1:], draws=draws)
    return trainer


def rows(*counts):
    return [(torch.randn(count, 5),) for count in counts]


@contextlib.contextmanager
def records_of(logger):
    """A list that gains each record of the logger with this name."""
    log, handler = logging.getLogger(logger), logging.handlers.BufferingHandler(100)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
