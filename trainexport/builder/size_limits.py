"""Warnings about sizes that the model takes and its artifact will not, so that they surprise nobody on the target."""

from collections.abc import Iterator

from trainexport.artifact.signature import Signature, example_dims
from trainexport.capture.routines import Routine
from trainexport.capture.shapes import Axes
from trainexport.errors import InputError
from trainexport.runtime.inputs import dimensions
from trainexport.verify import batches
from trainexport.verify.batches import Rows
from trainexport.verify.comparison import Comparison
from trainexport.verify.sides import Dims, Refused, StateArrays

_ONLY_ONE = "To train at that size, make the axis static with dynamic_shapes."
_REMEDY = "Write that line so that it does the same at every size, or build another artifact for those sizes."
_NO_CACHE = "If this is a Hugging Face model, set use_cache=False in its config: training needs no cache."


def _just_outside(signature: Signature, axes: Axes) -> Iterator[Dims]:
    example = example_dims(signature)
    declared = {axis.high * axis.scale + axis.offset for axis in axes.values() if axis.high}
    for name, dim in signature.dims.items():
        if dim.max is not None and dim.max not in declared:
            yield example | {name: dim.max + 1}
        if dim.min > 2:
            yield example | {name: dim.min - 1}
    yield from filter(None, (batches.breaking(signature, constraint) for constraint in signature.constraints))


def _refusal(signature: Signature, shapes: list[tuple[int, ...]]) -> str:
    """What a trainer would say to a batch of these shapes. Empty if it would take it."""
    try:
        dimensions(signature, shapes)
    except InputError as error:
        return str(error)
    return ""


def about_limits(
    routine: Routine, signature: Signature, comparison: Comparison, entry: str, state: StateArrays, rows: Rows
) -> list[str]:
    """``signature`` is the settled one. A limit that the model has itself, or that was asked for, needs no warning."""
    found: dict[str, str] = {}
    for dims in _just_outside(signature, routine.axes):
        limit = next((limit for limit in routine.limits if limit.excludes(dims)), None)
        if limit is None or limit.place in found or not batches.is_affordable(comparison.subject.graphs[entry], dims):
            continue
        try:
            batch = batches.resampled(comparison.subject, rows, dims)
            comparison.reference_results(entry, state, batch)
        except (Refused, ValueError):
            continue
        if refusal := _refusal(signature, [batch.values["batch", key].shape for key in signature.tensors]):
            remedy = _NO_CACHE if "cache_utils" in limit.place else _REMEDY
            found[limit.place] = (
                f"The artifact takes fewer sizes than the model, as the trace of {limit.place} holds only for sizes "
                f'like the example\'s. A trainer would say: "{refusal}" {remedy}'
            )
    if refusal := _refusal(signature, [tuple(routine.batch.tensors[key].shape) for key in signature.tensors]):
        return [*found.values(), f'The artifact does not take the example itself: "{refusal}" {_ONLY_ONE}']
    return list(found.values())
