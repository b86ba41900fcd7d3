"""Where in a graph the two sides of a mismatch first part."""

from collections.abc import Callable, Mapping, Sequence

from trainexport.analysis import costs
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node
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


def _first_differing(nodes: Sequence[Node], verdicts: Mapping[str, bool]) -> Node | None:
    """The sides may take other routes to the same value, so a difference that a later value undoes is passed over."""
    differing, undone = [], set[tuple[str, str]]()
    for node in reversed(nodes):
        own = [verdicts[value.name] for value in node.values() if value.name in verdicts]
        # The backward pass may read a forward value for its shape alone, which says nothing of that value.
        if (own and all(own)) or any((node.phase, value.name) in undone for value in node.values()):
            undone.update((node.phase, name) for name in node.reads())
        elif own:
            differing.append(node)
    return differing[-1] if differing else None


def _suspects(graph: Graph, nodes: Sequence[Node], mismatch: Mismatch, role: str) -> list[Node]:
    """The nodes that nothing which agrees depends on. A gradient may agree although the loss does not."""
    ports = [port for port in graph.outputs if port.role in ("loss", role)]
    cleared = edit.needed(graph, (port.value for port in ports if (port.role, port.key) in mismatch.agreeing))[1]
    return [node for node in nodes if _computes(node) and any(value.name not in cleared for value in node.values())]


def _where(graph: Graph, mismatch: Mismatch, verdicts: Mapping[str, bool]) -> str:
    wrong = next((port for port in graph.outputs if (port.role, port.key) == mismatch.port), None)
    if wrong is None:
        return ""
    nodes = edit.needed(graph, [wrong.value])[0]
    culprit = _first_differing(nodes, verdicts)
    suspects = [culprit] if culprit else _suspects(graph, nodes, mismatch, wrong.role)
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
