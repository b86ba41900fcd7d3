"""Other people's optimizers beside eager PyTorch: python -m cases.optimizers [NAME ...]

It needs timm, pytorch_optimizer, lion-pytorch, schedulefree and prodigyopt. Each optimizer goes through `build`, and
trains a small float64 model from its first step until well past the usual warm-ups. Every few steps the trainer's
weights are compared with eager's, and `copy_to` then gives eager the trainer's whole state, so that rounding cannot
add up. The exit status is 1 if any result is wrong, or if fewer than 90% match.
"""

import argparse
import collections
import functools
import inspect
import multiprocessing
import random
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import trainexport

STEPS, WINDOW, WARMUP = 1100, 10, 20
RELATIVE = 1e-3  # of how far a tensor has moved since the last comparison
_NUDGES = 12
_WITHIN_ROUNDING = "matches within its own rounding"
_NOT_COUNTED = ("fails in eager", "random")


def _by_signature(kind, model):
    """The class with its defaults. It gets a warm-up if it has one, and what it cannot do without."""
    declared = inspect.signature(kind.__init__).parameters
    options = {name: WARMUP for name in ("warmup_steps", "warmup") if name in declared and declared[name].default == 0}
    options |= {name: STEPS for name in ("num_iterations", "num_data") if name in declared}
    if "lr" in declared and declared["lr"].default is inspect.Parameter.empty:
        options["lr"] = 1e-3
    if kind.__name__ in ("Muon", "AdaMuon", "AdaGO", "NorMuon"):
        groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == on], "use_muon": on} for on in (1, 0)]
        return kind(groups, **options)
    return kind(model if "model" in declared else model.parameters(), **options)


def _from_timm(name, model):
    from timm.optim import create_optimizer_v2

    return create_optimizer_v2(model, name, lr=1e-3, weight_decay=1e-2)


def makers():
    """For each optimizer's name, a function that makes it for a model."""
    import lion_pytorch
    import prodigyopt
    import pytorch_optimizer
    import schedulefree
    from timm.optim import list_optimizers

    classes = {f"pytorch_optimizer.{name}": kind for name, kind in pytorch_optimizer.optimizer.OPTIMIZERS.items()}
    classes |= {"lion_pytorch.Lion": lion_pytorch.Lion, "prodigyopt.Prodigy": prodigyopt.Prodigy}
    for name in ("AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree"):
        classes[f"schedulefree.{name}"] = getattr(schedulefree, name)
    found = {f"timm.{name}": functools.partial(_from_timm, name) for name in list_optimizers()}
    return found | {name: functools.partial(_by_signature, kind) for name, kind in classes.items()}


def _objects(make):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    optimizer = make(model)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return model, optimizer


@functools.cache
def _batch(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randn(8, 6, generator=generator, dtype=torch.float64), torch.randint(3, (8,), generator=generator)


def _eager_step(model, optimizer, number):
    x, y = _batch(number)
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    model.zero_grad()


def _weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _after_steps(make, seed):
    model, optimizer = _objects(make)
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)
    for number in range(3 * WINDOW):
        _eager_step(model, optimizer, number)
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def _errors(found, expected):
    return {name: float((found[name] - tensor).norm()) for name, tensor in expected.items()}


def _own_spread(make, trainer, start, expected):
    """How far eager lands from itself once its weights move in float32's last bits. In bfloat16 that is far."""
    spreads = []
    for attempt in range(_NUDGES):
        model, optimizer = _objects(make)
        trainer.copy_to(model, optimizer)
        generator = torch.Generator().manual_seed(attempt)
        for parameter in model.parameters():
            parameter.data *= 1 + 1e-6 * torch.randn(parameter.shape, generator=generator)
        for number in range(start, start + WINDOW):
            _eager_step(model, optimizer, number)
        spreads.append(_errors(model.state_dict(), expected))
    return {name: max(spread[name] for spread in spreads) for name in expected}


def _follow(make, out, model, optimizer):
    """The verdict and its details."""
    trainer, earlier, verdict = trainexport.load(out), trainexport.load(out), "matches"
    for start in range(0, STEPS, WINDOW):
        before = _weights(model)
        trainer.save_checkpoint(f"{out}.checkpoint")
        for number in range(start, start + WINDOW):
            _eager_step(model, optimizer, number)
            trainer.step(*_batch(number))
        expected = _weights(model)
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            break  # eager itself has diverged
        allowed = {name: RELATIVE * moved + 1e-12 for name, moved in _errors(before, expected).items()}
        errors = _errors(trainer.state_dict(), expected)
        for mode in ("eval", "train") if hasattr(optimizer, "eval") else ():
            getattr(optimizer, mode)()
            trainer.call(mode)
            errors = {
                name: max(errors[name], each) for name, each in _errors(trainer.state_dict(), _weights(model)).items()
            }
        if not all(errors[name] <= allowed[name] for name in errors):
            earlier.load_checkpoint(f"{out}.checkpoint")
            spread, verdict = _own_spread(make, earlier, start, expected), _WITHIN_ROUNDING
            for name in (name for name in errors if not errors[name] <= allowed[name] + 4 * spread[name]):
                return (
                    "wrong",
                    f"At step {start + WINDOW}, {name} is off by {errors[name]:.3g}; eager by {spread[name]:.3g}.",
                )
        trainer.copy_to(model, optimizer)
    return verdict, ""


def judge(name):
    """The name, the verdict, and the details."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    make = makers()[name]
    try:
        first, second = _after_steps(make, 1), _after_steps(make, 2)
    except Exception as error:  # it needs a closure, a Hessian, a GPU or another package
        return name, "fails in eager", f"{type(error).__name__}: {error}"
    if not first.isfinite().all():
        return name, "fails in eager", "its weights are not finite"
    if not torch.equal(first, second):
        return name, "random", ""
    model, optimizer = _objects(make)
    modes = ("eval", "train") if hasattr(optimizer, "eval") else ()
    methods = {mode: trainexport.Method(getattr(optimizer, mode)) for mode in modes}
    x, y = _batch(0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            out = trainexport.build(
                model, f"{folder}/a", (x,), loss="cross_entropy", target=y, optimizer=optimizer, methods=methods
            )
            return name, *_follow(make, out, model, optimizer)
        except trainexport.Error as error:
            return name, "refused", str(error)
        except Exception as error:
            return name, "wrong", f"It crashes with {error!r}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the optimizers whose names end with one of these")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    names = [name for name in makers() if not options.names or name.endswith(tuple(options.names))]
    counts = collections.defaultdict(collections.Counter)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, verdict, details in pool.map(judge, names):
            print(f"{name}: {verdict}. {details[:500]}".strip(), flush=True)
            counts[name.partition(".")[0]][verdict] += 1
    total = sum(counts.values(), collections.Counter())
    for package, own in (*sorted(counts.items()), ("all", total)):
        print(f"{package}: " + ", ".join(f"{count} {verdict}" for verdict, count in sorted(own.items())))
    counted = total.total() - sum(total[verdict] for verdict in _NOT_COUNTED)
    sys.exit(1 if total["wrong"] or total["matches"] + total[_WITHIN_ROUNDING] < 0.9 * counted else 0)


if __name__ == "__main__":
    main()
