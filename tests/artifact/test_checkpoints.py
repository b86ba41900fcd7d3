import copy
import errno
import os
import pickle
import random
import re
import shlex
import signal
import stat
import subprocess
import sys
import threading
import time

import pytest
import torch
from helpers import build_small, labelled, python, small_model, snapshot
from safetensors.torch import load_file

import trainexport
from trainexport import ArtifactError, InputError
from trainexport.artifact import checkpoint

RESUME = """
import sys, torch, trainexport
trainer = trainexport.load(sys.argv[1], seed=99)
print(trainer.load_checkpoint(sys.argv[2]))
for batch in torch.load(sys.argv[3]):
    trainer.step(*batch)
trainer.save_checkpoint(sys.argv[2])
"""


def test_resuming_in_a_new_process_is_bit_identical(small, tmp_path):
    trainer, batches = trainexport.load(small, seed=7), [labelled() for _ in range(12)]
    for batch in batches[:4]:  # one batch into the second accumulation
        trainer.step(*batch)
    trainer.save_checkpoint(tmp_path / "run", {"epoch": 3})
    torch.save(batches[4:], tmp_path / "rest")
    assert python(RESUME, small, tmp_path / "run", tmp_path / "rest") == "{'epoch': 3}\n"
    for batch in batches[4:]:
        trainer.step(*batch)
    assert (tmp_path / "run").read_bytes() == snapshot(trainer, tmp_path)


def test_frozen_weights_are_saved_only_once_they_have_been_replaced(out, tmp_path):
    model = small_model()
    model[0].requires_grad_(False)
    trainer = trainexport.load(build_small(out, model))
    trainer.load_state_dict(model.state_dict())
    trainer.save_checkpoint(tmp_path / "plain")
    assert "0.weight" not in load_file(tmp_path / "plain")
    trainer.load_state_dict(model.state_dict() | {"0.weight": torch.ones(8, 5)})
    trainer.save_checkpoint(tmp_path / "replaced")
    for name, expected in (("plain", model[0].weight), ("replaced", torch.ones(8, 5)), ("plain", model[0].weight)):
        trainer.load_checkpoint(tmp_path / name)
        assert torch.equal(trainer.state_dict()["0.weight"], expected)


def test_a_wrong_checkpoint_is_refused_before_anything_changes(small, out, tmp_path):
    trainer = trainexport.load(small)
    good = snapshot(trainer, tmp_path)
    trainexport.load(build_small(out)).save_checkpoint(tmp_path / "other")
    (tmp_path / "cut").write_bytes(good[:-9])
    (tmp_path / "flipped").write_bytes(good[:-9] + bytes([good[-9] ^ 1]) + good[-8:])
    trainer.step(*labelled())
    before = snapshot(trainer, tmp_path)
    wrong = {"other": "another artifact", "cut": "not a whole", "flipped": "checksum", "absent": "does not exist"}
    for name, message in (wrong | {small / "weights.safetensors": "not a checkpoint"}).items():
        with pytest.raises(ArtifactError, match=message):
            trainer.load_checkpoint(tmp_path / name)
    assert snapshot(trainer, tmp_path) == before
    with pytest.raises(InputError, match="part of an artifact"):
        trainer.save_checkpoint(out / "weights.safetensors")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_hundred_kills_always_leave_a_checkpoint_that_loads(small, tmp_path):
    trainer, path, delays = trainexport.load(small), tmp_path / "run", random.Random(0)
    trainer.save_checkpoint(path, {"saves": 0})
    saves = set()
    for _ in range(100):
        started, announce = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(announce, b".")
                for number in range(1, 10_000):
                    trainer.save_checkpoint(path, {"saves": number})
            finally:
                os._exit(1)
        os.read(started, 1)
        time.sleep(delays.uniform(0, 0.04))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        os.close(started), os.close(announce)
        saves.add(trainer.load_checkpoint(path)["saves"])
    trainer.save_checkpoint(path)
    assert len(saves) > 1 and list(tmp_path.iterdir()) == [path]


FULL_DISK = """
import resource, signal, sys, trainexport
trainer = trainexport.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
try:
    trainer.save_checkpoint(sys.argv[2])
except trainexport.ArtifactError as error:
    print(error)
"""


def test_a_write_that_runs_out_of_room_keeps_the_old_checkpoint(small, tmp_path):
    before = snapshot(trainexport.load(small, seed=3), tmp_path)
    assert "What was there before is unchanged" in python(FULL_DISK, small, tmp_path / "snapshot")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("saved", ["before", "after"])
def test_a_checkpoint_can_be_read_while_a_run_saves_it(saved, small, tmp_path, monkeypatch, cli):
    running, path, opened = trainexport.load(small), tmp_path / "run", checkpoint.TensorFile
    weights, due = {}, []

    def save():
        for _ in range(3):
            running.step(*labelled())
        weights[running.updates] = running.state_dict()
        running.save_checkpoint(path, {"updates": running.updates})

    def open_during_a_save(*args):
        if saved == "before" and due:
            due.pop()()
        file = opened(*args)
        if saved == "after" and due:
            due.pop()()
        return file

    save()
    monkeypatch.setattr(checkpoint, "TensorFile", open_during_a_save)
    reader = trainexport.load(small)
    due += [save, save]
    updates = reader.load_checkpoint(path)["updates"]
    torch.testing.assert_close(reader.state_dict(), weights[updates], rtol=0, atol=0)
    due += [save, save]
    assert trainexport.inspect(small, checkpoint=path)["checkpoint"]["notes"] == {"updates": 5}
    due += [save, save]
    assert cli("weights", small, "--checkpoint", path, "-o", "weights")[0] == 0
    torch.testing.assert_close(load_file("weights"), weights[7], rtol=0, atol=0)


