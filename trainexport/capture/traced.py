"""What capturing a routine gives."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from trainexport.artifact.manifest import Path
from trainexport.artifact.signature import Signature
from trainexport.capture.batch import Tensors
from trainexport.capture.decisions.decider import Site
from trainexport.ir.graph import Graph


@dataclass(frozen=True)
class TracedPath:
    """One of a graph's paths.

    Attributes:
        record: What the manifest says of it.
        answers: What it takes of the data, each time that the code asks.
        steered: Makes the graph as it would be if the data always gave those answers.
    """

    record: Path
    answers: Sequence[tuple[Site, bool]]
    steered: Callable[[], Graph]


@dataclass
class Traced:
    """A canonical graph of all the routine's paths, not yet named.

    Attributes:
        example: The batch that it was traced on.
        floors: The smallest size that was asked for in each dimension, which the trace may have raised.
        written: The model's tensors that a call changes, whether or not the graph keeps that write.
        has_flags: Whether its checks are in it, as "fault" outputs. A graph without any branch is not yet guarded.
        paths: Its paths, if it has any branch.
        chooser: A graph whose one output, the "metric" "path", is the position of the path that is taken.
        raising: The paths that became guards, of those that the state alone leads to.
    """

    graph: Graph
    signature: Signature
    example: Tensors
    floors: dict[str, int]
    written: Collection[str] = ()
    has_flags: bool = False
    paths: Sequence[TracedPath] = ()
    chooser: Graph | None = None
    raising: Sequence[TracedPath] = ()
