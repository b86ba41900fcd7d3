"""What the loaders' tests share. They run in one process, so that each of these is made once."""

import subprocess
import sys

import pytest
from loader_tools import ROOT, TOOLS, build_c, run, serving


@pytest.fixture(scope="session")
def scripts(tmp_path_factory):
    """The folder of the conformance files."""
    folder = tmp_path_factory.mktemp("conformance")
    subprocess.run([sys.executable, "-m", "loaders.conformance", folder], cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    run(sys.executable, ROOT / "examples/digits/demo.py", "--out", folder, "--backend", "onnx")
    return folder


@pytest.fixture(scope="session")
def c_build():
    return build_c("release", f"-DCMAKE_PREFIX_PATH={TOOLS / 'x86_64'}")


@pytest.fixture(scope="session")
def c_prefix(c_build, tmp_path_factory):
    """The C library, installed outside the checkout and then moved."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", c_build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def in_browser(page):
    """`in_browser(script_folder, scratch)` replays a script in a worker, and gives its number of calls."""
    in_worker = """(folder) => new Promise((answer, fail) => {
        const worker = new Worker("test/in-browser.js", { type: "module" });
        worker.onmessage = ({ data }) => answer(data);
        worker.onerror = () => fail(new Error("the worker did not start"));
        worker.postMessage(folder);
    })"""

    def replay(folder, scratch):
        with serving(ROOT / "loaders/js", folder.parent) as url:
            page.goto(url)
            found = page.evaluate(in_worker, f"/data/{folder.name}")
        assert "failure" not in found, found["failure"]
        (scratch / folder.name).mkdir(parents=True, exist_ok=True)
        for name, data in found["saved"].items():
            (scratch / folder.name / name).write_bytes(bytes(data))
        return found["count"]

    return replay
