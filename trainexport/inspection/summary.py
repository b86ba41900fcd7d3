"""What someone who is handed an artifact asks of it. No weights are read, unless there is a checkpoint to compare."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, SupportsFloat

import msgspec
import numpy as np

from trainexport import ops
from trainexport.analysis import costs, memory
from trainexport.artifact import checkpoint as checkpoints
from trainexport.artifact.manifest import (
    ACCUMULATED,
    COUNTER,
    UPDATES,
    Recipe,
    Verification,
    graph_path,
    group_state,
    method_entries,
    signature_name,
)
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.artifact.signature import Dim, TensorType
from trainexport.backends import registry
from trainexport.backends.fx import pipeline as fx_pipeline
from trainexport.errors import InputError, first_line
from trainexport.inspection import views
from trainexport.ir.graph import Graph, Node
from trainexport.ir.pipeline import PassError

_TIMELINE_POINTS = 400


class CallSummary(msgspec.Struct):
    """What an entry point takes and gives."""

    arguments: list[str]
    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    dims: dict[str, Dim]
    constraints: tuple[str, ...]


class Weight(msgspec.Struct):
    """A parameter, a buffer or a variable. ``tied_to`` has its other names."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    trained: bool
    why_untrained: str
    tied_to: list[str]


class Cost(msgspec.Struct):
    """``bytes`` is what the operators read and write."""

    operators: int = 0
    flops: int = 0
    bytes: int = 0


class Memory(msgspec.Struct):
    """An estimate, in bytes. ``timeline`` has the phase and the bytes above the resting state, through one step."""

    resting: int
    peak: int
    timeline: list[tuple[str, int]]


class Availability(msgspec.Struct):
    """Whether a backend can run the artifact on this machine, and if not, why.

    ``fallbacks`` says for each call that it leaves to the fx backend when it does: "always", or "unless" a condition.
    """

    available: bool
    reason: str
    fallbacks: dict[str, str]


class Movement(msgspec.Struct):
    """The norm of a layer's change since the build, and that over the norm of its weights then."""

    distance: float | None
    relative: float | None


class Progress(msgspec.Struct):
    """``step`` counts batches, and ``updates`` the optimizer's steps."""

    step: int
    updates: int
    accumulated: int
    lr: list[float | None]
    notes: dict[str, Any]
    moved: dict[str, Movement]


class Summary(msgspec.Struct):
    """The output of ``trainexport inspect --json``. Costs and memory are for one step at ``dims``."""

    id: str
    kind: str
    format_version: int
    built_with: dict[str, str]
    signatures: dict[str, CallSummary]
    unavailable: dict[str, str]
    parameters: list[Weight]
    buffers: list[Weight]
    recipe: Recipe
    verification: Verification
    warnings: tuple[str, ...]
    backends: dict[str, Availability]
    dims: dict[str, int]
    phases: dict[str, Cost]
    layers: dict[str, Cost]
    operators: dict[str, Cost]
    memory: Memory
    files: dict[str, int]
    checkpoint: Progress | None
    variables: list[Weight]
    paths: dict[str, list[tuple[str, ...]]]


def _call(artifact: Artifact, entry: str) -> CallSummary:
    signature, graph = artifact.manifest.signatures[signature_name(entry)], artifact.graph(entry)
    values = graph.values()
    shown = (port for port in graph.outputs if port.role in ("loss", "output", "metric"))
    outputs = {port.key: TensorType(values[port.value].dtype, values[port.value].dims) for port in shown}
    arguments = [parameter.name for parameter in signature.parameters if not parameter.optional]
    return CallSummary(arguments, signature.tensors, outputs, signature.dims, signature.constraints)


def _weights(artifact: Artifact, role: str) -> list[Weight]:
    found = [
        Weight(key, s.dtype, s.shape, s.size, s.trained, s.why_untrained, [name for name in s.keys if name != key])
        for key, s in artifact.manifest.state.items()
        if s.role == role
    ]
    for key, each in artifact.manifest.packed.items() if role == "parameter" else ():
        why, others = f"frozen, in {each.bits} bits", [name for name in each.keys if name != key]
        found.append(Weight(key, each.dtype, each.shape, math.prod(each.shape), False, why, others))
    return found


def _dims(declared: Mapping[str, Dim], batch_size: int | None, others: Mapping[str, int]) -> dict[str, int]:
    """The example's, where none is asked for. Dimensions that were equal to the first there follow ``batch_size``."""
    found = {name: dim.example for name, dim in declared.items()}
    if batch_size is not None:
        if not found:
            raise InputError("This artifact has static shapes, so it has no other batch size.")
        first = next(iter(found))
        example = found.get("batch", found[first])
        batch_dims = [name for name in found if name.startswith("batch") and found[name] == example]
        found |= dict.fromkeys(batch_dims or [first], batch_size)
    found |= others
    for name, size in found.items():
        if name not in declared or not declared[name].min <= size <= (declared[name].max or size):
            ranges = ", ".join(f"{key} from {dim.min} to {dim.max or 'any'}" for key, dim in declared.items())
            raise InputError(f"This artifact does not take {name} = {size}. It has {ranges or 'static shapes'}.")
    return found


