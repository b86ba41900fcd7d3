"""Small edits and analyses that every graph pass needs."""

import functools
import keyword
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from msgspec.structs import replace

from trainexport.ir import sizes
from trainexport.ir.graph import Argument, Atom, Graph, Node, Output, Ref, Size, Value, bare_dims

# Generated code uses these names for its own purposes.
RESERVED = frozenset({*sizes.FUNCTIONS, "torch", "aten", "state", "device", "self", "complex", "math", "inf", "nan"})

# Gives the nodes that define the same results in a node's place, or None to keep it.
Rule = Callable[[Node], list[Node] | None]


class Namer:
    """Hands out distinct identifiers that resemble the text asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*taken, *RESERVED}
        self._last: dict[str, int] = defaultdict(int)

    def __call__(self, text: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[-200:] or "value"
        stem = f"layer{stem}" if stem[0].isdigit() else stem
        name = stem
        while name in self._taken or keyword.iskeyword(name):
            self._last[stem] += 1
            name = f"{stem}_{self._last[stem]}"
        self._taken.add(name)
        return name


def names_in(graph: Graph) -> set[str]:
    """Every value and dimension name."""
    values = graph.values()
    return {*values, *(name for value in values.values() for _, name in bare_dims(value))}


def map_atoms(node: Node, change: Callable[[Atom], Atom]) -> Node:
    def changed(argument: Argument) -> Argument:
        return tuple(map(change, argument)) if isinstance(argument, tuple) else change(argument)

    return replace(node, args={name: changed(argument) for name, argument in node.args.items()})


def redirect(node: Node, to: Mapping[str, str]) -> Node:
    """The node, reading ``to[name]`` wherever it read the value ``name``."""
    if not to or to.keys().isdisjoint(node.reads()):
        return node
    return map_atoms(node, lambda atom: Ref(to.get(atom.name, atom.name)) if isinstance(atom, Ref) else atom)


def redirect_outputs(outputs: Iterable[Output], to: Mapping[str, str]) -> tuple[Output, ...]:
    return tuple(replace(port, value=to.get(port.value, port.value)) for port in outputs)


def rename(graph: Graph, new: Mapping[str, str]) -> Graph:
    """The graph with values and dimensions renamed."""

    @functools.cache
    def expression(text: str) -> str:
        return sizes.rename(text, lambda name: new.get(name, name)) if new.keys() & sizes.names(text) else text

    def value(old: Value) -> Value:
        shape = tuple(size if isinstance(size, int) else expression(size) for size in old.dims)
        return Value(new.get(old.name, old.name), old.dtype, None if old.shape is None else shape)

    def atom(old: Atom) -> Atom:
        if isinstance(old, Ref):
            return Ref(new.get(old.name, old.name))
        return Size(expression(old.expression)) if isinstance(old, Size) else old

    def node(old: Node) -> Node:
        return replace(map_atoms(old, atom), results=tuple(value(each) if each else None for each in old.results))

    inputs = tuple(replace(port, value=value(port.value)) for port in graph.inputs)
    return Graph(inputs, tuple(map(node, graph.nodes)), redirect_outputs(graph.outputs, new))


def definitions(graph: Graph) -> list[list[str]]:
    """For each node, the names it defines: its results, and data-dependent dimensions that first appear there."""
    known = {name for port in graph.inputs for _, name in bare_dims(port.value)}
    found = []
    for node in graph.nodes:
        values = node.values()
        names = [value.name for value in values]
        known.update(names)
        for value in values:
            for _, name in bare_dims(value):
                if name not in known:
                    known.add(name)
                    names.append(name)
        found.append(names)
    return found


def needed(graph: Graph, roots: Iterable[str]) -> tuple[list[Node], set[str]]:
    """The nodes that ``roots`` depend on, in order, and every name that those read."""
    live, kept = set(roots), []
    for node, defined in zip(reversed(graph.nodes), reversed(definitions(graph)), strict=True):
        if not node.results or not live.isdisjoint(defined):  # a node without results is there for its effect
            kept.append(node)
            live.update(node.reads())
    return kept[::-1], live


def prune(graph: Graph) -> Graph:
    """The graph without the nodes and the state that no output depends on."""
    nodes, live = needed(graph, (port.value for port in graph.outputs))
    inputs = tuple(port for port in graph.inputs if port.role != "state" or port.value.name in live)
    return Graph(inputs, tuple(nodes), graph.outputs)


def dependents(graph: Graph, roots: Iterable[str]) -> set[str]:
    """``roots`` and every name that depends on one of them."""
    found = set(roots)
    for node, defined in zip(graph.nodes, definitions(graph), strict=True):
        if not found.isdisjoint(node.reads()):
            found.update(defined)
    return found


def users(graph: Graph) -> dict[str, list[Node]]:
    """For each value and dimension, the nodes that read it, once for each time that they do."""
    found: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.reads():
            found[name].append(node)
    return found


def rewrite(graph: Graph, rule: Callable[[Node], list[Node] | str | None]) -> Graph:
    """Apply ``rule`` to each node in order, and prune.

    The rule returns the nodes that define the same results in the node's place, or the name of an
    earlier value that equals its first result, or None to keep it.
    """
    same: dict[str, str] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        node = redirect(node, same)
        found = rule(node)
        if isinstance(found, str):
            same[node.result.name] = found
        else:
            nodes += [node] if found is None else found
    return prune(Graph(graph.inputs, tuple(nodes), redirect_outputs(graph.outputs, same)))


def splice(graph: Graph, changes: Iterable[tuple[Node, list[Node]]]) -> Graph:
    """The graph with each of these nodes of its own replaced by a list of nodes, pruned if there are any."""
    by_identity = {id(old): new for old, new in changes}
    return rewrite(graph, lambda node: by_identity.get(id(node))) if by_identity else graph


def compose(first: Graph, second: Graph, consumed: Collection[str] = ("gradient", "pending")) -> Graph:
    """One graph that feeds ``first``'s outputs to the inputs of ``second`` with the same role and key.

    Outputs that were fed on are no longer returned if their role is among the ``consumed``.
    """
    available: dict[tuple[str, str], str]
    available = {(port.role, port.key): port.value.name for port in first.inputs if port.role == "state"}
    available.update(((port.role, port.key), port.value) for port in first.outputs)
    joined = {p.value.name: available[p.role, p.key] for p in second.inputs if (p.role, p.key) in available}
    taken = names_in(first)
    namer = Namer(taken | names_in(second))
    fresh = {name: namer(name) for name in second.values() if name in taken and name not in joined}
    second = rename(second, fresh | joined)
    inputs = [*first.inputs, *(port for port in second.inputs if (port.role, port.key) not in available)]
    fed = {(port.role, port.key) for port in second.inputs if port.role in consumed}
    passed_on = tuple(port for port in first.outputs if (port.role, port.key) not in fed)
    ordered = tuple(sorted(inputs, key=lambda port: port.role != "state"))
    return prune(Graph(ordered, first.nodes + second.nodes, passed_on + second.outputs))
