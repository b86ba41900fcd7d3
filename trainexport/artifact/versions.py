"""The format versions that this release reads, and how it brings an older file up to date.

The classes in memory are those of the newest version. An older artifact is upgraded as it is read, and its files stay
as they are, so it keeps its id and with that its checkpoints. Checkpoints have a version of their own.

A new artifact gets the lowest version that has all its operators and fields, so that older releases go on reading it.
A version that only adds either needs no upgrade step. One that changes an operator also raises its SINCE in the table.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from trainexport import ops
from trainexport.artifact.manifest import Manifest, method_entries
from trainexport.ir.graph import Graph

Document = Literal["manifest", "graph"]


class Upgrade(NamedTuple):
    """One step from the version before ``to``.

    ``change`` edits the parsed JSON of a manifest or of each graph, in place. It must leave alone whatever is in the
    new form already, and keep the manifest's ``version``, ``id`` and ``files``, and the keys and types of the state.
    """

    to: int
    document: Document
    change: Callable[[dict[str, Any]], None]


OLDEST_READABLE = 1
NEWEST_READABLE = 2
UPGRADES: list[Upgrade] = []  # oldest first


def upgrades_from(version: int, document: Document) -> list[Upgrade]:
    """The steps that a file of this version has still to take."""
    return [step for step in UPGRADES if step.to > version and step.document == document]


def upgraded(data: bytes, steps: Sequence[Upgrade]) -> bytes:
    """A file's JSON after these steps. ValueError if it is too damaged for one of them."""
    if not steps:
        return data
    parsed = msgspec.json.decode(data)
    for step in steps:
        try:
            step.change(parsed)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"it cannot be upgraded to version {step.to}: {error!r}") from error
    return msgspec.json.encode(parsed)


def lowest_for(manifest: Manifest, graphs: Iterable[Graph]) -> int:
    """The version that a new artifact with this manifest and these graphs gets."""
    has_new_fields = manifest.paths or manifest.objects or manifest.packed
    needs_second = manifest.kind == "loop" or has_new_fields or method_entries(manifest)
    for_operators = ops.lowest_version(node.op for graph in graphs for node in graph.nodes)
    return max(2 if needs_second else OLDEST_READABLE, for_operators)
