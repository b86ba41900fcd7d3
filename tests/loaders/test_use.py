"""The loaders as their users meet them: installed, in the READMEs, in the examples, and handing a run on."""

import re
import shutil

import numpy as np
import pytest
from helpers import python
from loader_tools import MARKS, ROOT, blocks, in_c, in_node, run, serving
from safetensors.numpy import load_file

import trainexport
from loaders.conformance.recorder import Recorder

pytestmark = MARKS


def accuracy(digits, checkpoint):
    trainer, data = trainexport.load(digits / "digits"), load_file(digits / "test.safetensors")
    trainer.load_checkpoint(checkpoint)
    return (trainer.predict(data["x"]).argmax(1).numpy() == data["y"]).mean()


def assert_learnt(digits, checkpoint, printed):
    found = accuracy(digits, checkpoint)
    assert found >= 0.97 and f"{found:.1%}" in printed.splitlines()[-1]


@pytest.fixture
def from_the_readme(tmp_path):
    """A folder outside the checkout, with the artifact of the README's first snippet."""
    python(blocks("README.md", "python")[0], cwd=tmp_path)
    return tmp_path


def assert_trained(folder, printed):
    losses = [float(each) for each in re.findall(r"loss (\S+)", printed)]
    trainer = trainexport.load(folder / "artifact")
    trainer.load_checkpoint(folder / "run.safetensors")
    assert losses[-1] < losses[0] / 10 and trainer.updates == len(losses)


def test_the_c_readme_runs_by_pkg_config(c_prefix, from_the_readme):
    (from_the_readme / "main.c").write_text(blocks("loaders/c/README.md", "c")[0])
    command = next(each for each in blocks("loaders/c/README.md", "sh") if "pkg-config --" in each)
    paths = {"PKG_CONFIG_PATH": str(c_prefix / "lib/pkgconfig"), "LD_LIBRARY_PATH": str(c_prefix / "lib")}
    assert_trained(from_the_readme, run("sh", "-ec", command, cwd=from_the_readme, **paths))
    assert (c_prefix / "lib/libtrainexport.so").stat().st_size < 1_000_000
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", c_prefix / "lib/libtrainexport.so").split()
    assert set(exported) == set(re.findall(r"(trainexport_\w+)\(", (c_prefix / "include/trainexport.h").read_text()))


def test_the_c_example_finds_the_package_and_learns_the_digits(c_prefix, digits, tmp_path):
    source = shutil.copytree(ROOT / "examples/c", tmp_path / "source")
    run("cmake", "-S", source, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={c_prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert_learnt(digits, digits / "c.safetensors", run(tmp_path / "build/train", digits))


@pytest.fixture(scope="module")
def installed_example(tmp_path_factory):
    """A copy of the JavaScript example, outside the checkout, with the packed package installed."""
    folder = tmp_path_factory.mktemp("packed") / "example"
    shutil.copytree(ROOT / "examples/javascript", folder, ignore=shutil.ignore_patterns("node_modules"))
    run("npm", "pack", "--pack-destination", folder, cwd=ROOT / "loaders/js")
    run("npm", "install", "--no-audit", "--prefer-offline", *folder.glob("*.tgz"), cwd=folder)
    assert not (folder / "node_modules/trainexport").is_symlink()
    return folder


def test_the_javascript_readme_runs_and_has_the_right_types(installed_example, from_the_readme):
    (from_the_readme / "node_modules").symlink_to(installed_example / "node_modules")
    for name in ("main.mjs", "typed.mts"):
        (from_the_readme / name).write_text(blocks("loaders/js/README.md", "js")[0])
    assert_trained(from_the_readme, run("node", "main.mjs", cwd=from_the_readme))
    with (from_the_readme / "typed.mts").open("a") as file:
        file.write('await load("artifact", { ort: await import("onnxruntime-web"), seed: null });')
    tsc = ROOT / "loaders/js/node_modules/.bin/tsc"
    run(tsc, "--noEmit", "--strict", "--module", "nodenext", "typed.mts", cwd=from_the_readme)


def test_the_node_example_learns_the_digits(installed_example, digits):
    assert_learnt(digits, digits / "node.safetensors", run("node", installed_example / "train.js", digits))


def test_the_page_learns_the_digits_stays_responsive_and_resumes(installed_example, digits, page, tmp_path):
    with serving(installed_example, digits) as url:
        page.goto(url)
        page.click("#train")
        page.wait_for_selector("text=/Training: epoch|Failed/")
        ticks = "async () => { for (let n = 0; n < 20; n++) await new Promise((next) => setTimeout(next)); }"
        page.evaluate(ticks)
        assert page.inner_text("#status").startswith("Training")
        page.reload()
        resumed = page.wait_for_selector("text=/Resumed|Ready|Failed/").inner_text()
        assert 0 < int(re.fullmatch(r"Resumed at step (\d+)\.", resumed)[1]) < 675
        page.click("#train")
        assert page.wait_for_selector("text=/Done|Failed/", timeout=300_000).inner_text() == "Done."
        assert len(page.get_attribute("#training", "points").split()) == 675
        page.screenshot(path=tmp_path / "page.png")
        with page.expect_download() as download:
            page.click("#save")
        assert_learnt(digits, download.value.path(), page.inner_text("#score"))
        page.click("#forget")
        page.wait_for_selector("text=Ready.")
        assert page.inner_text("#score").startswith("Step 0:")


def test_a_run_goes_through_every_loader_and_stays_on_its_curve(c_build, in_browser, digits, tmp_path):
    """Each leg starts from the checkpoint of the one before, and must repeat the losses of an unbroken run."""
    data, steps = load_file(digits / "train.safetensors"), 5
    unbroken, saved = trainexport.load(digits / "digits", seed=11), tmp_path / "saved"
    legs = {
        "c": lambda folder: in_c(c_build, saved, folder),
        "node": lambda folder: in_node("default", saved, folder),
        "browser": lambda folder: in_browser(folder, saved),
    }
    batches = iter([{"x": data["x"][at : at + 32], "target": data["y"][at : at + 32]} for at in range(0, 1400, 32)])
    for _ in range(steps):
        unbroken.step(**next(batches))
    unbroken.save_checkpoint(handed_on := tmp_path / "first")
    for name, replay in legs.items():
        script = Recorder(tmp_path / name)
        shutil.copytree(digits / "digits", script.folder / "artifact")
        shutil.copy(handed_on, script.folder / "before")
        script.do("load", artifact="artifact", seed=0)
        script.do("load_checkpoint", file="before", own=False)
        script.player.trainer = unbroken
        for _ in range(steps):
            script.do("step", next(batches), tolerance=1e-3)
        script.do("save_checkpoint", file="after", notes={})
        script.save()
        assert replay(script.folder) == steps + 3
        handed_on = saved / name / "after"
    last = trainexport.load(digits / "digits")
    last.load_checkpoint(handed_on)
    assert last.updates == 4 * steps
    for batch in [next(batches) for _ in range(steps)]:
        np.testing.assert_allclose(last.step(**batch).loss, unbroken.step(**batch).loss, rtol=1e-3)
