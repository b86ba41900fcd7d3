"""Scheduling: the last steps towards a piece of state, made in that state's own memory.

An update such as ``weight * decay + change`` then needs no new tensor and no copy. These steps cannot fail, so they
wait with the other writes until all else has been computed. A moving average of the weights can wait behind them.
"""

from collections.abc import Collection, Mapping, Sequence

from trainexport import ops
from trainexport.backends.fx.passes import fused_update
from trainexport.ir.graph import Node, Ref, Value

WHERE = "aten.where.self"
OVERWRITE_IF = ops.declare_kernel("overwrite_if")
_OVERWRITING = "add.Tensor sub.Tensor mul.Tensor div.Tensor lerp.Scalar lerp.Tensor addcmul.default addcdiv.default"
_IN_PLACE = {f"aten.{op}": f"aten.{op.replace('.', '_.')}" for op in _OVERWRITING.split()}
_LONGEST_CHAIN = 8


class InPlace:
    """Chooses the nodes of ``work`` that become writes under the flag of these ``commits``.

    Attributes:
        nodes: Those nodes, in order.
        home: For each of their results, the state whose memory holds it.
    """

    def __init__(
        self,
        commits: Sequence[Node],
        work: Sequence[Node],
        values: Mapping[str, Value],
        owner: Mapping[str, str],
        readers: Mapping[str, Sequence[Node | None]],
        targets: Collection[str],
    ) -> None:
        """``readers`` has None for a graph's output. ``targets`` is the state that is written under any flag."""
        self._values, self._owner, self._readers, self._commits = values, owner, readers, commits
        self._producers = {value.name: node for node in work for value in node.values()}
        self._position = {id(node): position for position, node in enumerate(work)}
        self._elsewhere = set(targets) - {commit.ref("old") for commit in commits}
        self._targets = targets
        chains = {commit.ref("old"): self._chain(commit.ref("new"), commit.ref("old")) for commit in commits}
        self._chains = {state: chain for state, chain in chains.items() if chain and len(chain) > 1}
        while True:
            self.home = {name: state for state, chain in self._chains.items() for name in chain[1:]}
            kept = {state: chain for state, chain in self._chains.items() if self._is_safe(state, chain)}
            if len(kept) == len(self._chains):
                break
            self._chains = kept
        self.nodes = [node for node in work if any(value.name in self.home for value in node.values())]

    def _overwritable(self, name: str) -> list[str]:
        """The operands that the node which makes this value could write it over."""
        node, value = self._producers.get(name), self._values[name]
        if node is None or value.dtype not in ("float32", "float64"):
            return []
        if fused_update.is_fusible(node):
            return [node.ref(fused_update.updated(node)[node.results.index(value)])]
        operands = [self._values[atom.name] for atom in node.atoms() if isinstance(atom, Ref)]
        if node.op == WHERE and not operands[0].dims and all(each.type == value.type for each in operands[1:]):
            return [each.name for each in operands[1:]] if value.dims else []
        is_plain = node.op in _IN_PLACE and isinstance(node.args["self"], Ref) and operands[0].type == value.type
        return (
            [operands[0].name]
            if is_plain and value.dims and all(each.dtype == value.dtype for each in operands)
            else []
        )

    def _chain(self, name: str, state: str, left: int = _LONGEST_CHAIN) -> list[str] | None:
        """The values that the state's memory would hold in turn, from the state itself to this one."""
        if name == state:
            return [state]
        chains = [self._chain(operand, state, left - 1) for operand in self._overwritable(name)] if left else []
        longest = max(filter(None, chains), key=len, default=None)
        return longest and [*longest, name]

    def _is_waiting(self, node: Node | None) -> bool:
        return (
            node is not None
            and id(node) in self._position
            and all(each.name in self.home for each in node.values())
            and bool(node.results)
        )

    def _is_safe(self, state: str, chain: list[str]) -> bool:
        """Whether each value is read only while the memory holds it, and each step reads only what is still there."""
        for name, following in zip(chain, [*chain[1:], None], strict=True):
            until = self._position[id(self._producers[following])] if following else len(self._position)
            for reader in self._readers.get(name, ()):
                if self._is_waiting(reader):
                    if self._position[id(reader)] > until:
                        return False
                elif name != state and (following or not any(reader is commit for commit in self._commits)):
                    return False
        return all(self.home[name] == state and self._can_wait(self._producers[name]) for name in chain[1:])

    def _can_wait(self, node: Node) -> bool:
        if not self._is_waiting(node):
            return False
        if fused_update.is_fusible(node):  # it reads its scalars, and may copy its gradient, before any write
            gradient = node.ref("grad")
            return gradient not in self.home and self._owner.get(gradient, gradient) not in self._targets
        return not any(name in self._elsewhere or self._owner.get(name) in self._targets for name in node.reads())

    def as_write(self, node: Node) -> Node:
        """A node of ``nodes``, as a call that writes over its operand."""
        args = {
            key: Ref(self.home.get(each.name, each.name)) if isinstance(each, Ref) else each
            for key, each in node.args.items()
        }
        if fused_update.is_fusible(node):
            return Node(node.op, args, node.results, "update", node.layer)
        if node.op != WHERE:
            return Node(_IN_PLACE[node.op], args, (), "update", node.layer)
        chain = self._chains[self.home[node.result.name]]
        keeps_first = node.ref("self") == chain[chain.index(node.result.name) - 1]
        source = args["other" if keeps_first else "self"]
        chosen = {"target": Ref(chain[0]), "source": source, "condition": args["condition"], "wanted": not keeps_first}
        return Node(OVERWRITE_IF, chosen, (), "update", node.layer)
