"""Data parallelism on ``torch.distributed``: gradients are averaged between the backward pass and the update."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainexport._torch import running
from trainexport.artifact.manifest import SEED
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends import registry
from trainexport.backends.devices import find_device
from trainexport.backends.protocol import Backend, DeviceLike
from trainexport.errors import ArtifactError, Error, InputError, first_line
from trainexport.ir.graph import Input
from trainexport.runtime import interrupts
from trainexport.runtime.result import Layout, Result
from trainexport.runtime.session import seed_bits
from trainexport.runtime.trainer import Trainer

_BUCKET_BYTES = 25 << 20
_ALIGNMENT = 64
_SEED_STRIDE = 0x9E3779B97F4A7C15
_JOINED, _ACTIVE, _FAILED = 0, 1, 2  # a rank's status in a step: out of batches, with gradients, or with a bad batch


@contextlib.contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    """Turn the failure of a collective call into one of our errors."""
    try:
        yield
    except RuntimeError as error:
        raise Error(f"Lost contact with another rank ({first_line(error)}). This step changed nothing.") from error


def _packed(ports: Sequence[Input], device: torch.device, spare: int = 0) -> tuple[Tensor, dict[str, Tensor]]:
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


class _Buckets:
    """Flat buffers of gradients, one dtype each. The first also carries each rank's status, to save a round trip."""

    def __init__(self, ports: Sequence[Input], ranks: int, device: torch.device) -> None:
        groups: list[tuple[str, list[Input]]] = [("float32", [])]
        filled = 0
        for port in sorted(ports, key=lambda port: (port.value.dtype != "float32", port.value.dtype)):
            if port.value.dtype != groups[-1][0] or filled >= _BUCKET_BYTES:
                groups.append((port.value.dtype, []))
                filled = 0
            groups[-1][1].append(port)
            filled += port.value.bytes({})
        self.buckets: list[tuple[Tensor, dict[str, Tensor]]] = []
        for dtype, group in groups:
            flat, views = _packed(group, device, 0 if self.buckets else ranks * torch.float32.itemsize)
            self.buckets.append((flat.view(getattr(torch, dtype)), views))
        self.statuses = self.buckets[0][0][:ranks]

    def average(self, gradients: Mapping[str, Tensor] | None, status: int, group: dist.ProcessGroup) -> list[int]:
        """Each bucket travels while the next is filled. Returns every rank's status."""
        ranks, works = len(self.statuses), list[dist.Work]()
        self.statuses.zero_()
        for flat, views in self.buckets:
            if gradients is None:
                flat.zero_()
            else:
                for key, view in views.items():
                    torch.div(gradients[key], ranks, out=view)
            if not works:
                self.statuses[group.rank()] = status
            works.append(dist.all_reduce(flat, group=group, async_op=True))
        for work in works:
            work.wait()
        return [round(each) for each in self.statuses.tolist()]


def _step_layout(gradients: Layout, update: Layout) -> Layout:
    """For the outputs of ``gradients``, followed by those of ``update``."""
    offset = sum(map(len, gradients.positions.values()))
    metrics = {key: offset + position for key, position in update.positions.get("metric", {}).items()}
    return Layout({**gradients.positions, "metric": metrics}, gradients.output_tree, writes_state=True)


