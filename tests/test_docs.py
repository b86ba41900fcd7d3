"""The manual is true: its examples run, its links lead somewhere, and its generated pages are current."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import python

import trainexport

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_tutorial_trains_the_digits(tmp_path):
    printed = python("\n".join(blocks("docs/tutorial.md", "python")), cwd=tmp_path)
    assert "'target' holds values from" in printed
    assert float(re.search(r"accuracy ([\d.]+)%", printed)[1]) > 90


@pytest.mark.slow
def test_the_page_on_loops_runs(tmp_path):
    assert python("\n".join([*blocks("docs/loops.md", "python"), "print(trainer.updates)"]), cwd=tmp_path) == "1\n"


@pytest.mark.slow
def test_the_page_on_models_runs(tmp_path):
    assert python("\n".join(blocks("docs/models.md", "python")), cwd=tmp_path).startswith("tensor(")


@pytest.mark.slow
def test_the_page_on_frozen_models_hands_its_adapter_to_peft(tmp_path):
    check = """
again = peft.PeftModel.from_pretrained(LlamaForCausalLM(base.config), "adapter").state_dict()
print(len(adapter), all(tensor.any() and torch.equal(tensor, again[name]) for name, tensor in adapter.items()))
"""
    assert python("\n".join([*blocks("docs/frozen.md", "python"), check]), cwd=tmp_path) == "4 True\n"


def test_the_walkthrough_quotes_what_its_model_gives(tmp_path):
    page = "docs/contributing/walkthrough.md"
    python(blocks(page, "python")[0], cwd=tmp_path)
    written = "".join(path.read_text() for path in (tmp_path / "passes.log", tmp_path / "artifact/graphs/step.json"))
    lines = {line.strip().rstrip(",") for line in written.splitlines()}
    quoted = [line.strip() for block in blocks(page, "text") for line in block.splitlines() if line.strip()]
    assert len(quoted) > 30 and [line for line in quoted if line.rstrip(",") not in lines] == []


def test_the_api_reference_is_current_and_complete():
    script = runpy.run_path(ROOT / "scripts/api_reference.py")
    assert script["PAGE"].read_text() == script["page"](), "run: python scripts/api_reference.py"
    assert set(trainexport.__all__) <= {name for names in script["SECTIONS"].values() for name in names}


def test_links_lead_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *ROOT.glob("loaders/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken
