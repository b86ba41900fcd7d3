"""An artifact's graphs, made ready for anything that runs or translates them with torch."""

from trainexport.artifact.manifest import graph_path
from trainexport.artifact.reader import Artifact
from trainexport.execution import operators
from trainexport.ir.graph import Graph


def runnable_graph(artifact: Artifact, entry: str) -> Graph:
    """The entry point's graph, with each node as the installed torch can run it."""
    graph = artifact.graph(entry)
    try:
        return Graph(graph.inputs, tuple(map(operators.runnable_node, graph.nodes)), graph.outputs)
    except ValueError as error:
        raise artifact.damaged(graph_path(entry), str(error)) from None
