"""From process start to the first finished step of `mlp`, beside a bare `import torch`: python -m benchmarks.startup"""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time

import trainexport
from cases.workloads import mlp

_ROUNDS = 15
_STEP = """
import numpy, trainexport
trainer = trainexport.load({path!r}, backend={backend!r})
float(trainer.step(numpy.ones((32, 784), "float32"), numpy.zeros(32, "int64")).loss)
"""


def seconds(code):
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", f"{code}\nprint(flush=True)"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline(), "the process failed"
        return time.perf_counter() - started


def main():
    compileall.compile_dir(trainexport.__path__[0], quiet=1)  # as pip does on installing it
    model, make_batch = mlp()
    with tempfile.TemporaryDirectory() as path:
        trainexport.build(model, path, make_batch(), optimizer="adamw", native=True, onnx=True)
        programs = {"import torch": "import torch"} | {
            b: _STEP.format(path=path, backend=b) for b in ("fx", "native", "onnx")
        }
        rounds = [{name: seconds(code) for name, code in programs.items()} for _ in range(_ROUNDS)]
    for name in programs:
        ratio = statistics.median(each[name] / each["import torch"] for each in rounds)
        print(f"{name}: {statistics.median(each[name] for each in rounds):.2f} s, {ratio:.2f} times `import torch`")


if __name__ == "__main__":
    main()