class ParallelTrainer(Trainer):
    """As in DistributedDataParallel, each rank counts equally, and the first rank's buffers are everyone's."""

    _STEP = "gradients"

    def __init__(
        self, artifact: Artifact, device: DeviceLike, backend: Backend, seed: int | None, group: dist.ProcessGroup
    ) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise InputError(f"Expected a torch.distributed process group, and found a {type(group).__name__}.")
        if backend.framework != "pt":
            on_torch = registry.in_words([each.name for each in registry.all_backends() if each.framework == "pt"])
            raise InputError(f"Data parallelism runs on torch.distributed, so it needs the {on_torch} backend.")
        if artifact.manifest.kind == "loop":
            raise InputError(
                "An artifact from build_step cannot train in a process group: its step may use gradients anywhere, and "
                "ranks could take different paths. Use build, which takes any optimizer."
            )
        super().__init__(artifact, device, backend, seed)
        self._group, self._update, device = group, self._entry("update"), find_device(device)
        ports = self._update.graph.arguments()
        self._buckets = _Buckets([port for port in ports if port.role == "gradient"], group.size(), device)
        self._buffers, self._pending = _packed([port for port in ports if port.role == "pending"], device)
        held = {"pending": self._pending, "fault": {"fault": torch.zeros((), dtype=torch.int64, device=device)}}
        held["gradient"] = {key: view for _, views in self._buckets.buckets for key, view in views.items()}
        self._arguments = [held[port.role][port.key] for port in ports]
        self._layout = _step_layout(self._step.layout, self._update.layout)
        self._unfinished = False  # whether the other ranks may be at another point of a step than this one
        own_id = int(artifact.manifest.id[:15], 16)
        ids = torch.tensor([own_id, -own_id], device=device)  # their maxima cancel only if all ranks have the same
        first_seed = torch.tensor(seed_bits(seed), device=device)
        with explaining_lost_ranks():
            dist.all_reduce(ids, dist.ReduceOp.MAX, group)
            dist.broadcast(first_seed, dist.get_global_rank(group, 0), group)
        self._runner.write(SEED, self._own_seed(int(first_seed) if seed is None else seed_bits(seed)))
        if ids.sum().item():
            raise ArtifactError(f"The ranks have different artifacts at {artifact.path}. Copy one to all of them.")

    def _own_seed(self, saved: int) -> int:
        """Each rank has a random stream of its own. A checkpoint holds the first rank's."""
        return seed_bits(saved + self._group.rank() * _SEED_STRIDE)

    def _exchange(self, results: Sequence[Tensor] | None, status: int) -> list[int]:
        """Average the gradients, share the buffers, and return each rank's status. ``_finish`` must follow."""
        if self._unfinished:
            raise Error(
                "An earlier step was cut short while the ranks were exchanging gradients, so they may be out of step. "
                "This rank's state is whole: save a checkpoint, and start the job again from it."
            )
        self._unfinished = self._group.size() > 1
        with explaining_lost_ranks(), running.kernels_only():
            gradients = None if results is None else self._step.layout.by_role(results, "gradient")
            statuses = self._buckets.average(gradients, status, self._group)
            if self._pending and _ACTIVE in statuses and _FAILED not in statuses:
                if results is not None:
                    for key, tensor in self._step.layout.by_role(results, "pending").items():
                        self._pending[key].copy_(tensor)
                dist.broadcast(self._buffers, dist.get_global_rank(self._group, statuses.index(_ACTIVE)), self._group)
        return statuses

    def _finish(self, statuses: Sequence[int]) -> Sequence[Tensor]:
        """Update, unless a rank has failed or none had a batch. Returns the update's outputs."""
        outputs: Sequence[Tensor] = ()
        try:
            if _ACTIVE in statuses and _FAILED not in statuses:
                outputs = self._update.checked_run(self._arguments)
        except InputError:  # all ranks have the same gradients and state, so all refuse
            self._unfinished = False
            raise
        self._unfinished = False
        return outputs

    def step(self, /, *args: object, **kwargs: object) -> Result:
        with self._lock:
            try:
                results = self._step(args, kwargs)
            except InputError:
                self._finish(self._exchange(None, _FAILED))
                raise
            statuses = self._exchange(results, _ACTIVE)
            metrics = self._finish(statuses)
            if _FAILED in statuses:
                raise InputError(f"Rank {statuses.index(_FAILED)} was given a bad batch. Nothing has changed.")
            gradients = set(self._layout.positions["gradient"].values())
            kept = [None if position in gradients else tensor for position, tensor in enumerate(results)]
            return Result(self._layout, [*kept, *metrics])

    def join(self) -> None:
        with self._lock:
            while True:
                statuses = self._exchange(None, _JOINED)
                self._finish(statuses)
                if all(status == _JOINED for status in statuses):
                    return

    def save_checkpoint(self, path: StrPath, notes: Mapping[str, object] | None = None) -> None:
        with self._lock:
            first_seed = seed_bits(int(self._runner.read(SEED)) - self._group.rank() * _SEED_STRIDE)
            save = functools.partial(super().save_checkpoint, path, notes)
            interrupts.with_value(self._runner, SEED, first_seed, save)
