"""Two ranks on loopback, one thread each, beside eager DistributedDataParallel: python -m benchmarks.parallel"""

import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import trainexport
from cases.workloads import WORKLOADS

_ROUNDS, _STEPS = 9, {"mlp": 50, "cnn": 4, "gpt": 3}


def rank_main(rank, name, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model, make_batch = WORKLOADS[name]()
    trainer = trainexport.load(f"{folder}/artifact", process_group=dist.group.WORLD)
    model.load_state_dict(trainer.state_dict())
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    batch = make_batch()

    def eager():
        optimizer.zero_grad()
        (loss := wrapped(*batch)).backward()
        optimizer.step()
        return loss.detach()

    def timed(step):
        dist.barrier()
        started = time.perf_counter()
        for _ in range(_STEPS[name]):
            step()
        return (time.perf_counter() - started) / _STEPS[name]

    for _ in range(3):
        torch.testing.assert_close(trainer.step(*batch).loss, eager(), rtol=5e-3, atol=0)
    rounds = [(timed(eager), timed(lambda: trainer.step(*batch))) for _ in range(_ROUNDS)]
    if rank == 0:
        theirs, ours = (statistics.median(column) * 1e3 for column in zip(*rounds, strict=True))
        print(f"{name}: DDP {theirs:.1f} ms, fx {ours:.1f} ms, {statistics.median(a / b for a, b in rounds):.2f}x")
    dist.destroy_process_group()


def main():
    for name in _STEPS:
        model, make_batch = WORKLOADS[name]()
        with tempfile.TemporaryDirectory() as folder:
            trainexport.build(model, f"{folder}/artifact", make_batch(), optimizer="adamw")
            torch.multiprocessing.spawn(rank_main, (name, folder), nprocs=2)


if __name__ == "__main__":
    main()
