"""Cutting ``predict`` out of an eval-mode trace: the outputs that need no target."""

import dataclasses
from collections.abc import Collection

from msgspec.structs import replace

from trainexport.artifact.signature import Fields, Fixed, Items, Leaf, Signature, Tree, leaves
from trainexport.capture.traced import Traced
from trainexport.errors import BuildError
from trainexport.ir import edit, sizes
from trainexport.ir.graph import Graph
from trainexport.ops import ASSERT

_TARGET_NAMES = {"y", "label", "labels", "target", "targets", "start_positions", "end_positions", "next_sentence_label"}


def _without(tree: Tree, keys: Collection[str]) -> Tree | None:
    """The tree less these tensors, or None if that takes its last one."""
    if isinstance(tree, Leaf | Fixed):
        return None if isinstance(tree, Leaf) and tree.key in keys else tree
    if (own := list(leaves(tree))) and all(key in keys for key in own):
        return None
    if isinstance(tree, Items):
        return Items(tuple(kept for item in tree.items if (kept := _without(item, keys)) is not None))
    return Fields({name: kept for name, field in tree.fields.items() if (kept := _without(field, keys)) is not None})


def _targets(signature: Signature) -> tuple[set[str], bool]:
    """The inputs that are the target, and whether that is certain. Failing a usual name, it is the last tensor."""
    if signature.target:
        return set(leaves(signature.parameters[-1].tree)), True
    named = {key for key in signature.tensors if not _TARGET_NAMES.isdisjoint(key.split("."))}
    if named and len(named) < len(signature.tensors):
        return named, named != {"y"}
    return set(list(signature.tensors)[1:][-1:]), False


def prediction(traced: Traced, *, loss_is_output: bool) -> Traced:
    """The part of an eval-mode trace that needs no target. Raises BuildError, saying why, if there is none."""
    graph, signature = traced.graph, traced.signature
    values, producers = graph.values(), graph.producers()
    loss = {port.value for port in graph.outputs if port.role == "loss"} if loss_is_output else set()
    loss |= {
        producers[name].ref("self")
        for name in loss
        if name in producers and producers[name].op == "aten.reshape.default"
    }
    outputs = [port for port in graph.outputs if port.role == "output" and port.value not in loss]
    if not outputs:
        raise BuildError(
            "the model returns only its loss. Have it return (loss, predictions), or attach the loss with loss=."
        )
    targets, certain = _targets(signature)
    tainted = edit.dependents(graph, (p.value.name for p in graph.inputs if p.role == "batch" and p.key in targets))
    if all(port.value in tainted for port in outputs):
        if certain or all(values[port.value].shape == () for port in outputs):
            raise BuildError("all that the model returns depends on its target. Have it return its predictions too.")
        targets, tainted = set(), set()
    outputs = [port for port in outputs if port.value not in tainted]
    tensors = {key: tensor for key, tensor in signature.tensors.items() if key not in targets}
    dims = {name: dim for name, dim in signature.dims.items() if any(name in each.shape for each in tensors.values())}
    lost = signature.dims.keys() - dims.keys()
    tainted |= edit.dependents(graph, lost)
    if any(port.value in tainted for port in outputs):
        raise BuildError("the model's outputs depend on the size of its target.")
    nodes = tuple(node for node in graph.nodes if node.op != ASSERT or tainted.isdisjoint(node.reads()))
    inputs = tuple(port for port in graph.inputs if port.role != "batch" or port.key not in targets)
    kept = {port.key for port in outputs}
    signature = replace(
        signature,
        parameters=tuple(
            replace(p, tree=tree) for p in signature.parameters if (tree := _without(p.tree, targets)) is not None
        ),
        tensors=tensors,
        dims=dims,
        constraints=tuple(each for each in signature.constraints if lost.isdisjoint(sizes.names(each))),
        target=None,
        outputs=_without(signature.outputs or Fixed(None), set(leaves(signature.outputs)) - kept),
    )
    flags = [port for port in graph.outputs if port.role == "fault" and port.value not in tainted]
    graph = edit.prune(Graph(inputs, nodes, (*outputs, *flags)))
    return dataclasses.replace(traced, graph=graph, signature=_in_position(signature, traced.signature))


def _in_position(signature: Signature, whole: Signature) -> Signature:
    """Optional arguments that came after the target can now go by name only."""
    names = [parameter.name for parameter in signature.parameters]
    gap = next((n for n, parameter in enumerate(whole.parameters) if parameter.name not in names), len(names))
    moved = (replace(p, positional=False) if n >= gap and p.optional else p for n, p in enumerate(signature.parameters))
    return replace(signature, parameters=tuple(moved))
