"""Tracing assumes that no size is 1. This allows such sizes again, but only where the graph proves right at them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from trainexport.artifact.signature import Dim, Signature, example_dims
from trainexport.verify import batches
from trainexport.verify.batches import Rows
from trainexport.verify.comparison import Comparison, Mismatch
from trainexport.verify.sides import Dims, Refused, StateArrays

_SMALL = 5
_MAX_COMPANIONS = 8
OTHER_PATH = "The model takes another path at size 1 (a squeeze() or a branch on the size), which the graph lacks."


class SmallSizes:
    """Compares ``entry`` from ``state``, on the example's ``rows`` cut to small sizes."""

    def __init__(self, comparison: Comparison, entry: str, state: StateArrays, rows: Rows) -> None:
        self._comparison, self._entry, self._state, self._rows = comparison, entry, state, rows
        self._signature = comparison.subject.signature
        self._objections: dict[tuple[int, ...], str | None] = {}

    def _objection(self, changed: Dims) -> str | None:
        """Why the graph must not be used with these of the example's sizes changed, or None if it matches there."""
        dims = example_dims(self._signature) | changed
        if (key := tuple(dims.values())) not in self._objections:
            self._objections[key] = self._compare(dims)
        return self._objections[key]

    def _compare(self, dims: Dims) -> str | None:
        # The integers may be lengths along an axis that has just been cut.
        least = min(dims.values())
        capped = {key: each.clip(max=least) if each.dtype.kind == "i" else each for key, each in self._rows.items()}
        for rows, shift in itertools.product((self._rows, capped), range(batches.SHIFTS)):
            batch = batches.resampled(self._comparison.subject, rows, dims, shift)
            try:
                self._comparison.compare_batch(self._entry, self._state, batch)
            except Refused:
                continue
            except Mismatch:
                return OTHER_PATH
            return None
        return "The build could not check size 1, as the example is no valid batch when it is cut to that size."

    def _groups_with(self, name: str, others: Sequence[str]) -> Iterator[list[str]]:
        """The dimensions that may have to shrink along with this one, although tracing never tied them.

        They are among those that are equal to it in the example. That may be chance, as in a square example.
        """
        signature, example = self._signature, example_dims(self._signature)
        equal = [other for other in others if other != name and example[other] == example[name]]
        on_its_axis = tuple(n for n in equal if batches.axis_of(signature, n) == batches.axis_of(signature, name))
        any_few = (each for count in range(1, len(equal)) for each in itertools.combinations(equal, count))
        for companions in dict.fromkeys([(), on_its_axis, *itertools.islice(any_few, _MAX_COMPANIONS), tuple(equal)]):
            yield [name, *companions]

    def _lowest(self, name: str, floor: int) -> int:
        """A slice such as x[:, 1:] makes tracing assume that size 2 away as well."""
        lowest = self._signature.dims[name].min
        while max(floor, 2) < lowest <= _SMALL:
            groups = self._groups_with(name, list(self._signature.dims))
            if all(self._objection(dict.fromkeys(group, lowest - 1)) for group in groups):
                break
            lowest = floor if lowest == 3 else lowest - 1
        return lowest

    def _with_first_multiples(self, dims: dict[str, Dim], floors: Mapping[str, int]) -> dict[str, Dim]:
        """For an axis that was declared as ``8 * n``, it is the size 8 that tracing assumes away."""
        firsts = {name: floors[name] for name, dim in dims.items() if 1 < floors[name] < dim.min}
        example = example_dims(self._signature)
        lowered = replace(
            self._signature, dims=dims | {name: replace(dims[name], min=size) for name, size in firsts.items()}
        )

        def is_only_one_missing(name: str) -> bool:
            missing = range(firsts[name], dims[name].min)
            return [size for size in missing if batches.is_allowed(lowered, example | {name: size})] == [firsts[name]]

        right = {
            name: size
            for name, size in firsts.items()
            if is_only_one_missing(name) and not self._objection({name: size})
        }
        if not right or self._objection(right):
            return dims
        return dims | {name: lowered.dims[name] for name in right}

    def _groups_right_at_one(self, name: str, others: Sequence[str]) -> tuple[list[list[str]], str]:
        """The smallest groups with this dimension that may be 1 together, and why there is none if there is none."""
        groups: list[list[str]] = []
        note = ""
        for group in self._groups_with(name, others):
            if not groups or len(group) == len(groups[0]):
                note = self._objection(dict.fromkeys(group, 1)) or ""
                if not note:
                    groups.append(group)
        return groups, note

    def settled_signature(self, floors: Mapping[str, int], unverifiable: Mapping[str, str]) -> Signature:
        """``floors`` are the least sizes that were asked for. ``unverifiable`` says why a dimension stays above 1."""
        signature, constraints = self._signature, list(self._signature.constraints)
        dims = {name: replace(dim, min=self._lowest(name, floors[name])) for name, dim in signature.dims.items()}
        dims = self._with_first_multiples(dims, floors)
        doubtful = [name for name, dim in dims.items() if dim.min < 2]
        for name in doubtful:
            note = unverifiable.get(name)
            groups, note = ([], note) if note else self._groups_right_at_one(name, doubtful)
            if not groups:
                dims[name] = replace(dims[name], min=2, note=note)
            elif groups != [[name]]:
                together = (" and ".join(f"{other} == 1" for other in group[1:]) for group in groups)
                constraints.append(" or ".join([f"{name} > 1", *together]))
        ones = [name for name, dim in dims.items() if dim.min < 2]
        if len(ones) > 1 and self._objection(dict.fromkeys(ones, 1)):
            constraints.append(" or ".join(f"{name} > 1" for name in ones))
        for constraint in filter(batches.is_exception, signature.constraints):
            if (at := batches.breaking(signature, constraint)) and not self._objection(at):
                constraints.remove(constraint)
        return replace(signature, dims=dims, constraints=tuple(constraints))
