"""The values that the state's scalars may have in each form, so that no path is traced that no run can reach."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trainexport.capture.decisions import samples
from trainexport.capture.decisions.samples import Range
from trainexport.capture.decisions.terms import Term, is_single
from trainexport.capture.model import Model
from trainexport.capture.trace import PathTrace, Start
from trainexport.capture.variables.group import ObjectGroup

Place = tuple[ObjectGroup, int] | None  # a group in one form, or None for the modules' own scalars


def _from_outside(tensor: Tensor) -> Range:
    """For a scalar that a caller may replace, as ``load_state_dict`` does."""
    value = float(tensor)
    if tensor.dtype == torch.bool or not math.isfinite(value):
        return Range.anything(tensor.dtype, value)
    return Range(0 if value >= 0 else -math.inf, math.inf, value.is_integer(), value)


def _after(term: Term, path: PathTrace) -> Range:
    """A scalar's range after a call. A counter is taken to go on for ever."""
    if term.variables is None:
        return Range.anything(term.dtype or torch.float64)
    if term.key is not None:
        return path.start.ranges[term.key]
    endless = {key: replace(each, high=math.inf) for key, each in path.start.ranges.items()}
    values = samples.values_of(term, path.conditions, endless)
    return Range.of(values) if term.variables else Range.only(float(values[0]))


class Ranges:
    """They only ever grow."""

    def __init__(self, model: Model) -> None:
        buffers = {key: held.tensor for key, held in model.held.items() if held.kind != "parameter"}
        self._ranges: dict[Place, dict[str, Range]] = {}
        self._ranges[None] = {key: _from_outside(each) for key, each in buffers.items() if is_single(each)}

    def forget(self, group: ObjectGroup) -> None:
        self._ranges = {place: each for place, each in self._ranges.items() if place is None or place[0] is not group}

    def _of(self, place: Place) -> dict[str, Range]:
        if place is not None and place not in self._ranges:
            group, form = place
            scalars = {key: each for key, each in group.initial.items() if is_single(each)} if form == 0 else {}
            self._ranges[place] = {key: Range.only(float(each)) for key, each in scalars.items()}
            for key in scalars.keys() & group.keys.rates.values():
                self._ranges[place][key] = replace(_from_outside(scalars[key]), whole=False)
        return self._ranges[place]

    def start(self, groups: Sequence[ObjectGroup], forms: tuple[int, ...]) -> Start:
        places: list[Place] = [None, *zip(groups, forms, strict=True)]
        return Start(forms, {key: each for place in places for key, each in self._of(place).items()})

    def follow(self, groups: Sequence[ObjectGroup], path: PathTrace) -> None:
        """Make room for what this path leaves behind."""
        self._widen(None, {key: path.scalars[key] for key in self._of(None) if key in path.scalars}, path)
        for group, form in zip(groups, path.ends, strict=True):
            keys = [key for key in group.keys_in(form) if math.prod(group.keys.kinds[key][1]) == 1]
            self._widen((group, form), {key: path.scalars[key] for key in keys if key in path.scalars}, path)
            for key in set(keys) & set(group.keys.rates.values()):
                self._of((group, form))[key] = self._of((group, form))[key].union(Range(0, math.inf, False, 0))

    def _widen(self, place: Place, scalars: Mapping[str, Term], path: PathTrace) -> None:
        ranges = self._of(place)
        for key, term in scalars.items():
            new = _after(term, path)
            old = ranges.setdefault(key, new)
            ranges[key] = old.union(new)
            if new.low < old.low and term.variables and term.key is None:  # it may count down
                ranges[key] = replace(ranges[key], low=0 if new.low >= 0 else -math.inf)
