"""What the check of a backend must do for a GPU, seen without one."""

import pytest
import torch
from helpers import build_small, python

from trainexport.artifact.reader import Artifact
from trainexport.backends import registry
from trainexport.backends.fx import lowering
from trainexport.backends.fx.runner import FxRunner
from trainexport.verify import backends
from trainexport.verify.comparison import Mismatch

# The settings last for the process, so each caller gets a fork of a new one.
SETTINGS = """
import os, sys, torch
from torch import backends as b
from trainexport._torch.switches import without_tf32

def read():
    found = [each.fp32_precision for each in (b, b.cudnn, b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul)]
    for older in ("b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32", "torch.get_float32_matmul_precision()"):
        try:
            found.append(eval(older))
        except RuntimeError:
            found.append("mixed")
    return found

for caller in sys.argv[1:]:
    for checks in (False, True):
        if os.fork() == 0:
            exec(caller)
            if checks:
                with without_tf32():
                    assert "tf32" not in read()[2:5] and b.cuda.matmul.allow_tf32 is False, (caller, read())
            now = read()
            b.fp32_precision = "ieee"  # what was inherited must still be
            print(caller, now, read(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
"""
CALLERS = [
    "pass",
    "b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = False",
    "b.cudnn.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cuda.matmul.fp32_precision = 'tf32'; b.cudnn.conv.fp32_precision = 'ieee'",
]


def test_tf32_is_off_and_then_as_the_caller_had_it():
    lines = python(SETTINGS, *CALLERS).splitlines()
    assert len(lines) == 2 * len(CALLERS) and lines[::2] == lines[1::2]


@pytest.mark.parametrize(("device", "expected"), [("cuda:0", (False, False)), ("cpu", (True, True))])
def test_a_backend_on_a_gpu_is_checked_without_tf32_and_with_the_cpus_masks(device, expected, out, monkeypatch):
    seen = set()

    class Watched(FxRunner):
        def entry(self, name):
            own_masks, run = lowering._OWN_MASKS.get(), super().entry(name)
            return lambda *tensors: (
                seen.add((torch.backends.cudnn.conv.fp32_precision == "tf32", own_masks)) or run(*tensors)
            )

    monkeypatch.setattr(registry, "open_runner", lambda backend, artifact, device: Watched(artifact, "cpu"))
    artifact = Artifact(build_small(out))
    backends.check_backend(artifact, backends.open_comparison(artifact, "fx", device), [])
    assert seen == {expected}
    assert torch.backends.cudnn.allow_tf32


def test_a_backend_that_sees_its_state_only_when_it_is_written_is_caught(out, monkeypatch):
    class Forgetful(FxRunner):
        written = {}

        def write(self, key, value):
            super().write(key, value)
            self.written[key] = self.read(key)

        def entry(self, name):
            run = super().entry(name)

            def from_written(*tensors):
                for key, value in self.written.items():
                    self.state[key].copy_(value)
                return run(*tensors)

            return from_written

    monkeypatch.setattr(registry, "open_runner", lambda backend, artifact, device: Forgetful(artifact, device))
    artifact = Artifact(build_small(out))
    with pytest.raises(Mismatch, match="steps in a row"):
        backends.check_backend(artifact, backends.open_comparison(artifact, "fx", "cpu"), [])
