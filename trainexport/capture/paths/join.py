"""Joining a routine's paths into one graph, which decides for itself which of them a call takes."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from trainexport.artifact.manifest import Path, reached_key
from trainexport.artifact.signature import Fields, Fixed, Items, Signature, Tree, leaves
from trainexport.capture import shapes
from trainexport.capture.decisions import samples
from trainexport.capture.encode import Port, number
from trainexport.capture.paths.masks import selecting_all_elsewhere
from trainexport.capture.paths.pool import Pool
from trainexport.capture.routines import Routine
from trainexport.capture.trace import PathTrace
from trainexport.capture.traced import Traced, TracedPath
from trainexport.errors import BuildError
from trainexport.execution.operators import dtype_name
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Output, Ref, Value
from trainexport.passes.guards.insertion import flag_key, with_flags

PATH: Port = ("metric", "path")
UPDATED: Port = ("metric", "updated")
_INTEGER = Value("number", "int64", ())


@dataclass
class _Outcome:
    """What a call gives on one path, or on any of several.

    ``writes`` has, for a key of the state, the flag under which it changes and its new value. ``absent`` are the
    inputs that hold zeros, as the objects lack them.
    """

    results: dict[Port, str] = field(default_factory=dict)
    writes: dict[str, tuple[str, str]] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)


def writes_of(graph: Graph) -> list[Output]:
    """The pending outputs that are not just the state that came in."""
    old = {port.key: port.value.name for port in graph.inputs if port.role == "state"}
    return [port for port in graph.outputs if port.role == "pending" and port.value != old.get(port.key)]


def _either_tree(first: Tree | None, second: Tree | None) -> Tree | None:
    """The structure that has all that either has. None may stand for any part."""
    if first in (None, Fixed(None)) or second in (None, Fixed(None), first):
        return second if first in (None, Fixed(None)) else first
    if isinstance(first, Fields) and isinstance(second, Fields):
        names = first.fields | second.fields
        return Fields({n: _either_tree(first.fields.get(n), second.fields.get(n)) or Fixed(None) for n in names})
    if isinstance(first, Items) and isinstance(second, Items) and len(first.items) == len(second.items):
        return Items(tuple(_either_tree(*pair) or Fixed(None) for pair in zip(first.items, second.items, strict=True)))
    raise BuildError("What it returns has another structure on another side of a branch. Return the same on both.")


def _signature(paths: Sequence[PathTrace]) -> Signature:
    """The batches that every path takes."""
    found = paths[0].signature
    for other in (path.signature for path in paths[1:]):
        if other.tensors != found.tensors:
            raise BuildError("One side of a branch pins a size that the other leaves dynamic. Make that axis static.")
        dims = {}
        for name, dim in found.dims.items():
            limits = [each for each in (dim.max, other.dims[name].max) if each is not None]
            dims[name] = replace(dim, min=max(dim.min, other.dims[name].min), max=min(limits, default=None))
        constraints = tuple(dict.fromkeys((*found.constraints, *other.constraints)))
        found = replace(found, dims=dims, constraints=constraints, outputs=_either_tree(found.outputs, other.outputs))
    return found


class _Joiner:
    """``paths`` are all that were traced, and ``whole`` are those on which the code does not raise."""

    def __init__(self, routine: Routine, paths: Sequence[PathTrace]) -> None:
        self.routine, self.paths = routine, paths
        self.whole = [path for path in paths if not path.failure]
        self.signature = _signature(self.whole)
        self._answers: Mapping[str, bool] = {}
        self.pool = Pool(self.signature.dims)
        self.taken = {id(path): self.pool.take(with_flags(self._pruned(path))) for path in self.whole}
        self.gradients = dict.fromkeys(port for each in self.taken.values() for port in each if port[0] == "gradient")

    def _pruned(self, path: PathTrace, *, is_forced: bool = False) -> Graph:
        outputs = (*(port for port in path.graph.outputs if port.role != "pending"), *writes_of(path.graph))
        tests = {port.key: port.value for port in outputs if port.role == "metric"}
        forks = [position for position in range(len(path.decisions)) if self._has_other_side(path, position)]
        branches = {tests[str(position)]: path.decisions[position].outcome for position in forks if not is_forced}
        return selecting_all_elsewhere(edit.prune(replace(path.graph, outputs=outputs)), branches)

    def _old(self, key: str) -> str:
        kinds = {name: kind for group in self.routine.groups for name, kind in group.keys.kinds.items()}
        held = self.routine.model.held.get(key)
        dtype, shape = (held.tensor.dtype, held.tensor.shape) if held else kinds.get(key, (torch.int64, ()))
        return self.pool.input(("state", key), Value(key, dtype_name(dtype), tuple(shape)))

    def _leaf(self, path: PathTrace) -> _Outcome:
        pool, found, always = self.pool, _Outcome(), self.pool.flag(True)
        for (role, key), name in self.taken[id(path)].items():
            if role == "pending":
                found.writes[key] = always, name
            elif role != "metric":
                found.results[role, key] = name
        for position, group in enumerate(self.routine.groups):
            start, end = path.start.forms[position], path.ends[position]
            if any(each.ends[position] != each.start.forms[position] for each in self.whole):
                found.writes[group.form_key] = always, pool.full(_INTEGER, end)
            present = set(group.keys_in(start))
            found.absent.update(self._old(key) for key in group.keys.kinds if key not in present)
        for _, key in self.gradients:
            if any(("gradient", key) not in taken for taken in self.taken.values()):
                has_gradient = float(("gradient", key) in found.results)
                found.results["gradient", reached_key(key)] = pool.full(Value("reached", "float32", ()), has_gradient)
        held = self.routine.model.held
        found.results[UPDATED] = pool.flag(any(key in held and held[key].kind == "parameter" for key in found.writes))
        found.results[PATH] = pool.full(_INTEGER, [id(each) for each in self.whole].index(id(path)))
        return found

    def _missing(self, port: Port, other: str) -> str:
        """What stands for a result on a path that does not give it."""
        like = self.pool.values[other]
        if port[0] == "fault":
            return self.pool.flag(True)
        return self.pool.full(like, number(math.nan) if port[0] != "gradient" and "float" in like.dtype else 0)

    def _either(self, test: str, first: _Outcome, second: _Outcome, where: str) -> _Outcome:
        pool, zeros = self.pool, (first.absent, second.absent)
        found = _Outcome(absent=first.absent & second.absent)
        for port in first.results | second.results:
            left = first.results.get(port) or self._missing(port, second.results[port])
            right = second.results.get(port) or self._missing(port, left)
            wider = torch.promote_types(*(getattr(torch, pool.values[name].dtype) for name in (left, right)))
            try:
                left, right = (pool.cast(name, dtype_name(wider)) for name in (left, right))
                found.results[port] = pool.choose(test, left, right, zeros)
            except BuildError as error:
                raise BuildError(
                    f"The {port[0]} {port[1]!r} must have one shape on both sides of {where}. {error}"
                ) from None
        for key in first.writes | second.writes:
            never = pool.flag(False)
            left_flag, left = first.writes.get(key) or (never, second.writes[key][1])
            right_flag, right = second.writes.get(key) or (never, left)
            found.writes[key] = pool.choose(test, left_flag, right_flag), pool.choose(test, left, right, zeros)
        return found

    def _guarded(self, outcome: _Outcome, passed: str, problem: str) -> _Outcome:
        count = sum(role == "fault" and key.endswith(f" {problem}.") for role, key in outcome.results)
        first: dict[Port, str] = {("fault", flag_key(f"{problem}.", count + 1)): passed}
        outcome.results = first | outcome.results
        return outcome

    def _by_decisions(self, paths: Sequence[PathTrace], depth: int) -> _Outcome | str:
        """Of paths that agree in their first ``depth`` decisions. It is the reason in words if they all fail."""
        if all(path.failure for path in paths):
            return paths[0].failure
        guards = []
        while depth < len(paths[0].decisions):
            decision, whole = paths[0].decisions[depth], next(path for path in paths if not path.failure)
            test, outcome = self.taken[id(whole)]["metric", str(depth)], whole.decisions[depth].outcome
            test = self.pool.flag(self._answers[test]) if test in self._answers else test
            same = [path for path in paths if path.decisions[depth].outcome == outcome]
            others = [path for path in paths if path.decisions[depth].outcome != outcome]
            depth += 1
            if any(not path.failure for path in others):
                sides = [self._by_decisions(each, depth) for each in ((same, others) if outcome else (others, same))]
                assert isinstance(sides[0], _Outcome) and isinstance(sides[1], _Outcome)
                found = self._either(test, sides[0], sides[1], f"the branch at {decision.site}")
                break
            guards.append(
                (test if outcome else self.pool.negated(test), others[0].failure if others else decision.refusal)
            )
            paths = same
        else:
            found = self._leaf(paths[0])
        for passed, problem in reversed(guards):
            found = self._guarded(found, passed, problem)
        return found

    def _by_forms(self, paths: Sequence[PathTrace], position: int) -> _Outcome | str:
        """Of paths that start from the same forms of the groups before this position."""
        if position == len(self.routine.groups):
            return self._by_decisions(paths, 0)
        *earlier, last = sorted({path.start.forms[position] for path in paths})
        found = self._by_forms([path for path in paths if path.start.forms[position] == last], position + 1)
        for form in reversed(earlier):
            own = self._by_forms([path for path in paths if path.start.forms[position] == form], position + 1)
            present = Ref(self._old(self.routine.groups[position].form_key))
            test = self.pool.make("aten.eq.Scalar", {"self": present, "other": form}, Value("in_form", "bool", ()))
            if isinstance(own, str):
                found = found if isinstance(found, str) else self._guarded(found, self.pool.negated(test), own)
            elif isinstance(found, str):
                found = self._guarded(own, test, found)
            else:
                found = self._either(test, own, found, "the first call and later ones")
        return found

    def _described(self, path: PathTrace) -> TracedPath:
        conditions, numbers = [], dict[str, int | float]()
        for group, form in zip(self.routine.groups, path.start.forms, strict=True):
            if len(group.forms) > 1:
                conditions.append(f"{group.form_key} is {form}")
                numbers[group.form_key] = form
        for position, decision in enumerate(path.decisions):
            if self._has_other_side(path, position):
                conditions.append(f"{decision.outcome} at {decision.site}")
        for key in sorted(path.consulted & path.start.ranges.keys()):
            found = samples.solve([key], path.conditions, path.start.ranges) or {}
            numbers = {name: float(values[0]) for name, values in found.items()} | numbers
        numbers = {
            key: int(value) if float(value).is_integer() else value
            for key, value in numbers.items()
            if abs(value) < 2**62
        }
        return TracedPath(
            Path(tuple(conditions), numbers, path.dims), path.answers, functools.partial(self._steered, path)
        )

    def _has_other_side(self, path: PathTrace, position: int) -> bool:
        outcomes = [decision.outcome for decision in path.decisions[: position + 1]]
        outcomes[-1] = not outcomes[-1]
        starts = [other for other in self.whole if other.start.forms == path.start.forms]
        return any([decision.outcome for decision in other.decisions[: position + 1]] == outcomes for other in starts)

    def _ports(self, answers: Mapping[str, bool]) -> dict[Port, str]:
        """The joined outputs. The tests in ``answers`` are not looked at, and go as that says."""
        self._answers = answers
        found, pool = self._by_forms(self.paths, 0), self.pool
        assert isinstance(found, _Outcome)
        ports = {port: name for port, name in found.results.items() if port[0] != "output"}
        ports |= {("output", key): found.results["output", key] for key in leaves(self.signature.outputs)}
        for key, (flag, name) in found.writes.items():
            ports["pending", key] = name if pool.fill_of(flag) is True else pool.where(flag, name, self._old(key))
        return ports

    def _steered(self, path: PathTrace) -> Graph:
        """A graph that takes this path whatever the data say. Its masks then select as they do on the path itself."""
        usual = self.taken[id(path)]
        self.taken[id(path)] = forced = self.pool.take(with_flags(self._pruned(path, is_forced=True)))
        on_data = {str(position): each.outcome for position, each in enumerate(path.decisions) if each.about == "data"}
        answers = {taken["metric", key]: outcome for key, outcome in on_data.items() for taken in (usual, forced)}
        graph = self.pool.graph(self._ports(answers))
        self.taken[id(path)] = usual
        return graph

    def traced(self) -> Traced:
        ports = self._ports({})
        graph = self.pool.graph({port: name for port, name in ports.items() if port != PATH})
        example = shapes.widened(self.routine.batch.tensors, self.routine.axes)
        written = [key for role, key in ports if role == "pending"]
        paths, chooser = [self._described(path) for path in self.whole], self.pool.graph({PATH: ports[PATH]})
        raising = [self._described(path) for path in self.paths if path.failure and not path.answers]
        return Traced(graph, self.signature, example, self.whole[0].floors, written, True, paths, chooser, raising)


def join(routine: Routine, paths: Sequence[PathTrace]) -> Traced:
    """The graph of all the paths. Its "pending" outputs are the state that a call may change."""
    for path in (path for path in paths if not path.failure):
        _require_same_types(routine, path.graph)
    if len(paths) > 1 or paths[0].decisions or routine.groups:
        return _Joiner(routine, paths).traced()
    graph, example = paths[0].graph, shapes.widened(routine.batch.tensors, routine.axes)
    outputs = (*(port for port in graph.outputs if port.role != "pending"), *writes_of(graph))
    written = [port.key for port in writes_of(graph)]
    return Traced(replace(graph, outputs=outputs), paths[0].signature, example, paths[0].floors, written)


def _require_same_types(routine: Routine, graph: Graph) -> None:
    """A plain attribute may change its type if no call reads it, which is not known yet."""
    values = graph.values()
    for port in writes_of(graph):
        held = routine.model.held.get(port.key)
        if held and (held.kind != "attribute" or routine.groups):
            require_same_type(port.key, held.tensor, values[port.value])


def require_same_type(key: str, before: torch.Tensor, after: Value) -> None:
    if (after.dtype, after.shape) != (dtype_name(before.dtype), tuple(before.shape)):
        raise BuildError(
            f"The model replaces {key!r} ({before.dtype}, {list(before.shape)}) with a tensor of another type "
            f"({after.dtype}, {list(after.dims)}). State must keep its dtype and shape from the start."
        )
