"""Where in a graph the two sides of a mismatch first part."""

from collections.abc import Callable, Mapping

from trainexport.artifact import edit
from trainexport.artifact.graph import Graph, Node
from trainexport.inspection import costs
from trainexport.verify.comparison import Comparison, Mismatch
from trainexport.verify.sides import Call

# Whether the sides agree on each value inside a graph that they can both show, by its name.
Witness = Callable[[Graph, Call], Mapping[str, bool]]

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_BOOKKEEPING = ("aten.full.default", "trainexport.commit")


def _in_words(node: Node) -> str:
    layer = f"the layer {node.layer!r}" if node.layer else "the model"
    return f"{node.op.removesuffix('.default')}, in {_PHASES[node.phase]} of {layer}"


def _computes(node: Node) -> bool:
    is_numeric = any("float" in value.dtype or "complex" in value.dtype for value in node.values())
    return is_numeric and not costs.is_view(node) and node.op not in _BOOKKEEPING


def _where(graph: Graph, mismatch: Mismatch, verdicts: Mapping[str, bool]) -> str:
    """The wrong result depends on the culprit, and nothing that agrees does."""
    outputs = {(str(port.role), port.key): port.value for port in graph.outputs}
    if mismatch.port is None or mismatch.port not in outputs:
        return ""
    agreeing = [name for name, agrees in verdicts.items() if agrees]
    if not verdicts:  # a gradient may agree although the loss is a little off, so later roles prove nothing
        roles = ("loss", mismatch.port[0])
        agreeing = [outputs[port] for port in mismatch.agreeing if port in outputs and port[0] in roles]
    nodes, needed = edit.needed(graph, [outputs[mismatch.port]])
    doubtful = needed - edit.needed(graph, agreeing)[1]
    differing = {name for name in needed if verdicts.get(name) is False}
    for names in (differing & doubtful, differing):
        for node in nodes:
            if any(value.name in names for value in node.values()):
                return f" They first part at {_in_words(node)}."
    suspects = [node for node in nodes if _computes(node) and any(value.name in doubtful for value in node.values())]
    if not suspects:
        return ""
    first, last = _in_words(suspects[0]), _in_words(suspects[-1])
    return f" They first part at {first}." if first == last else f" They first part between {first}, and {last}."


def explain(comparison: Comparison, mismatch: Mismatch, witness: Witness | None = None) -> str:
    """What differs, on which batch, and where, in sentences. Without a witness, the results alone show where."""
    call, graphs = mismatch.call, comparison.subject.graphs
    shapes = [f"{key} {list(array.shape)}" for (role, key), array in call.given.items() if role == "batch"]
    text = f"{mismatch} (in {call.entry}" + (f", on {', '.join(shapes[:3])})." if shapes else ").")
    if call.entry not in graphs or mismatch.port is None:
        return text
    return text + _where(graphs[call.entry], mismatch, witness(graphs[call.entry], call) if witness else {})
