"""Pass: an LSTM runs on oneDNN's kernel where eager's would. Any other recurrent layer runs its definition's loop."""

from msgspec.structs import replace

from trainexport import ops
from trainexport.backends.fx.target import Target
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node
from trainexport.ir.matcher import Matcher

FORWARD, BACKWARD = "trainexport.recurrent", "trainexport.recurrent_backward"
ONEDNN_FORWARD = ops.declare_kernel("onednn_lstm", cost="recurrent")
ONEDNN_BACKWARD = ops.declare_kernel("onednn_lstm_backward", cost="recurrent")
_FIRST_SAVED = 3  # after the output, the hidden state and the cell


def _suits_onednn(node: Node) -> bool:
    """It has neither lengths nor a projection."""
    weights = node.args["weights"]
    is_plain = node.args.get("lengths") is None and isinstance(weights, tuple) and len(weights) % 2 == 0
    return node.args["kind"] == "lstm" and node.result.dtype == "float32" and is_plain


def bind_onednn_lstm(graph: Graph, target: Target) -> Graph:
    """Ensures that such an LSTM calls the kernel, unless what it saves leaves the graph, as a stage's does."""
    match, changes = Matcher(graph), []
    for node in graph.nodes:
        if target.has_onednn and node.op == FORWARD and _suits_onednn(node):
            saved = [value.name for value in node.values()[_FIRST_SAVED:]]
            if (readers := match.only_readers(saved, BACKWARD)) is not None:
                changes.append((node, [replace(node, op=ONEDNN_FORWARD, args=node.args | {"trains": bool(readers)})]))
                changes += [(reader, [replace(reader, op=ONEDNN_BACKWARD)]) for reader in readers]
    return edit.splice(graph, changes)
