"""Names that a reader can follow: ``fc1_weight``, ``fc1_addmm``, ``fc1_weight_grad``."""

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, bare_dims

_PORTS = {"gradient": "{}_grad", "pending": "{}_pending", "tangent": "{}_tangent", "new": "{}_new"}
_RESULTS = {
    "native_layer_norm": ("", "mean", "rstd"),
    "native_group_norm": ("", "mean", "rstd"),
    "_native_batch_norm_legit_functional": ("", "mean", "invstd", "running_mean", "running_var"),
    "max_pool2d_with_indices": ("", "indices"),
    "nll_loss_forward": ("", "total_weight"),
    "attention": ("", "logsumexp"),
    "guard_index": ("", "passed"),
}


def _stems(node: Node) -> list[str]:
    operator = node.op.split(".")[1]
    short = operator.strip("_").removeprefix("native_").removesuffix("_legit_functional").removesuffix("_with_indices")
    if node.phase == "backward" and "backward" not in short:
        short = f"backward_{short}"
    suffixes = _RESULTS.get(operator, ())
    return [f"{node.layer}_{short}_{suffixes[n] if n < len(suffixes) else ''}" for n in range(len(node.results))]


def name_values(graph: Graph) -> Graph:
    """Needs nothing. Ensures that each tensor is named after its key, or else its layer and operator."""
    values = graph.values()
    numbers = [name for name, value in values.items() if value.shape is None]
    namer = edit.Namer([*numbers, *(name for value in values.values() for _, name in bare_dims(value))])
    new = {name: name for name in numbers}
    ports: list[tuple[str, str, str]] = [(port.role, port.key, port.value.name) for port in graph.inputs]
    ports += [("new" if port.role == "state" else port.role, port.key, port.value) for port in graph.outputs]
    for role, key, name in ports:
        if name not in new:
            new[name] = namer(_PORTS.get(role, "{}").format(key))
    for node in graph.nodes:
        for value, stem in zip(node.results, _stems(node), strict=True):
            if value is not None and value.name not in new:
                new[value.name] = namer(stem)
    return edit.rename(graph, new)
