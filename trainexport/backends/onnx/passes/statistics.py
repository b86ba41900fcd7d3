"""Pass: a normalisation keeps its mean and scale in float32, as torch's kernels do under autocast.

Tracing gives them the 16-bit type of the input. Rounded to that, they would spoil the gradients.
"""

from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node

_NORMALISATIONS = (
    "aten._native_batch_norm_legit.no_stats",
    "aten._native_batch_norm_legit_functional.default",
    "aten.native_group_norm.default",
    "aten.native_layer_norm.default",
)


def widen_statistics(graph: Graph) -> Graph:
    """Needs nothing. Ensures that the second and third results of a 16-bit normalisation are float32."""

    def rule(node: Node) -> list[Node] | None:
        if node.op not in _NORMALISATIONS or node.result.dtype not in ("bfloat16", "float16"):
            return None
        statistics = (replace(value, dtype="float32") if value else None for value in node.results[1:3])
        return [replace(node, results=(node.result, *statistics, *node.results[3:]))]

    return edit.rewrite(graph, rule)
