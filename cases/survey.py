"""What becomes of each hard model. ``python -m cases.survey`` prints the table of docs/hard-models.md."""

import itertools
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

import trainexport
from cases.hard_models import CASES, DYNAMIC
from cases.oracle import assert_trains_as_eager

DRAWS = {"checkpoint_dropout", "lstm_dropout", "gru_dropout", "transformer_dropout", "dropout", "rrelu"}
ROUNDED = {"autocast_region", "autocast_with_no_grad", "no_grad_with_autocast"}
ROUTES = ("module", "program", "reference", "onnx")
STEPS = 10


@dataclass
class Outcome:
    """``verdict`` is matches, refused, refused a batch, warned, not exported or WRONG."""

    verdict: str
    detail: str = ""


def fresh(name):
    torch.manual_seed(0)
    model, make_batch = CASES[name]()
    return model, make_batch, torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)


def batches(name, make_batch):
    if name in DYNAMIC:
        sizes = sorted(itertools.islice(itertools.cycle(DYNAMIC[name][1]), STEPS), key=lambda n: n == 1)
        return [make_batch(seed, n=size) for seed, size in enumerate(sizes)]
    return [make_batch(seed) for seed in range(STEPS)]


def build(name, route, out):
    """Returns the build's warnings."""
    model, make_batch, optimizer = fresh(name)
    arguments = {"source": model, "args": make_batch(0), "onnx": route == "onnx"}
    if route in ("program", "reference"):
        shapes = [{DYNAMIC[name][0]: torch.export.Dim.AUTO}] * 2 if name in DYNAMIC else None
        try:
            arguments = {"source": torch.export.export(fresh(name)[0], make_batch(0), dynamic_shapes=shapes)}
        except Exception as error:
            raise NotImplementedError(type(error).__name__) from error
        arguments |= {"reference": model} if route == "reference" else {}
        optimizer = {"name": "adamw", "lr": 1e-2, "weight_decay": 0.1}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", trainexport.BuildWarning)
        trainexport.build(out=out, optimizer=optimizer, **arguments)
    return [str(each.message) for each in caught if each.category is trainexport.BuildWarning]


def outcome(name, route, out, device="cpu"):
    try:
        warned = build(name, route, out)
    except NotImplementedError as error:
        return Outcome("not exported", str(error))
    except trainexport.BuildError as error:
        return Outcome("refused", str(error))
    model, make_batch, optimizer = fresh(name)
    trainer = trainexport.load(out, device, "onnx" if route == "onnx" else "fx")
    # Another runtime rounds bfloat16 elsewhere than torch does.
    rounding = {"relative": 0.05} if route == "onnx" and name in ROUNDED else {}
    try:
        assert_trains_as_eager(trainer, model, optimizer, batches(name, make_batch), draws=name in DRAWS, **rounding)
    except trainexport.InputError as error:
        return Outcome("refused a batch", str(error))
    except AssertionError as error:
        told = [text for text in warned if "may not be the model's" in text or "No gradient reaches" in text]
        return Outcome("warned", told[0]) if told and route == "program" else Outcome("WRONG", str(error))
    return Outcome("matches")


def documented():
    """Each model's verdict by each route, as docs/hard-models.md has them."""
    page = (Path(__file__).parent.parent / "docs/hard-models.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| `")]
    return {row[0].strip("`"): dict(zip(ROUTES, row[-len(ROUTES) :], strict=True)) for row in rows}


def _row(name):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [outcome(name, route, Path(folder, route)).verdict for route in ROUTES]


def main():
    with ProcessPoolExecutor() as pool:
        rows = dict(zip(CASES, pool.map(_row, CASES), strict=True))
    print("| Model | What it does | Module | Program | Program and `reference=` | Module, on ONNX |")
    print("|---|---|---|---|---|---|")
    counts = (str(column.count("matches")) for column in zip(*rows.values(), strict=True))
    print(f"| **Matching, of {len(rows)}** | | {' | '.join(counts)} |")
    for name, verdicts in rows.items():
        print(f"| `{name}` | {CASES[name].__doc__.replace('``', '`').rstrip('.')} | {' | '.join(verdicts)} |")


if __name__ == "__main__":
    main()
