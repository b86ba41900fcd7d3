"""Saving, comparing and restoring Python objects, without a build."""

import collections
import random
from types import SimpleNamespace

import numpy as np
import torch

from trainexport.capture.python_state.changes import changes_between
from trainexport.capture.python_state.reachable import Walk
from trainexport.capture.python_state.snapshot import Snapshot, restoring

Pair = collections.namedtuple("Pair", "first second")


def some_state():
    return SimpleNamespace(count=1, log=[], total=torch.zeros(2), table=np.zeros(2), draws=random.Random(0))


def test_every_kind_of_change_is_undone():
    state = some_state()
    with restoring([("the model", state)], ()) as snapshot:
        assert not snapshot.has_changed()
        state.count, state.new, state.table[0] = 2, 3, 4
        state.log.append(state.draws.random())
        state.total.add_(1)
        assert snapshot.has_changed()
    assert (state.count, state.log, state.total.tolist(), state.table.tolist()) == (1, [], [0, 0], [0, 0])
    assert state.draws.random() == random.Random(0).random() and not hasattr(state, "new")


def test_a_change_has_its_name_and_kind():
    state = some_state()
    before = Snapshot([("the model", state)], ())
    state.count, state.new = 2, 3
    state.log.append(1)
    state.total.add_(1)
    found = changes_between(before, Snapshot([("the model", state)], ()), captured=())
    kinds = {change.place.name: change.kind for change in found}
    assert kinds == {"count": "value", "new": "appears", "log": "grows", "total": "tensor"}


def test_a_value_can_be_put_inside_nested_tuples():
    state = SimpleNamespace(pair=Pair(1, (2, 3)))
    places = {place.name: place for place in Walk([("the model", state)]).every_place()}
    places["pair.1.0"].put("a")
    places["pair.1.1"].put("b")
    assert state.pair == Pair(1, ("a", "b")) and type(state.pair) is Pair