def _totals(graph: Graph, at: costs.Sizes) -> list[dict[str, Cost]]:
    """By phase, by layer and by operator."""
    tables: list[dict[str, Cost]] = [defaultdict(Cost) for _ in range(3)]
    for node in graph.nodes:
        flops, traffic = at.flops(node), at.traffic(node)
        for table, name in zip(tables, (node.phase, node.layer, ops.traits(node.op).name), strict=True):
            cost = table[name]
            cost.operators, cost.flops, cost.bytes = cost.operators + 1, cost.flops + flops, cost.bytes + traffic
    return [dict(table) for table in tables]


def _thinned(nodes: Iterable[Node], levels: list[int]) -> list[tuple[str, int]]:
    """The phase and the level at each node or, if there are many, at the highest of each run of them."""
    points = [(str(node.phase), level) for node, level in zip(nodes, levels, strict=True)]
    stride = math.ceil(len(points) / _TIMELINE_POINTS) or 1
    return [max(points[start : start + stride], key=lambda point: point[1]) for start in range(0, len(points), stride)]


def _finite(number: SupportsFloat) -> float | None:
    return float(number) if math.isfinite(number) else None


def _progress(artifact: Artifact, path: Path) -> Progress:
    manifest = artifact.manifest
    file, header = checkpoints.read(path, manifest, "numpy")
    weights = artifact.weights("numpy")
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for key, state in manifest.state.items():
        if state.role == "parameter" and state.stored and key in file.keys:
            kind = np.complex64 if state.dtype == "complex64" else np.float32
            with np.errstate(all="ignore"):
                before = weights.read(key).astype(kind)
                for n, array in enumerate((file.read(key).astype(kind) - before, before)):
                    squares[key.rpartition(".")[0] or key][n] += float(np.sum(np.abs(array) ** 2, dtype=np.float64))
    moved = {
        layer: Movement(_finite(change**0.5), _finite((change / size) ** 0.5) if size else None)
        for layer, (change, size) in squares.items()
    }
    counts = [int(file.read(key)) if key in file.keys else 0 for key in (COUNTER, UPDATES, ACCUMULATED)]
    rates = [_finite(file.read(group_state(number, "lr"))) for number in range(len(manifest.recipe.groups))]
    return Progress(counts[0], counts[1], counts[2], rates, header.notes, moved)


def summarize(
    artifact: Artifact, checkpoint: StrPath | None = None, batch_size: int | None = None, dims: Mapping[str, int] = {}
) -> Summary:
    """The summary at the example's sizes, but for ``batch_size`` and the dimensions in ``dims``."""
    manifest, entry = artifact.manifest, "forward" if artifact.manifest.kind == "stage" else "step"
    graph = views.view(artifact, "step" if entry == "step" else "joint")
    chosen = _dims(manifest.signatures["train"].dims, batch_size, dims)
    try:
        phases, layers, operators = _totals(graph, costs.Sizes(graph, chosen))
        schedule = fx_pipeline.schedule(graph)
        levels = memory.timeline(schedule, chosen)
    except (ArithmeticError, AssertionError, LookupError, PassError, TypeError, ValueError) as error:
        raise artifact.damaged(graph_path(entry), f"its shapes make no sense ({first_line(error)})") from error
    resting = sum(state.bytes for state in manifest.state.values())
    calls = [name for name in (entry, "evaluate", "predict") if name in manifest.entry_points]
    calls += method_entries(manifest).values()
    paths = {name: [path.conditions for path in listed] for name, listed in manifest.paths.items()}
    backends = {}
    for backend in registry.all_backends():
        why = registry.why_not(backend, manifest)
        backends[backend.name] = Availability(not why, why, backend.fallbacks(manifest, "cpu"))
    return Summary(
        manifest.id, manifest.kind, manifest.version, manifest.built_with,
        {name: _call(artifact, name) for name in calls}, {str(k): why for k, why in manifest.unavailable.items()},
        _weights(artifact, "parameter"), _weights(artifact, "buffer"),
        manifest.recipe, manifest.verification, manifest.warnings,
        backends,
        chosen, phases, layers, operators,
        Memory(resting, resting + max(levels, default=0), _thinned(schedule.nodes(), levels)),
        {name: file.size for name, file in manifest.files.items()},
        None if checkpoint is None else _progress(artifact, Path(checkpoint)),
        _weights(artifact, "variable"), paths,
    )  # fmt: skip


def inspect(path: StrPath, checkpoint: StrPath | None = None, batch_size: int | None = None) -> dict[str, Any]:
    """What ``trainexport inspect --json`` prints, as plain dicts and lists. It does not import torch."""
    return msgspec.json.decode(msgspec.json.encode(summarize(Artifact(path), checkpoint, batch_size)), type=dict)
