"""LoRA on a language model, beside eager PyTorch in float32: python -m benchmarks.language_model

It downloads the model. Each contender and each build has a process of its own, whose whole peak of resident memory is
measured, with mapped pages counted. For the times use an idle machine: the contenders take turns, a step each.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import trainexport
from benchmarks import from_c
from benchmarks.worker import megabytes

HELD_OUT, RATE = 8, 1e-3  # rows, and AdamW's


def adapted_model(name):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), config).train()
    model.config.use_cache = False
    return model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE)


def write_rows(options):
    """The text is the language reference that ships with Python."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    ids = np.array(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    rows = ids[: len(ids) // options.length * options.length].reshape(-1, 1, options.length)
    np.save(options.keep / "rows.npy", np.random.default_rng(0).permutation(rows))


def build(options, storage):
    import torch

    (model, optimizer), started = adapted_model(options.model), time.perf_counter()
    ids = torch.from_numpy(np.load(options.keep / "rows.npy")[0])
    trainexport.build(
        model,
        options.keep / storage,
        kwargs={"input_ids": ids, "labels": ids},
        dynamic_shapes={name: {1: torch.export.Dim.DYNAMIC} for name in ("input_ids", "labels")},
        optimizer=optimizer,
        frozen=storage,
        memory_budget_mb=options.budget if storage == "int4" else None,
        onnx="onnx" in options.backends,
        native="native" in options.backends,
    )
    return f"Building {storage}: {time.perf_counter() - started:.0f} s, and a peak of {megabytes('VmHWM'):.0f} MB"


def eager_calls(options):
    import torch

    model, optimizer = adapted_model(options.model)

    def loss(ids):
        return model(input_ids=torch.from_numpy(ids), labels=torch.from_numpy(ids)).loss

    def step(ids):
        optimizer.zero_grad()
        (found := loss(ids)).backward()
        optimizer.step()
        return found.detach()

    return step, torch.no_grad()(loss)


def artifact_calls(options, contender):
    storage, backend = contender.split("/")
    trainer = trainexport.load(options.keep / storage, backend=backend)
    return (
        lambda ids: trainer.step(input_ids=ids, labels=ids).loss,
        lambda ids: trainer.evaluate(input_ids=ids, labels=ids).loss,
    )


def serve(options, contender):
    """Answers each line of its input, "step" or "evaluate", with a line of JSON."""
    step, evaluate = eager_calls(options) if contender == "eager" else artifact_calls(options, contender)
    rows, taken = np.load(options.keep / "rows.npy"), 0
    for line in sys.stdin:
        started = time.perf_counter()
        if line.strip() == "step":
            loss, taken = float(step(rows[taken % (len(rows) - HELD_OUT)])), taken + 1
        else:
            loss = statistics.mean(float(evaluate(row)) for row in rows[-HELD_OUT:])
        peak = megabytes("VmHWM")
        answer = {"loss": loss, "seconds": time.perf_counter() - started, "peak": peak}
        print(json.dumps(answer | {"unmapped": peak - megabytes("RssFile")}), flush=True)


def ask(worker, request):
    print(request, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(options):
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--keep", options.keep]
    options.keep.mkdir(parents=True, exist_ok=True)
    write_rows(options)
    for storage in options.storages:
        if not (options.keep / storage).exists():
            subprocess.run([*command, "--build", storage], check=True)
    names = ["eager", *(f"{storage}/{backend}" for storage in options.storages for backend in options.backends)]
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {name: stack.enter_context(subprocess.Popen([*command, "--serve", name], **pipes)) for name in names}
        before = {name: ask(worker, "evaluate") for name, worker in workers.items() if options.held_out}
        if options.from_c:
            rows = np.load(options.keep / "rows.npy")[:-HELD_OUT]
            in_c = from_c.command("serve", options.keep / "int4", [rows, rows])
            workers["int4/from C"] = stack.enter_context(subprocess.Popen(in_c, **pipes))
        rounds = [{name: ask(worker, "step") for name, worker in workers.items()} for _ in range(options.steps)]
        print(f"{'':18}{'peak MB':>9}{'not mapped':>12}{'seconds':>9}{'over eager':>12}{'first loss':>12}")
        for name, last in rounds[-1].items():
            seconds = statistics.median(each[name]["seconds"] for each in rounds[1:])
            ratio = statistics.median(each[name]["seconds"] / each["eager"]["seconds"] for each in rounds[1:])
            memory = f"{last['peak']:9.0f}{last['unmapped']:12.0f}"
            print(f"{name:18}{memory}{seconds:9.2f}{ratio:12.2f}{rounds[0][name]['loss']:12.4f}", flush=True)
        for name, first in before.items():
            after = ask(workers[name], "evaluate")
            print(f"{name}: the held-out loss went from {first['loss']:.3f} to {after['loss']:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--length", type=int, default=256, help="tokens in the one row of a batch")
    parser.add_argument("--budget", type=float, default=80, help="memory_budget_mb of the int4 build")
    parser.add_argument("--storages", nargs="+", default=["int4", "bfloat16"])
    parser.add_argument("--backends", nargs="+", default=["fx", "native", "onnx"])
    parser.add_argument("--from-c", action="store_true", help="also run int4 from C. It needs scripts/setup-loaders")
    parser.add_argument("--steps", type=int, default=8, help="the first of them is not timed")
    parser.add_argument("--held-out", action="store_true", help="also measure a held-out loss, before and after")
    parser.add_argument("--keep", type=Path, help="a folder for the builds, which a later run uses as they are")
    parser.add_argument("--build", help=argparse.SUPPRESS)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", trainexport.BuildWarning)
    if options.build:
        print(build(options, options.build))
    elif options.serve:
        serve(options, options.serve)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            options.keep = options.keep or Path(scratch)
            compare(options)


if __name__ == "__main__":
    main()
