"""What the surveys of operators, modules and architectures share: the verdicts, and the command line."""

import argparse
import collections
import functools
import multiprocessing
import re
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

import trainexport

MATCHES, REFUSED = "matches", "refused"
# A refusal that only passes on an error from inside torch, or that comes from the check, names no cause.
_UNCLEAR = re.compile(
    r"\b[A-Z]\w*(Error|Exception)\b|does not train as|is not valid|cannot run this model|cannot be checked"
)


@dataclass(frozen=True)
class Outcome:
    """``verdict`` is matches, refused, UNCLEAR, WRONG or CRASHES."""

    verdict: str
    detail: str = ""


def _outcome(build, compare):
    try:
        trainer = build()
    except trainexport.BuildError as error:
        return Outcome("UNCLEAR" if _UNCLEAR.search(str(error)) else REFUSED, str(error))
    except Exception as error:
        return Outcome("CRASHES", repr(error))
    try:
        compare(trainer)
    except trainexport.InputError as error:
        return Outcome(REFUSED, f"A batch: {error}")
    except AssertionError as error:
        return Outcome("WRONG", str(error))
    except Exception as error:
        return Outcome("CRASHES", repr(error))
    return Outcome(MATCHES)


def outcomes(model, compare, **options):
    """What becomes of a model on fx and on ONNX. ``compare`` takes a trainer, and asserts that it follows eager."""
    with tempfile.TemporaryDirectory() as folder:

        def built(backend):
            out = trainexport.build(model, f"{folder}/artifact", onnx=backend == "onnx", **options)
            return trainexport.load(out, backend=backend)

        found = {"onnx": _outcome(lambda: built("onnx"), compare)}
        if found["onnx"].verdict == MATCHES:  # the same artifact serves both
            return {"fx": _outcome(lambda: trainexport.load(f"{folder}/artifact"), compare), **found}
        return {"fx": _outcome(lambda: built("fx"), compare), **found}


def _timed(judge, name):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    start = time.monotonic()
    return name, judge(name), time.monotonic() - start


def falls_short(results, least):
    """What a survey's outcomes, by name and backend, lack. A name starts with its set, as in "modules/nn.GRU"."""
    problems = [
        f"{name} on {backend}: {each.verdict}. {each.detail}"
        for name, found in results.items()
        for backend, each in found.items()
        if each.verdict not in (MATCHES, REFUSED)
    ]
    for (group, backend), counts in _counts(results).items():
        if counts[MATCHES] < least[group][backend] * counts.total():
            problems.append(f"Of the {group}, fewer than {least[group][backend]:.0%} match on {backend}.")
    return problems


def _counts(results):
    counts = collections.defaultdict(collections.Counter)
    for name, found in results.items():
        for backend, each in found.items():
            counts[name.partition("/")[0], backend][each.verdict] += 1
    return counts


def run(names, judge, jobs=2):
    """The outcomes by name and backend, each printed as it comes."""
    results = {}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for name, found, seconds in pool.map(functools.partial(_timed, judge), names):
            results[name] = found
            verdicts = ", ".join(f"{backend} {each.verdict}" for backend, each in found.items())
            detail = next((each.detail for each in found.values() if each.detail), "")
            print(f"{name}: {verdicts or 'eager trains on no sample'} ({seconds:.0f} s). {detail[:600]}", flush=True)
    return results


def main(description, entries, judge, least, **counts):
    """``counts`` has the help for each whole number that ``judge`` takes as an option."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these, as in MODULES/NAME or NAME, or a whole set")
    parser.add_argument("--jobs", type=int, default=2)
    for name, text in counts.items():
        parser.add_argument(f"--{name}", type=int, help=text, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    wanted, jobs = set(options.pop("names")), options.pop("jobs")
    names = [name for name in entries() if not wanted or wanted & {name, *name.split("/")}]
    results = run(names, functools.partial(judge, **options), jobs)
    for (group, backend), found in _counts(results).items():
        listed = ", ".join(f"{count} {verdict}" for verdict, count in found.most_common())
        print(f"{group} on {backend}: of {found.total()}, {listed}")
    sys.exit(1 if falls_short(results, least) else 0)
