"""Finding what a call has changed outside the objects that the artifact keeps."""

from collections.abc import Collection, Iterator

from trainexport.capture.python_state import holders
from trainexport.capture.python_state.reachable import Place
from trainexport.capture.python_state.snapshot import Snapshot


def _changed_names(snapshot: Snapshot, owned: Collection[int]) -> Iterator[tuple[Place, bool]]:
    walk = snapshot.walk
    for identity, found in walk.holders.items():
        for holder, title in found:
            is_tensors = isinstance(holder, holders.TensorTraits)  # no form has a tensor's hooks
            if (identity in owned and not is_tensors) or not holder.has_changed():
                continue
            place, now = walk.places[identity], holder.read()
            if holder.is_container and len(now) > len(holder.saved):
                yield place, True
                continue
            for key in (holder.saved.keys() | now.keys()) - ({"requires_grad"} if identity in owned else set()):
                if holder.saved.get(key, holder) is not now.get(key, holder):
                    is_new_global = isinstance(holder, holders.Global) and key not in holder.saved
                    yield Place(now.get(key), place, holder, key, title), is_new_global
    if filled := {identity for identity, each in walk.empty.items() if each and identity not in owned}:
        yield from ((place, True) for place in walk.every_place() if id(place.value) in filled)


def changes_outside(snapshot: Snapshot, owned: Collection[int], *, with_values: bool) -> dict[str, bool]:
    """For the name of each thing that has changed since the snapshot, whether it has only grown, as a log does.

    ``owned`` are the ids of the objects that may change. The contents of tensors and arrays count ``with_values``.
    """
    found = {place.name or place.owner: grows for place, grows in _changed_names(snapshot, owned)}
    if with_values:
        for identity, data in (snapshot.tensors | snapshot.arrays).items():
            if identity not in owned and data.has_changed():
                found[snapshot.walk.places[identity].name] = False
    return found
