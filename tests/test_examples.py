"""The examples learn what they claim to."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parent.parent / "examples"
WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0])"


def printed(name, *arguments, python=()):
    return subprocess.check_output([sys.executable, *python, EXAMPLES / name, *arguments], text=True)


def test_the_gan_draws_every_digit():
    text = printed("gan_digits.py")
    assert float(re.search(r"rarest digit in ([\d.]+)%", text)[1]) > 3
    assert float(re.search(r"is ([\d.]+) away", text)[1]) < 1.6


def test_the_agent_solves_cartpole():
    assert printed("cartpole.py").endswith("Solved.\n")


def test_the_lightning_module_learns_the_digits_and_gets_its_state_back():
    text = printed("lightning_module.py")
    in_artifact, in_module = re.findall(r"accuracy ([\d.]+)%", text)
    assert in_artifact == in_module and float(in_artifact) > 95
    assert "learning rate 0.00125" in text


def test_the_chat_model_learns_its_answers_without_torch(tmp_path):
    printed("chat/build.py", "--out", tmp_path)
    before, after = printed("chat/train.py", "--out", tmp_path, python=("-c", WITHOUT_TORCH)).split("After:")
    for fact in ("Marigold", "watering can", "Tuesday evening", "one sugar"):
        assert fact in after and fact not in before
