"""The examples of build_step learn what they claim to."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def printed(name):
    return subprocess.check_output([sys.executable, Path(__file__).parent.parent / "examples" / name], text=True)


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
