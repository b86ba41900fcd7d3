"""Data parallelism on ``torch.distributed``: gradients are averaged during the backward pass, before the update."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trainexport._torch import running
from trainexport.artifact.manifest import SEED
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends import registry
from trainexport.backends.devices import find_device
from trainexport.backends.fx.runner import FxRunner
from trainexport.backends.protocol import Backend, DeviceLike
from trainexport.errors import ArtifactError, Error, InputError, first_line
from trainexport.ir.graph import Graph, Input
from trainexport.runtime import interrupts
from trainexport.runtime.buckets import Buckets, packed
from trainexport.runtime.result import Layout, Result
from trainexport.runtime.session import seed_bits
from trainexport.runtime.trainer import Trainer

_SEED_STRIDE = 0x9E3779B97F4A7C15
_JOINED, _ACTIVE, _FAILED = 0, 1, 2  # a rank's status in a step: out of batches, with gradients, or with a bad batch
_HAS_LOADED = 4  # it is added to the status if the rank has loaded state since the ranks last compared theirs


@contextlib.contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    """Turn the failure of a collective call into one of our errors."""
    try:
        yield
    except RuntimeError as error:
        raise Error(f"Lost contact with another rank ({first_line(error)}). This step changed nothing.") from error


def _in_order_of_making(ports: Sequence[Input], gradients: Graph) -> list[Input]:
    made_at = {value.name: position for position, node in enumerate(gradients.nodes) for value in node.values()}
    order = {port.key: made_at.get(port.value, 0) for port in gradients.outputs if port.role == "gradient"}
    return sorted((port for port in ports if port.role == "gradient"), key=lambda port: order[port.key])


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
        self._device, self._buckets = device, Buckets(_in_order_of_making(ports, self._step.graph), group, device)
        self._buffers, self._pending = packed([port for port in ports if port.role == "pending"], device)
        held = {"pending": self._pending, "fault": {"fault": torch.zeros((), dtype=torch.int64, device=device)}}
        held["gradient"] = self._buckets.views
        self._arguments = [held[port.role][port.key] for port in ports]
        self._layout = _step_layout(self._step.layout, self._update.layout)
        self._unfinished = False  # whether the other ranks may be at another point of a step than this one
        self._is_stepping = False
        self._loads_compared = self._loads
        if isinstance(self._runner, FxRunner):
            self._runner.on_gradient = self._send_early
        if not self._is_everyones(artifact.manifest.id):
            raise ArtifactError(f"The ranks have different artifacts at {artifact.path}. Copy one to all of them.")
        first_seed = torch.tensor(seed_bits(seed), device=device)
        with explaining_lost_ranks():
            dist.broadcast(first_seed, dist.get_global_rank(group, 0), group)
        self._runner.write(SEED, self._own_seed(int(first_seed) if seed is None else seed_bits(seed)))

    def _is_everyones(self, digest: str) -> bool:
        own = int(digest[:15], 16)
        both = torch.tensor([own, -own], device=self._device)  # their maxima cancel only if all ranks have the same
        with explaining_lost_ranks():
            dist.all_reduce(both, dist.ReduceOp.MAX, self._group)
        return not both.sum().item()

    def _require_same_state(self) -> None:
        """Ranks on other disks may have loaded other files of one name. Buffers are the first rank's anyway."""
        digest = hashlib.sha256()
        for key, state in self._manifest.state.items():
            is_loadable = key in self._changing or key in self._replaced
            if is_loadable and state.role in ("parameter", "optimizer", "accumulator"):
                digest.update(self._runner.read(key).reshape(-1).view(torch.uint8).numpy())
        if not self._is_everyones(digest.hexdigest()):
            self._unfinished = False
            raise ArtifactError(
                "The ranks have different weights or optimizer state. Load the same checkpoint or state dict on all of "
                "them. This step changed nothing."
            )
        self._loads_compared = self._loads

    def _send_early(self, key: str, gradient: Tensor) -> None:
        if self._is_stepping:
            with explaining_lost_ranks():
                self._buckets.add(key, gradient)

    def _own_seed(self, saved: int) -> int:
        """Each rank has a random stream of its own. A checkpoint holds the first rank's."""
        return seed_bits(saved + self._group.rank() * _SEED_STRIDE)

    def _begin(self) -> None:
        if self._unfinished or (self._buckets.has_sent and self._group.size() > 1):
            raise Error(
                "An earlier step was cut short while the ranks were exchanging gradients, so they may be out of step. "
                "This rank's state is whole: save a checkpoint, and start the job again from it."
            )
        self._buckets.begin()

    def _exchange(self, results: Sequence[Tensor] | None, status: int) -> list[int]:
        """Average the gradients, share the buffers, and return each rank's status. ``_finish`` must follow."""
        self._unfinished = self._group.size() > 1
        has_loaded = self._loads != self._loads_compared
        with explaining_lost_ranks(), running.kernels_only():
            gradients = None if results is None else self._step.layout.by_role(results, "gradient")
            statuses = self._buckets.finish(gradients, status + _HAS_LOADED * has_loaded)
            if max(statuses) >= _HAS_LOADED:
                self._require_same_state()
            statuses = [each % _HAS_LOADED for each in statuses]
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
            self._begin()
            try:
                self._is_stepping = True
                results = self._step(args, kwargs)
            except InputError:
                self._finish(self._exchange(None, _FAILED))
                raise
            finally:
                self._is_stepping = False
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
                self._begin()
                statuses = self._exchange(None, _JOINED)
                self._finish(statuses)
                if all(status == _JOINED for status in statuses):
                    return

    def save_checkpoint(self, path: StrPath, notes: Mapping[str, object] | None = None) -> None:
        with self._lock:
            first_seed = seed_bits(int(self._runner.read(SEED)) - self._group.rank() * _SEED_STRIDE)
            save = functools.partial(super().save_checkpoint, path, notes)
            interrupts.with_value(self._runner, SEED, first_seed, save)
