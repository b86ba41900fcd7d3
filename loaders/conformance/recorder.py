"""Writing a script: each call is made on the fx backend, which the build has checked against eager PyTorch."""

import json

from safetensors.numpy import save_file

import trainexport
from loaders.conformance.replay import TOLERANCE, Player, as_array


class Recorder:
    """``lacking`` names the loaders that cannot replay the script. ``save`` writes it."""

    def __init__(self, folder, lacking=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.lacking, self.calls, self.stored = folder, lacking, [], {}
        self.player = Player(folder, folder, "fx")

    def _store(self, tensors):
        keys = {name: str(number) for number, name in enumerate(tensors, len(self.stored))}
        self.stored |= {keys[name]: as_array(tensor).copy() for name, tensor in tensors.items()}
        return keys

    def _add(self, name, tensors, tolerance=TOLERANCE, **options):
        self.calls.append({"call": name, "tensors": self._store(tensors or {}), "tolerance": tolerance, **options})
        return self.calls[-1]

    def do(self, name, tensors=None, **options):
        """Returns the tensors that the call gave."""
        call = self._add(name, tensors, **options)
        found = self.player.play(call, tensors or {})
        call["gives"] = found | ({"tensors": self._store(found["tensors"])} if "tensors" in found else {})
        return found.get("tensors")

    def refuse(self, name, tensors=None, says=None, **options):
        """Every loader must give Python's whole message, or else the parts that ``says`` lists."""
        call = self._add(name, tensors, **options)
        try:
            self.player.play(call, tensors or {})
        except trainexport.Error as error:
            assert all(words in str(error) for words in says or ()), error
            call["refusal"] = {"error": type(error).__name__, "says": says or [str(error)]}
        else:
            raise AssertionError(f"Python does not refuse {call}.")

    def expect_refusal(self, name, error, says, **options):
        """For what Python takes and the other loaders cannot."""
        self._add(name, None, refusal={"error": error, "says": says}, **options)

    def save(self):
        script = {"lacking": self.lacking, "calls": self.calls}
        (self.folder / "script.json").write_text(json.dumps(script, indent=1, allow_nan=False))
        save_file(self.stored, self.folder / "tensors.safetensors")
