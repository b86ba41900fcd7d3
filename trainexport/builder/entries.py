"""From a trace to the graph and signature of an entry point."""

from collections.abc import Collection

from msgspec.structs import replace

from trainexport.artifact.signature import Signature
from trainexport.capture import failures
from trainexport.capture.trace import Traced
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.passes.guards.insertion import add_guards
from trainexport.passes.pipeline import STORED


def finished(traced: Traced, roles: Collection[str]) -> tuple[Graph, Signature]:
    """The graph with only the outputs of these roles, guarded and named."""
    graph = edit.prune(replace(traced.graph, outputs=tuple(p for p in traced.graph.outputs if p.role in roles)))
    graph, guards = add_guards(graph)
    graph = STORED.run(graph)
    failures.require_storable(graph)
    return graph, replace(
        traced.signature, guards=guards, outputs=traced.signature.outputs if "output" in roles else None
    )
