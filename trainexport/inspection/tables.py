"""A summary as titled tables of plain text, which the terminal and the HTML page both show."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from trainexport.artifact.signature import TensorType, constraint_in_words
from trainexport.inspection.summary import Availability, Cost, Summary, Weight
from trainexport.ir.graph import shape_text
from trainexport.ir.printing import plain


@dataclass
class Table:
    """Without ``columns``, each row is a label and its text. ``numeric`` counts the last columns that are numbers."""

    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]
    numeric: int = 0


def _table(title: str, columns: tuple[str, ...], rows: Iterable[Iterable[object]], numeric: int = 0) -> Table:
    return Table(plain(title), columns, [tuple(plain(str(cell)) for cell in row) for row in rows], numeric)


def scaled(number: int, unit: str = "") -> str:
    """The number to three figures, with a prefix such as k or M. What would round to 1000 takes the next prefix."""
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if abs(number) >= 10**power * 9995 // 10000:
            return f"{min(abs(number), 10**300) / 10**power:.3g} {prefix}{unit}"
    return f"{number} {unit}".strip()


def _typed(tensors: Mapping[str, TensorType]) -> str:
    return ", ".join(f"{key}: {tensor.dtype}{shape_text(tensor.shape)}" for key, tensor in tensors.items())


def _dims_text(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in dims.items())


def _overview(summary: Summary) -> Iterator[tuple[str, str]]:
    checked = summary.verification
    total = sum(weight.size for weight in summary.parameters)
    trained = sum(weight.size for weight in summary.parameters if weight.trained)
    yield "kind", f"{summary.kind}, format {summary.format_version}, id {summary.id[:12]}"
    yield "built with", ", ".join(f"{name} {version}" for name, version in summary.built_with.items())
    yield "parameters", f"{total:,}, of which {trained:,} are trained"
    against = "the original model"
    if checked.against == "program":
        against = "the exported program only, not the original model (torch.export drops custom backwards and hooks)"
    settled = " (settled in float64)" if checked.needed_float64 else ""
    sizes = "; ".join(map(_dims_text, checked.sizes))
    yield "checked against", f"{against}, over {checked.steps} steps{settled}" + (f", at {sizes}" if sizes else "")
    yield "eval mode", checked.evaluation
    yield from (("warning", text) for text in summary.warnings)


def _calls(summary: Summary) -> Iterator[tuple[str, str]]:
    for name, call in summary.signatures.items():
        yield name, f"({_typed(call.inputs)}) -> {_typed(call.outputs)}"
    first = next(iter(summary.signatures.values()))
    for name, dim in first.dims.items():
        upper = f"to {dim.max}" if dim.max else "up"
        yield name, f"from {dim.min} {upper}; {dim.example} in the example. {dim.note}".strip()
    rules = dict.fromkeys(constraint_in_words(first.dims, constraint) for constraint in first.constraints)
    yield from (("sizes", rule) for rule in rules)
    yield from ((name, f"unavailable: {why}") for name, why in summary.unavailable.items())


def _recipe(summary: Summary) -> Iterator[tuple[str, object]]:
    recipe = summary.recipe
    yield "loss", "the model's own" if recipe.loss == "model" else recipe.loss
    for number, group in enumerate(recipe.groups):
        options = ", ".join(f"{name}={value}" for name, value in group.options.items() if value not in (None, False))
        schedule = f"; {group.schedule}" if group.schedule else ""
        yield f"group {number}", f"{group.optimizer}({options}) on {len(group.parameters)} tensors{schedule}"
    for name in ("clip_grad_norm", "clip_grad_value", "accumulate", "autocast", "skip_nonfinite", "total_steps"):
        if (value := getattr(recipe, name)) and (name, value) != ("accumulate", 1):
            yield name, value


def _weight(weight: Weight) -> tuple[str, ...]:
    status = "trained" if weight.trained else weight.why_untrained or "not trained"
    tied = f"; tied to {', '.join(weight.tied_to)}" if weight.tied_to else ""
    return weight.name, weight.dtype + shape_text(weight.shape), status + tied, f"{weight.size:,}"


def _costs(title: str, first: str, costs: Mapping[str, Cost], ranked: bool = True) -> Table:
    items = sorted(costs.items(), key=lambda item: -item[1].flops) if ranked else costs.items()
    rows = ((name or "(no layer)", c.operators, scaled(c.flops), scaled(c.bytes, "B")) for name, c in items)
    return _table(title, (first, "operators", "FLOPs", "bytes moved"), rows, 3)


def _figure(number: float | None) -> str:
    return "-" if number is None else f"{number:.3g}"


def _availability(backend: Availability) -> str:
    if backend.reason:
        return f"no: {backend.reason}"
    calls = [name if when == "always" else f"{name} {when}" for name, when in backend.fallbacks.items()]
    return f"yes. These run as on fx: {'; '.join(calls)}" if calls else "yes"


def tables(summary: Summary) -> Iterator[Table]:
    """All the tables of a summary, in the order in which they are shown."""
    at = f" at {_dims_text(summary.dims)}" if summary.dims else ""
    yield _table("Artifact", (), _overview(summary))
    yield _table("Calls", (), _calls(summary))
    yield _table("Recipe", (), _recipe(summary))
    backends = ((name, _availability(each)) for name, each in summary.backends.items())
    yield _table("Backends on this machine", (), backends)
    yield _table("Parameters", ("name", "type", "status", "values"), map(_weight, summary.parameters), 1)
    if summary.variables:
        variables = ((each.name, each.dtype + shape_text(each.shape)) for each in summary.variables)
        yield _table("Python-side state", ("name", "type"), variables)
    if summary.paths:
        paths = ((name, "; ".join(conditions)) for name, listed in summary.paths.items() for conditions in listed)
        yield _table("Paths", ("call", "taken if"), paths)
    yield _costs(f"One step{at}, by phase", "phase", summary.phases, ranked=False)
    yield _costs("By layer", "layer", summary.layers)
    yield _costs("By operator", "operator", summary.operators)
    memory = (("resting", summary.memory.resting), ("peak", summary.memory.peak))
    yield _table(f"Estimated memory{at}", (), ((name, scaled(size, "B")) for name, size in memory))
    yield _table("Files", ("file", "size"), ((name, scaled(size, "B")) for name, size in summary.files.items()), 1)
    if progress := summary.checkpoint:
        rates = ", ".join(map(_figure, progress.lr))
        rows = {"step": progress.step, "updates": progress.updates, "accumulated": progress.accumulated, "lr": rates}
        yield _table("Checkpoint", (), rows.items())
        moved = ((layer, _figure(each.distance), _figure(each.relative)) for layer, each in progress.moved.items())
        yield _table("Movement since the build", ("layer", "distance", "relative to its norm"), moved, 2)
