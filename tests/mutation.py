"""Damaging artifacts and checkpoints in ways that get past their checksums. Run it to fuzz: mutation.py PATH COUNT."""

import faulthandler
import hashlib
import json
import random
import resource
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import trainexport
from trainexport.artifact.reader import Artifact
from trainexport.inspection import report, summary, views
from trainexport.ir import printing

ODD = [
    None, True, 0, 1, -1, 3, 2**31, 2**63 - 1, -(2**63), 10**30, 0.5, 1e308, "", "x", "batch", "batch // 0",
    "1e308 * 1e308", "pow(9, 9999)", "9**9**9", "__import__('os')._exit(9)", "a'); raise SystemExit #\n",
    "../../outside", "/outside", "\0", "aten.from_file.default", "aten.as_strided.default", "aten.full.default",
    "aten.t.default", "kernel.assign", "aten..", "trainexport.adam", "bfloat16", "complex128", "bool", "state",
    "gradient", "stage", "\ud800", [], {}, [[]], [0], [2**40] * 3, [0, 2**62, 2**62], ["batch"],
    {"is": "size", "expression": "batch % 0"}, {"is": "value", "name": "x"},
]  # fmt: skip


def places(document):
    for key, child in document.items() if isinstance(document, dict) else enumerate(document):
        yield document, key
        if isinstance(child, dict | list):
            yield from places(child)


def mutate_json(document, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        if not (found := list(places(document))):
            break
        (parent, key), (other, other_key) = rng.choice(found), rng.choice(found)
        alike = [p[k] for p, k in found if k == key and type(p[k]) is type(parent[key])]
        action = rng.randrange(6)
        value = json.loads(json.dumps(rng.choice([ODD, ODD, alike, [other[other_key]], ODD, ODD][action])))
        if action < 4:
            parent[key] = value
        elif action == 4:
            del parent[key]
        elif isinstance(parent, dict):
            parent[str(value)] = parent.pop(key)
        else:
            parent.insert(key, parent[key])
    return document


def mutate_bytes(data, rng):
    at = rng.randrange(min(len(data), rng.choice([8, 2000, len(data)])))
    return data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :], data[at + 3 :], b"[" * 5000 + data[at:]])


def mutate_safetensors(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if "trainexport" in header.get("__metadata__", {}):
        own = json.loads(header["__metadata__"]["trainexport"]) | {"sha256": "0" * 64}
        on_notes = rng.random() < 0.4
        header["__metadata__"]["trainexport"] = json.dumps(mutate_json(own, rng) if on_notes else own)
        header = header if on_notes or rng.random() < 0.2 else mutate_json(header, rng)
        data = data[:end] + (data[end:] if rng.random() < 0.7 else rng.randbytes(len(data) - end))
    else:
        header = mutate_json(header, rng)
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + data[end:]
    return data.replace(b"0" * 64, hashlib.sha256(data).hexdigest().encode(), 1)


def write_sealed(folder, name, data):
    """Write a file of an artifact, and make the manifest agree with it."""
    (folder / name).write_bytes(data)
    if name != "manifest.json":
        manifest = json.loads((folder / "manifest.json").read_bytes())
        manifest["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        (folder / "manifest.json").write_text(json.dumps(manifest))


def look_at(folder, checkpoint=None):
    artifact = Artifact(folder)
    report.write(folder.with_suffix(".html"), "name", summary.summarize(artifact, checkpoint), None)
    for name in ("backward", "update"):
        printing.listing(name, views.view(artifact, name))


def fuzz(original, count, scratch):
    """Returns how often each call passed and was refused. Anything else raises."""
    folder, checkpoint, tally = shutil.copytree(original, scratch / "artifact"), scratch / "checkpoint", Counter()
    trainer = trainexport.load(original)
    trainer.save_checkpoint(checkpoint)
    saved = checkpoint.read_bytes()
    names = (
        ["manifest.json"] * 4
        + ["graphs/step.json"] * 3
        + ["graphs/gradients.json", "graphs/predict.json", "weights.safetensors"]
    )
    for seed in range(count):
        faulthandler.dump_traceback_later(20, exit=True)
        name = (rng := random.Random(seed)).choice(names)
        data = (original / name).read_bytes()
        if rng.random() < 0.1:
            data, damaged = mutate_bytes(data, rng), mutate_bytes(saved, rng)
        else:
            data = (
                json.dumps(mutate_json(json.loads(data), rng)).encode()
                if name.endswith("json")
                else mutate_safetensors(data, rng)
            )
            damaged = mutate_safetensors(saved, rng)
        write_sealed(folder, name, data)
        checkpoint.write_bytes(damaged)
        calls = {
            "load": lambda: trainexport.load(folder).state_dict(),
            "inspect": lambda: look_at(folder),
            "load_checkpoint": lambda: (trainer.load_checkpoint(checkpoint), look_at(folder, checkpoint)),
        }
        for what, call in calls.items():
            try:
                call()
                tally[f"{what} passed"] += 1
            except trainexport.Error:
                tally[f"{what} refused"] += 1
            except BaseException as error:
                error.add_note(f"in {what}, with seed {seed}, which changed {name}")
                raise
        for each in (name, "manifest.json"):
            shutil.copyfile(original / each, folder / each)
    faulthandler.cancel_dump_traceback_later()
    return tally


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(fuzz(Path(sys.argv[1]), int(sys.argv[2]), Path(temporary))))
