"""Gradients in flat buffers, which the ranks average while the backward pass goes on."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainexport.ir.graph import Input

_FIRST_BYTES, _BYTES = 1 << 20, 25 << 20  # a small first bucket starts the exchange early
_ALIGNMENT = 64


def packed(ports: Sequence[Input], device: torch.device, spare: int = 0) -> tuple[Tensor, dict[str, Tensor]]:
    """One buffer of bytes, which starts with ``spare`` of them, and a view of it for each port, by key."""
    starts, end = [], spare
    for port in ports:
        starts.append(end + -end % _ALIGNMENT)
        end = starts[-1] + port.value.bytes({})
    flat, views = torch.zeros(end, dtype=torch.uint8, device=device), {}
    for start, port in zip(starts, ports, strict=True):
        part = flat[start : start + port.value.bytes({})]
        views[port.key] = part.view(getattr(torch, port.value.dtype)).view([int(size) for size in port.value.dims])
    return flat, views


def _grouped(ports: Sequence[Input]) -> list[list[Input]]:
    """Each group has one dtype. They are in the order in which they fill up, and the last is of float32."""
    full: list[list[Input]] = []
    filling: dict[str, list[Input]] = {}
    filled: dict[str, int] = {}
    for port in ports:
        dtype = port.value.dtype
        if filled.get(dtype, 0) >= (_BYTES if full else _FIRST_BYTES):
            full.append(filling.pop(dtype))
            del filled[dtype]
        filling.setdefault(dtype, []).append(port)
        filled[dtype] = filled.get(dtype, 0) + port.value.bytes({})
    last = filling.pop("float32", [])
    return [*full, *filling.values(), last]


class Buckets:
    """``ports`` are the gradients, in the order in which the backward pass gives them.

    Every rank sends the buckets in one order. The last also carries each rank's status, to save a round trip.
    """

    def __init__(self, ports: Sequence[Input], group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._ranks = group, group.size()
        *earlier, last = _grouped(ports)
        self._buckets = []
        for members in earlier:
            flat, views = packed(members, device)
            self._buckets.append((flat.view(getattr(torch, members[0].value.dtype)), views))
        flat, views = packed(last, device, spare=self._ranks * torch.float32.itemsize)
        self._buckets.append((flat.view(torch.float32), views))
        self._statuses = self._buckets[-1][0][: self._ranks]
        self.views = {key: view for _, views in self._buckets for key, view in views.items()}
        self._filled: set[str] = set()
        self._sent: list[dist.Work] = []

    @property
    def has_sent(self) -> bool:
        return bool(self._sent)

    def begin(self) -> None:
        self._filled, self._sent = set(), []

    def _send_next(self) -> None:
        self._sent.append(dist.all_reduce(self._buckets[len(self._sent)][0], group=self._group, async_op=True))

    def add(self, key: str, gradient: Tensor) -> None:
        """Take one gradient, and send each bucket that is then ready, except for the last."""
        if key not in self._filled:
            torch.div(gradient, self._ranks, out=self.views[key])
            self._filled.add(key)
        while len(self._sent) < len(self._buckets) - 1 and self._buckets[len(self._sent)][1].keys() <= self._filled:
            self._send_next()

    def finish(self, gradients: Mapping[str, Tensor] | None, status: int) -> list[int]:
        """Send the rest, which is zeros without ``gradients``, and wait for it all. Returns every rank's status."""
        if gradients is None:
            for flat, _ in self._buckets[len(self._sent) :]:
                flat.zero_()
        else:
            for key in self.views:
                self.add(key, gradients[key])
        self._statuses.zero_()
        self._statuses[self._group.rank()].fill_(status)
        while len(self._sent) < len(self._buckets):
            self._send_next()
        for work in self._sent:
            work.wait()
        self.begin()
        return [round(each) for each in self._statuses.tolist()]
