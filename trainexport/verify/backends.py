"""Checking one backend of a finished artifact against its stored graphs. This needs no model."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from trainexport.artifact import checkpoint
from trainexport.artifact.manifest import method_entries, signature_name
from trainexport.artifact.reader import Artifact
from trainexport.artifact.signature import example_dims
from trainexport.artifact.tensors import numpy_dtype
from trainexport.backends import registry
from trainexport.runtime.inputs import dimensions
from trainexport.verify import batches, trials
from trainexport.verify.backend_side import BackendSide
from trainexport.verify.batches import Rows, TrialBatch
from trainexport.verify.comparison import Comparison
from trainexport.verify.sides import Dims, Refused, Side, StateArrays, Subject, with_role
from trainexport.verify.whole import WholeComparison, check_listed_paths, check_whole


def _subject(artifact: Artifact) -> Subject:
    """What the check needs to know of an artifact, starting from its initial state."""
    manifest, weights, state = artifact.manifest, artifact.weights("numpy"), {}
    for key in checkpoint.changing_keys(manifest):
        each = manifest.state[key]
        state[key] = weights.read(key) if each.stored else np.zeros(each.shape, numpy_dtype(each.dtype))
    graphs = {str(entry): artifact.graph(entry) for entry in manifest.entry_points}
    trained = tuple(key for key, each in manifest.state.items() if each.trained)
    groups, accumulate = len(manifest.recipe.groups), manifest.recipe.accumulate
    return Subject(graphs, manifest.signatures["train"], state, trained, groups, accumulate)


def _reference(artifact: Artifact, subject: Subject) -> Side:
    """The stored graphs. Without torch, another device can still be compared with a backend on the CPU."""
    if find_spec("torch") is None:
        return BackendSide(artifact, registry.first_usable(artifact), "cpu")
    from trainexport.backends.graphs import runnable_graph
    from trainexport.execution.weights import mapped_tensor
    from trainexport.verify.graph_side import GraphSide

    subject = replace(subject, graphs={entry: runnable_graph(artifact, entry) for entry in subject.graphs})
    weights = artifact.weights("pt")
    return GraphSide(subject, {key: mapped_tensor(weights, key) for key in weights.keys if key not in subject.state})


def open_comparison(artifact: Artifact, backend: str, device: str) -> Comparison:
    """A backend on a device, beside the stored graphs on the CPU."""
    subject = _subject(artifact)
    kind = WholeComparison if artifact.manifest.kind == "loop" else Comparison
    return kind(subject, BackendSide(artifact, registry.find(backend), device), _reference(artifact, subject))


def _as_batch(comparison: Comparison, rows: Rows, entry: str = "step") -> TrialBatch:
    """The rows as they are or, if the tested side has no code for that size, at the size of the build's example."""
    subject, signature = comparison.subject, comparison.subject.signature
    own = dimensions(signature, [rows[key].shape for key in signature.tensors])
    for dims in (own, example_dims(signature)):
        if comparison.tested.runs(entry, dims):
            return batches.resampled(subject, rows, dims)
    raise Refused("it covers neither this size of batch nor the example's")


def _made_up(comparison: Comparison, entry: str, state: StateArrays) -> Rows:
    """Rows on which the reference gives finite gradients, for an artifact whose example is no longer at hand."""
    subject = comparison.subject

    def suits(rows: Rows) -> bool:
        try:
            results = comparison.reference_results(
                entry, state, _as_batch(comparison, rows, "step" if entry == "gradients" else entry)
            )
        except Refused:
            return False
        return all(np.isfinite(gradient).all() for gradient in with_role(results, "gradient").values())

    if (rows := batches.made_up(subject, suits)) is None:
        raise Refused("no made-up batch suits the model. Add the backend at build time, where the example is at hand")
    return rows


def _check_size_one(comparison: Comparison, entry: str, state: StateArrays, rows: Rows) -> list[tuple[str, Dims]]:
    """Compiled code is least sure at this size. Returns the calls at which the reference took none of the rows."""
    subject, unproven = comparison.subject, []
    for dims in batches.with_ones(subject.signature):
        for shift in range(batches.SHIFTS):
            if dims not in comparison.sizes and comparison.tested.runs(entry, dims):
                with contextlib.suppress(Refused):
                    comparison.compare_call(entry, state, batches.resampled(subject, rows, dims, shift))
        if dims not in comparison.sizes:
            unproven.append((entry, dims))
    return unproven


def check_backend(
    artifact: Artifact, comparison: Comparison, examples: Sequence[Rows], for_methods: Mapping[str, Rows] = {}
) -> list[tuple[str, Dims]]:
    """Raises Mismatch unless every entry point matches, or Refused if nothing could be compared.

    Without ``examples``, it makes up rows, and so it does for a method that has none ``for_methods``.
    Returns each entry point and sizes with a 1 among them that it could not compare.
    """
    manifest, start = artifact.manifest, comparison.subject.state
    examples = examples or [_made_up(comparison, "step" if manifest.kind == "loop" else "gradients", start)]
    if isinstance(comparison, WholeComparison):
        for rows in examples:
            later = check_whole(comparison, "step", start, rows, _as_batch(comparison, rows).dims)
    else:
        later = trials.check_training(comparison, [_as_batch(comparison, rows) for rows in examples], fewest_rows=True)
    with contextlib.suppress(Refused):
        comparison.compare_in_a_row(start, _as_batch(comparison, examples[0]))
    check_listed_paths(comparison, "step", manifest, later, examples[0])
    unproven = _check_size_one(comparison, "step", later, examples[0])
    for entry in method_entries(manifest).values():
        signature, graphs = manifest.signatures[entry], {entry: comparison.subject.graphs[entry]}
        if comparison.tested.runs(entry, example_dims(signature)):
            own = WholeComparison(
                replace(comparison.subject, graphs=graphs, signature=signature), comparison.tested, comparison.reference
            )
            with contextlib.suppress(Refused):  # it may need a state that only another method leaves, as its paths have
                rows = for_methods[entry] if entry in for_methods else _made_up(own, entry, later)
                check_listed_paths(own, entry, manifest, later, rows)
                check_whole(own, entry, later, rows, example_dims(signature))
    for entry in ("evaluate", "predict"):
        if entry in artifact.manifest.entry_points:
            subject = replace(comparison.subject, signature=artifact.manifest.signatures[signature_name(entry)])
            if comparison.tested.runs(entry, example_dims(subject.signature)):
                inference = Comparison(subject, comparison.tested, comparison.reference)
                trials.check_inference(inference, entry, later, examples[0])
                unproven += _check_size_one(inference, entry, later, examples[0])
    return unproven
