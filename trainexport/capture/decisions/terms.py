"""Traced values as terms. Equal computations share one, and a term of the state's scalars alone can be evaluated."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from trainexport._torch import dispatch, fakes, reading

# On a single element, these give that element, perhaps in another dtype.
_SAME_VALUE = frozenset(
    "clone alias detach lift_fresh lift_fresh_copy _to_copy convert_element_type view reshape squeeze unsqueeze "
    "expand select sum mean".split()
)
_FILLS = {"zeros": 0, "zeros_like": 0, "zero": 0, "ones": 1, "ones_like": 1}
_FILLED_FROM = {"full": 1, "full_like": 1, "fill": 1, "copy": 1, "scalar_tensor": 0}  # the argument's position


@dataclass(frozen=True, eq=False)
class Term:
    """One value. It is a variable if it has a ``key``, a constant if it has a ``value``, and otherwise a call.

    ``variables`` are the keys of the scalars that it is computed from, or None if it needs more than those.
    """

    variables: frozenset[str] | None = None
    dtype: torch.dtype | None = None
    key: str | None = None
    value: float | None = None
    operator: dispatch.Overload | None = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def evaluate(self, values: Mapping[str, Tensor], known: dict["Term", Tensor] | None = None) -> Tensor:
        """A vector of its values, given a vector for each variable. A constant has one element."""
        known = {} if known is None else known
        if self not in known:
            args, kwargs = dispatch.map_leaves(
                lambda each: each.evaluate(values, known) if isinstance(each, Term) else each, (self.args, self.kwargs)
            )
            if self.key is not None:
                found = values[self.key]
            elif self.value is not None:
                found = torch.tensor([self.value], dtype=self.dtype)
            else:
                found = self.operator(*args, **kwargs) if self.operator else args[0]
            known[self] = found.to(self.dtype)
        return known[self]

    def literals(self) -> set[float]:
        """The numbers that are written in it."""
        found, seen, waiting = set(), {self}, [self]
        while waiting:
            term = waiting.pop()
            for leaf in (term.value, *dispatch.leaves((term.args, term.kwargs))):
                if isinstance(leaf, int | float):
                    found.add(leaf)
                elif isinstance(leaf, Term) and leaf not in seen:
                    seen.add(leaf)
                    waiting.append(leaf)
        return found


def is_single(value: object) -> bool:
    """Whether it is a real-valued tensor that has one element at every size of batch."""
    return isinstance(value, Tensor) and not value.is_complex() and all(type(n) is int and n == 1 for n in value.shape)


def _computed(tensor: Tensor, inputs: Sequence[Tensor | None]) -> Tensor | None:
    """A traced tensor's real value, from those of the trace's inputs. None if it needs one that is not given."""
    last = reading.node_of(tensor)
    if last is None:
        return None
    values: dict[fx.Node, Any] = dict(zip(last.graph.find_nodes(op="placeholder"), inputs, strict=False))
    needed, waiting = {last}, [last]
    while waiting:
        node = waiting.pop()
        if node.op == "placeholder" and values.get(node) is None:
            return None
        waiting += [each for each in node.all_input_nodes if each not in needed]
        needed.update(node.all_input_nodes)
    values |= {node: reading.constant_of(node) for node in needed if node.op == "get_attr"}
    with reading.untraced():
        for call in (each for each in last.graph.nodes if each in needed and each not in values):
            args, kwargs = fx.node.map_arg((call.args, call.kwargs), values.__getitem__)
            if any(isinstance(each, fakes.Symbolic) for each in dispatch.leaves((args, kwargs))):
                return None
            values[call] = call.target(*args, **kwargs)
    return values[last]


def fixed_values(tensor: Tensor) -> Any:
    """What ``tolist`` gives for a tensor that is made from constants alone, as ``arange(3)`` is. Otherwise None."""
    found = _computed(tensor, ())
    with reading.untraced():
        return None if found is None else found.tolist()


class Terms:
    """The terms of one trace. ``variables`` has, for each of its inputs in order, its key if it is a variable.

    ``initial`` has each input's value at the build, if that is where the trace starts from, and otherwise None.
    """

    def __init__(self, variables: list[str | None], initial: list[Tensor | None]) -> None:
        self._initial = initial
        self._variables: Iterator[str | None] = iter(variables)
        self._of_node: dict[fx.Node, Term] = {}
        self._made: dict[Hashable, Term] = {}

    def of(self, tensor: Tensor) -> Term:
        """The term of a tensor's present value."""
        node = reading.node_of(tensor)
        if node is None:
            return Term()
        if node not in self._of_node:
            for each in node.graph.nodes:
                if each not in self._of_node:
                    self._of_node[each] = self._new(each)
        return self._of_node[node]

    def at_build(self, tensor: Tensor) -> bool | None:
        """A boolean's value with the state as it is at the build. None if it needs more than that state."""
        found = _computed(tensor, self._initial)
        with reading.untraced():
            return None if found is None else bool(found.numpy())

    def constant(self, value: float, dtype: torch.dtype) -> Term:
        return self._made.setdefault((repr(value), dtype), Term(frozenset(), dtype, value=value))

    def _new(self, node: fx.Node) -> Term:
        result = node.meta.get("val")
        if node.op == "placeholder":
            key = next(self._variables)
            return Term(frozenset([key]), node.meta["val"].dtype, key=key) if key else Term()
        if node.op == "get_attr":
            held: Any = reading.constant_of(node)
            with reading.untraced():
                return self.constant(held.item(), held.dtype) if is_single(held) else Term()
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._of_node.__getitem__)  # type: ignore[arg-type]
        leaves = dispatch.leaves((args, kwargs))
        identity = (node.target, tuple(kwargs), *(each if isinstance(each, Term) else repr(each) for each in leaves))
        if identity not in self._made:
            is_scalar = isinstance(result, Tensor) and is_single(result) and dispatch.is_overload(node.target)
            self._made[identity] = self._scalar(node, tuple(args), dict(kwargs)) if is_scalar else Term()
        return self._made[identity]

    def _scalar(self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Term:
        name, dtype = node.target.overloadpacket.__name__, node.meta["val"].dtype
        if name in _FILLS:
            return self.constant(_FILLS[name], dtype)
        if name in ("all", "any") or name in _SAME_VALUE or name in _FILLED_FROM:
            position = _FILLED_FROM.get(name, 0)
            source = args[position]
            if not isinstance(source, Term):
                return self.constant(source, dtype)
            given = node.args[position].meta.get("val")
            if not is_single(given):
                return Term()
            return source if given.dtype == dtype else Term(source.variables, dtype, args=(source,))
        operands = [leaf for leaf in dispatch.leaves((args, kwargs)) if isinstance(leaf, Term)]
        is_pointwise = torch.Tag.pointwise in node.target.tags or name == "floor_divide"
        if not is_pointwise or any(each.variables is None for each in operands):
            return Term()
        variables = frozenset(key for each in operands for key in each.variables or ())
        return Term(variables, dtype, operator=node.target, args=args, kwargs=kwargs)
