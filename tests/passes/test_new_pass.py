"""A pass is one file and one entry in a list: docs/contributing/pass.md, followed in a copy of the package."""

import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import python

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/contributing/pass.md").read_text()
RUN_THE_TEST = """
import pytest
assert pytest.main(["-q", "-p", "no:logging", "test_reciprocal_root.py"]) == 0
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.mark.slow
def test_the_guides_pass_is_tested_run_and_logged(tmp_path):
    the_pass, its_test, logged_build = blocks("python")
    new_import, _, before, entry, after = (line[1:] + "\n" for line in blocks("diff")[0].splitlines())
    package = shutil.copytree(ROOT / "trainexport", tmp_path / "trainexport")
    (package / "passes/reciprocal_root.py").write_text(the_pass)
    listing = package / "passes/pipeline.py"
    listing.write_text(new_import + listing.read_text().replace(before + after, before + entry + after))
    (tmp_path / "test_reciprocal_root.py").write_text(its_test)
    path = os.pathsep.join(map(str, [tmp_path, ROOT / "tests"]))
    python(logged_build + RUN_THE_TEST, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert set(blocks("text")[-1].splitlines()) <= set((tmp_path / "passes.log").read_text().splitlines())
    assert "aten.rsqrt.default" in (tmp_path / "artifact/graphs/step.json").read_text()
