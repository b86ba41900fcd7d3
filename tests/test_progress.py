"""A long build shows its stages on a terminal, and nowhere else."""

import sys

import pytest
from helpers import build_small

from trainexport import progress


@pytest.mark.parametrize(("is_terminal", "is_long"), [(True, True), (False, True), (True, False)])
def test_what_a_build_shows(is_terminal, is_long, out, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0 if is_long else 1e9)
    build_small(out)
    lines = [line.split("\r")[-1] for line in capsys.readouterr().err.split("\n")[:-1]]
    if is_terminal and is_long:
        assert [line[:5] for line in lines] == [f"[{number}/5]" for number in range(1, 6)]
        assert "Checking it against eager, trial" in lines[2]
    else:
        assert not lines
