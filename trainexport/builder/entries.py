"""From a trace to the graph and signature of an entry point."""

from collections.abc import Collection

from msgspec.structs import replace

from trainexport.artifact.signature import Signature
from trainexport.capture import failures
from trainexport.capture.traced import Traced
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.passes.commits import with_commits
from trainexport.passes.guards.insertion import add_guards, with_fault
from trainexport.passes.pipeline import STORED


def finished(traced: Traced, roles: Collection[str]) -> tuple[Graph, Signature]:
    """The graph with only the outputs of these roles, guarded and named."""
    outputs = tuple(port for port in traced.graph.outputs if port.role in (*roles, "fault"))
    graph = edit.prune(replace(traced.graph, outputs=outputs))
    graph, guards = with_fault(graph) if traced.has_flags else add_guards(graph)
    graph = STORED.run(graph)
    failures.require_storable(graph)
    return graph, replace(
        traced.signature, guards=guards, outputs=traced.signature.outputs if "output" in roles else None
    )


def whole(traced: Traced, *, is_step: bool) -> tuple[Graph, Signature]:
    """The graph of a routine that writes its own state."""
    graph, signature = finished(traced, ["loss", "output", "gradient", "pending", *(["metric"] if is_step else [])])
    return with_commits(graph, is_step=is_step), signature
