"""Pass: a frozen 16-bit matrix is widened for each use, as ONNX Runtime computes in float32."""

from trainexport.artifact.packed import is_packed_part
from trainexport.ir.graph import Graph
from trainexport.passes.unpacking import StoredWeight, unpack_where_used


def widen_where_used(graph: Graph) -> Graph:
    """Needs nothing. Ensures that no float32 copy of such a matrix lives from the forward to the backward pass."""
    changing = {port.key for port in graph.outputs}
    weights = {
        port.key: StoredWeight({"codes": port}, 16)
        for port in graph.inputs
        if port.role == "state" and port.key not in changing and not is_packed_part(port.key)
        if port.value.dtype in ("float16", "bfloat16") and len(port.value.dims) == 2 and port.value.size({})
    }
    return unpack_where_used(graph, weights)
