"""Building and starting the loaders, with what scripts/setup-loaders has installed."""

import contextlib
import os
import re
import runpy
import subprocess
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / "build/tools"
MARKS = [pytest.mark.loaders, pytest.mark.xdist_group("loaders")]


def run(*command, cwd=None, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done.stdout


def build_c(name, *options):
    folder = ROOT / "build" / name
    run("cmake", "-S", ROOT / "loaders/c", "-B", folder, "-DTRAINEXPORT_TESTS=ON", *options)
    run("cmake", "--build", folder, "--parallel", "2")
    return folder


def in_c(build, scratch, *folders, emulator=()):
    return int(run(*emulator, build / "replay", scratch, *folders))


def in_node(runtime, scratch, *folders):
    return int(run("node", ROOT / "loaders/js/test/in-node.js", runtime, scratch, *folders))


@contextlib.contextmanager
def serving(site, data):
    """The example's own server, on loopback."""
    with runpy.run_path(ROOT / "examples/javascript/serve.py")["server"](data, 0, site) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