def test_the_advice_for_a_rebuilt_artifact_recovers_the_weights(out, tmp_path, cli):
    model, path = small_model(torch.nn.BatchNorm1d(8)), tmp_path / "my run"
    model[0].requires_grad_(False)
    trainer = trainexport.load(build_small(out, model))
    trainer.load_state_dict(model.state_dict() | {"0.bias": torch.ones(8)})
    trainer.step(*labelled())
    trainer.save_checkpoint(path)
    model[3].requires_grad_(False)
    rebuilt = trainexport.load(build_small(out, model, optimizer="sgd", accumulate=2))
    with pytest.raises(ArtifactError, match="another artifact") as refusal:
        rebuilt.load_checkpoint(path)
    command = shlex.split(re.search("`trainexport (.*)`", str(refusal.value))[1])
    code, text = cli(*(out if word == "ARTIFACT" else word for word in command))
    assert code == 0 and "frozen" in text and "'0.weight'" in text and "'0.bias'" not in text
    rebuilt.load_state_dict(load_file(command[-1]))
    torch.testing.assert_close(rebuilt.state_dict(), trainer.state_dict(), rtol=0, atol=0)


def test_the_weights_of_another_model_are_refused(small, out, tmp_path, cli):
    model = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3))
    trainexport.load(build_small(out, model)).save_checkpoint(tmp_path / "run")
    code, text = cli("weights", small, "--checkpoint", "run", "-o", "weights")
    text = " ".join(text.split())
    assert code != 0 and not (tmp_path / "weights").exists()
    assert "has no '2.bias', '2.weight'" in text and "trains '1.weight'" in text
    assert "'0.bias' is float32[4] in the checkpoint, and float32[8] in the artifact" in text


def refusing(number):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return refuse


def test_saving_needs_no_chmod_and_no_fsync_of_a_folder(out, tmp_path, monkeypatch, cli):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            refusing(errno.EACCES)()

    monkeypatch.setattr(os, "chmod", refusing(errno.EPERM))
    monkeypatch.setattr(os, "fsync", sync_files_only)
    trainer = trainexport.load(build_small(out))
    trainer.step(*labelled())
    trainer.save_checkpoint("run")
    assert cli("weights", out, "--checkpoint", "run", "-o", "weights")[0] == 0
    torch.testing.assert_close(load_file("weights"), trainer.state_dict(), rtol=0, atol=0)

    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL))
    trainer.save_checkpoint("run", {"kept": True})
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(ArtifactError, match="unchanged"):
        trainer.save_checkpoint("run", {"kept": False})
    assert trainer.load_checkpoint("run") == {"kept": True}


def test_a_result_can_be_pickled_and_a_trainer_says_what_to_do(small):
    trainer = trainexport.load(small)
    results = [trainer.step(*labelled()) for _ in range(4)]
    for result in (*results, trainer.flush(), trainer.evaluate(*labelled())):
        twin = pickle.loads(pickle.dumps(result))
        for name in ("loss", "outputs", "grad_norm", "updated", "skipped"):
            torch.testing.assert_close(getattr(twin, name), getattr(result, name), rtol=0, atol=0)
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(InputError, match=r"A Trainer cannot be copied.*save_checkpoint"):
            duplicate(trainer)


def test_a_small_step_leaves_a_new_thread_its_cores(small):
    script = """
import sys, threading, torch, trainexport
trainer, batch = trainexport.load(sys.argv[1]), (torch.randn(6, 5), torch.randint(3, (6,)))
def work():
    trainer.step(*batch)
    print(torch.get_num_threads())
for _ in range(4):
    work()
thread = threading.Thread(target=work)
thread.start()
thread.join()
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    counts = subprocess.check_output([sys.executable, "-c", script, small], env=environment, text=True).split()
    assert counts == [counts[0]] * 5


def test_each_trainer_owns_its_random_stream(small):
    batch, found = labelled(), {}

    def run(name, trainer):
        found[name] = [float(trainer.step(*batch).loss) for _ in range(30)]

    state = torch.get_rng_state()
    run("alone", trainexport.load(small, seed=1))
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(123)
    shared = trainexport.load(small)
    jobs = {"same": trainexport.load(small, seed=1), "other": trainexport.load(small, seed=2), "a": shared, "b": shared}
    threads = [threading.Thread(target=run, args=job) for job in jobs.items()]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert found["alone"] == found["same"] != found["other"]
    assert found["alone"][0] != found["alone"][1]  # the same weights, and a fresh mask
    in_turn = trainexport.load(small)
    assert sorted(found["a"] + found["b"]) == sorted(float(in_turn.step(*batch).loss) for _ in range(60))
