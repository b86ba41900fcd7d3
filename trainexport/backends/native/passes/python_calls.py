"""Pass: kernels that Inductor must not look into are called back in Python."""

from msgspec.structs import replace
from torch import Tensor

from trainexport import ops
from trainexport.analysis.loss_head import MANY_CLASSES
from trainexport.backends.fx.passes.packed_products import PACKED_PRODUCT
from trainexport.backends.native import calls
from trainexport.execution.operators import implements
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node
from trainexport.passes.chunked_loss import LINEAR_CROSS_ENTROPY, PACKED_CROSS_ENTROPY
from trainexport.passes.ordering import AFTER, UNPACK_AFTER, WAIT

CALL_PYTHON = ops.declare_kernel("call_python")


@implements(CALL_PYTHON)
def call_python(name: str, **given: object) -> Tensor | list[Tensor]:
    found = getattr(calls.operators, name)(**given)
    return found[0] if isinstance(found, list) and len(found) == 1 else found


def python_calls(graph: Graph) -> Graph:
    """Ensures that the marks of order are such calls, and so are a large head and the unpacking of weights."""
    values = graph.values()

    def rule(node: Node) -> list[Node] | None:
        is_large = node.op == LINEAR_CROSS_ENTROPY and int(values[node.ref("weight")].dims[1]) >= MANY_CLASSES
        if not is_large and node.op not in (PACKED_CROSS_ENTROPY, PACKED_PRODUCT, WAIT, AFTER, UNPACK_AFTER):
            return None
        args = {"name": ops.describe(node.op).name, **node.args}
        if isinstance(wanted := args.get("wanted"), tuple):  # a library cannot pass a list of strings
            args["wanted"] = " ".join(map(str, wanted))
        if node.op == UNPACK_AFTER:
            args["dtype"] = node.result.dtype  # by its name
        return [replace(node, op=CALL_PYTHON, args=args)]

    return edit.rewrite(graph, rule)
