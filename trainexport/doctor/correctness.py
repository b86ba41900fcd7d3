"""The checks that every case gets. Each says what it saw, or raises Failed or Skipped."""

import math

from trainexport._torch import switches
from trainexport.doctor.contender import Contender
from trainexport.doctor.eager import BesideEager
from trainexport.doctor.plan import Failed, Skipped
from trainexport.doctor.repeats import Run, require_same, run_of
from trainexport.errors import InputError
from trainexport.verify.backend_side import computing_as_cpu

_EAGER_STEPS = 5  # enough for a CUDA graph to be recorded and replayed
_NO_SUCH_LABEL = 1_000_000


def follows_eager(contender: Contender) -> str:
    with computing_as_cpu():
        beside = BesideEager(contender)
        for _ in range(_EAGER_STEPS):
            beside.compare_step()
    return f"{_EAGER_STEPS} steps agree; the worst tensor has {beside.worst:.0%} of its allowed error"


def resumes(contender: Contender) -> str:
    path = contender.folder / "resumed.safetensors"

    def resumed_run() -> Run:
        resumed = contender.trainer(seed=1)  # the checkpoint's stream must replace this one
        resumed.load_checkpoint(path)
        if contender.snapshot(resumed) != path.read_bytes():
            raise Failed("a checkpoint that is loaded and saved again is not the same")
        return run_of(contender, resumed)

    with switches.repeatable_convolutions():
        trainer = contender.trainer()
        run_of(contender, trainer)
        trainer.save_checkpoint(path)
        return require_same(contender, run_of(contender, trainer), resumed_run)


def refuses_bad_batch(contender: Contender) -> str:
    trainer = contender.trainer()
    before = run_of(contender, trainer).state
    inputs, labels = contender.case.small.batch(0)
    labels.view(-1)[-1] = _NO_SUCH_LABEL
    try:
        trainer.step(*contender.placed((inputs, labels)))
    except InputError:
        if contender.snapshot(trainer) != before:
            raise Failed("a label that is out of range was refused, but the state has changed") from None
    else:
        raise Failed("a label that is out of range was not refused")
    updates = trainer.updates
    if not math.isfinite(float(trainer.step(*contender.batch(0)).loss)) or trainer.updates != updates + 1:
        raise Failed("training does not go on after a bad batch")
    return "refused with nothing changed, and training goes on"


def synchronises_once(contender: Contender) -> str:
    if contender.device == "cpu":
        raise Skipped("only a GPU is waited for")
    if contender.name == "onnx":
        raise Skipped("torch cannot see those of ONNX Runtime")
    trainer, batch = contender.trainer(), contender.batch(0)
    run_of(contender, trainer)
    if not switches.count_synchronisations(lambda: batch[0].sum().item()):
        raise Failed("torch does not report a synchronisation that is certain, so none can be counted")
    if (count := switches.count_synchronisations(lambda: trainer.step(*batch))) > 1:
        raise Failed(f"a step waits for the GPU {count} times, and should at most once")
    return f"{count} in a step"
