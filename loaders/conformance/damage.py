"""Scripts with files that every loader must refuse."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from loaders.conformance.recorder import Recorder


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def with_manifest(artifact, change):
    manifest = json.loads((artifact / "manifest.json").read_text())
    change(manifest)
    (artifact / "manifest.json").write_text(json.dumps(manifest))


def rewritten(name, change):
    return lambda artifact: (artifact / name).write_bytes(change((artifact / name).read_bytes()))


def edited(change):
    return lambda artifact: with_manifest(artifact, change)


def leave_the_folder(manifest):
    model = manifest["onnx"]["models"]["step"]
    manifest["files"]["../step.onnx"], model["file"] = manifest["files"][model["file"]], "../step.onnx"


HUGE = {"role": "optimizer", "dtype": "float32", "shape": [1 << 20, 1 << 20], "stored": False}
ARTIFACTS = {
    "flipped": (rewritten("weights.safetensors", lambda data: flipped(data, -5)), "its checksum is not the manifest's"),
    "short": (rewritten("weights.safetensors", lambda data: data[:100]), "bytes and found 100"),
    "model": (rewritten("onnx/evaluate.onnx", lambda data: flipped(data, 50)), "evaluate.onnx: its checksum"),
    "missing": (lambda artifact: (artifact / "onnx/step.onnx").unlink(), "step.onnx: the file is missing"),
    "unlisted": (lambda artifact: (artifact / "manifest.json").unlink(), "is not an artifact: it has no manifest.json"),
    "half": (rewritten("manifest.json", lambda data: data[:900]), "manifest.json: it is not valid"),
    "foreign": (rewritten("manifest.json", lambda _: b'{"name": "app"}'), "is not a trainexport manifest"),
    "newer": (edited(lambda m: m.update(version=99)), "has format version 99"),
    "outside": (edited(leave_the_folder), "leaves the artifact's folder"),
    "huge": (edited(lambda m: m["state"].update(huge=HUGE)), "more bytes of zeros than the limit"),
    "seedless": (edited(lambda m: m["state"]["random/seed"].update(shape=[2])), "scalar 'random/seed'"),
    "reshaped": (edited(lambda m: m["state"]["4.bias"].update(shape=[2, 2])), "'4.bias' to be float32[2, 2]"),
}


def damaged(folder):
    """Needs the scripts images and loop beside the folder."""
    script, source = Recorder(folder), folder.with_name("images")
    for name, (damage, words) in ARTIFACTS.items():
        damage(shutil.copytree(source / "artifact", folder / name))
        script.refuse("load", artifact=name, seed=0, says=[words])
    windows = shutil.copytree(source / "artifact", folder / "with Windows' line ends")
    rewritten("manifest.json", lambda data: data.replace(b"\n", b"\r\n"))(windows)
    script.do("load", artifact=windows.name, seed=0)

    whole = (source / "saved.safetensors").read_bytes()
    save_file({"4.bias": np.zeros(4, np.float32)}, folder / "plain")
    checkpoints = {
        "altered": (flipped(whole, -5), "does not match its own checksum"),
        "renoted": (whole.replace(b"epoch", b"Epoch"), "does not match its own checksum"),
        "cut": (whole[:-8], "is not a whole safetensors file"),
        "empty": (b"", "is not a whole safetensors file"),
        "future": (whole.replace(rb"version\":1", rb"version\":7"), "has format version 7"),
        "plain": ((folder / "plain").read_bytes(), "is not a checkpoint"),
        "other": ((folder.with_name("loop") / "saved.safetensors").read_bytes(), "a checkpoint of another artifact"),
    }
    for name, (data, words) in checkpoints.items():
        (folder / name).write_bytes(data)
        script.refuse("load_checkpoint", file=name, own=False, says=[words])
    script.save()


def unusable(folder):
    """What a loader on ONNX Runtime alone cannot open. Needs the script first_release beside the folder."""
    script, source = Recorder(folder, lacking=["python"]), folder.with_name("first_release") / "artifact"
    changes = {
        "plain": (lambda m: m.pop("onnx"), "has no ONNX graphs"),
        "stage": (lambda m: m.update(kind="stage"), "is a stage"),
        "unchecked": (lambda m: m["signatures"]["train"].update(constraints=["batch % 2 == 0"]), "`trainexport onnx"),
    }
    for name, (change, words) in changes.items():
        with_manifest(shutil.copytree(source, folder / name), change)
        script.expect_refusal("load", "ArtifactError", [words], artifact=name, seed=0)
    script.save()
