"""Making a script's calls on Python's trainer. The writer records what they give, and the replay compares it."""

import json

import numpy as np
from safetensors.numpy import load_file

import trainexport
from trainexport.artifact.tensors import numpy_dtype

TOLERANCE = 1e-4  # of a tensor's largest magnitude


def as_array(tensor):
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(numpy_dtype("bfloat16"))
    return np.asarray(tensor)


def flattened(outputs):
    if isinstance(outputs, dict | tuple):
        parts = outputs.values() if isinstance(outputs, dict) else outputs
        return [tensor for part in parts for tensor in flattened(part)]
    return [outputs] if hasattr(outputs, "shape") else []


def numbered(outputs):
    return {"tensors": {str(position): tensor for position, tensor in enumerate(flattened(outputs))}}


def described(result):
    if result is None:
        return {"updated": False}
    numbers = {name: getattr(result, name) for name in ("loss", "grad_norm")}
    finite = {
        name: float(each) if each is not None and np.isfinite(float(each)) else None for name, each in numbers.items()
    }
    return finite | {"updated": result.updated, "skipped": result.skipped} | numbered(result.outputs)


class Player:
    """``folder`` is the script's, and ``scratch`` gets the checkpoints that it saves."""

    def __init__(self, folder, scratch, backend):
        self.folder, self.scratch, self.backend, self.trainer = folder, scratch, backend, None

    def play(self, call, tensors):
        trainer = self.trainer
        match call["call"]:
            case "load":
                path = self.folder / call["artifact"]
                self.trainer = trainexport.load(path, backend=self.backend, seed=call["seed"])
            case "step" | "evaluate":
                return described(getattr(trainer, call["call"])(**tensors))
            case "flush":
                return described(trainer.flush())
            case "predict":
                return numbered(trainer.predict(**tensors))
            case "call":
                return numbered(trainer.call(call["method"], **tensors))
            case "gradients":
                return {"tensors": trainer.gradients(**tensors)}
            case "progress":
                return {"updates": trainer.updates, "lr": np.atleast_1d(trainer.lr).tolist()}
            case "set_lr":
                trainer.lr = call["lr"][0] if len(call["lr"]) == 1 else call["lr"]
            case "reset_optimizer":
                trainer.reset_optimizer()
            case "state_dict":
                return {"tensors": trainer.state_dict(call["trainable"])}
            case "load_state_dict":
                trainer.load_state_dict(tensors, call["strict"])
            case "save_checkpoint":
                trainer.save_checkpoint(self.scratch / call["file"], call["notes"])
            case "load_checkpoint":
                return {"notes": trainer.load_checkpoint((self.scratch if call["own"] else self.folder) / call["file"])}
            case unknown:
                raise ValueError(f"There is no call {unknown!r}.")
        return {}

    def snapshot(self):
        if self.trainer is None:
            return b""
        self.trainer.save_checkpoint(self.scratch / "snapshot")
        return (self.scratch / "snapshot").read_bytes()


def assert_close(found, expected, tolerance):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = found.astype(np.complex128), expected.astype(np.complex128)
    assert np.abs(found - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)


def compare(found, expected, stored, tolerance):
    for name, value in expected.items():
        if name == "tensors":
            assert found[name].keys() == value.keys()
            for key in value:
                assert_close(found[name][key], stored[value[key]], tolerance)
        elif name == "lr" or isinstance(value, float):
            assert_close(found[name], value, tolerance)
        else:
            assert found[name] == value


def replay(folder, scratch, backend):
    """Returns the number of calls that it made."""
    calls, player = json.loads((folder / "script.json").read_text())["calls"], Player(folder, scratch, backend)
    numpy_dtype("bfloat16")
    stored = load_file(folder / "tensors.safetensors")
    for number, call in enumerate(calls):
        tensors = {name: stored[key] for name, key in call["tensors"].items()}
        before, refusal = player.snapshot() if "refusal" in call else None, call.get("refusal")
        try:
            try:
                compare(player.play(call, tensors), call.get("gives", {}), stored, call["tolerance"])
                assert not refusal, "it was not refused"
            except trainexport.Error as error:
                assert refusal and type(error).__name__ == refusal["error"], error
                assert all(words in str(error) for words in refusal["says"]), error
                assert player.snapshot() == before
        except AssertionError as failure:
            failure.add_note(f"In call {number} of {folder.name}: {call}")
            raise
    return len(calls)
