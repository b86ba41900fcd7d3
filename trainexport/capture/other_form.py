"""Matching the tensors of two forms of one model, such as a program and the module that it was exported from."""

from collections.abc import Mapping

from msgspec.structs import replace

from trainexport.capture.encode import Constants
from trainexport.capture.model import Model
from trainexport.errors import BuildError
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Input


def matching_keys(model: Model, other: Model, what: str) -> dict[str, str]:
    """For each of a model's tensors that another form of it has too, the key there."""
    found = {}
    for key, held in model.held.items():
        own = other.key_like(held)
        twin = other.held[own].tensor if own else None
        if own and twin is not None and (twin.shape, twin.dtype) == (held.tensor.shape, held.tensor.dtype):
            found[key] = own
        elif held.kind == "parameter":
            raise BuildError(f"The {what} is not the same model: it has no {key!r} of shape {list(held.tensor.shape)}.")
    return found


def rekeyed(graph: Graph, model: Model, keys: Mapping[str, str], constants: Constants) -> Graph:
    """A graph over ``model``, made to read its tensors by other ``keys``. A tensor without one becomes a constant."""
    inputs: dict[tuple[str, str], Input] = {}
    same = {}
    for port in graph.inputs:
        if port.role == "state" and port.key in model.held:
            port = replace(port, key=keys.get(port.key) or constants.key(model.held[port.key].tensor))
        first = inputs.setdefault((port.role, port.key), port)
        if first is not port:
            same[port.value.name] = first.value.name
    nodes = tuple(edit.redirect(node, same) for node in graph.nodes)
    return Graph(tuple(inputs.values()), nodes, edit.redirect_outputs(graph.outputs, same))
