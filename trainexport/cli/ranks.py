"""The other processes of a job that torchrun started, if there are any."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from trainexport.errors import Error, first_line

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_PATIENCE = timedelta(minutes=10)  # for a rank that is alive but silent; a dead one closes its connections


@dataclass(frozen=True)
class Ranks:
    """This process's device and place in the job. Alone, it is rank 0 of 1 and has no group."""

    device: str
    group: "ProcessGroup | None" = None
    rank: int = 0
    count: int = 1

    def total(self, numbers: Sequence[float]) -> list[float]:
        """Each number, summed over the ranks."""
        if self.group is None:
            return list(numbers)
        import torch

        from trainexport.runtime.parallel import explaining_lost_ranks

        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        with explaining_lost_ranks():
            torch.distributed.all_reduce(tensor, group=self.group)
        return tensor.tolist()


@contextlib.contextmanager
def joined(device: str) -> Iterator[Ranks]:
    """Meet the other ranks, if the environment says that there are any, and leave them at the end."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        yield Ranks(device)
        return
    import torch.distributed as dist

    from trainexport._torch.patches import use_gpu
    from trainexport.backends.devices import find_device

    found = find_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if device == "cuda" else device)
    if found.type == "cuda":
        use_gpu(found)
    try:
        dist.init_process_group("nccl" if found.type == "cuda" else "gloo", timeout=_PATIENCE)
    except (RuntimeError, ValueError) as error:
        raise Error(f"WORLD_SIZE is set, but the ranks cannot meet: {first_line(error)}") from error
    try:
        yield Ranks(str(found), dist.group.WORLD, dist.get_rank(), dist.get_world_size())
    except BaseException:
        # NCCL would wait for exchanges that may never end, and the error would go unseen. The process ends anyway.
        if found.type != "cuda":
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
