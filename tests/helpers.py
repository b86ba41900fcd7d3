import copy
import subprocess
import sys

import torch
from torch import nn

import trainexport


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
