"""From a graph that gives the state's next values to one that writes them, unless the batch is at fault."""

from collections.abc import Mapping

from trainexport.artifact.manifest import COUNTER, UPDATES
from trainexport.ir import edit
from trainexport.ir.builder import FULL, Builder, full_arguments
from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Value
from trainexport.passes.naming import name_values

_FLAG, _COUNT = Value("accepted", "bool", ()), Value("count", "int64", ())


class _Committer(Builder):
    def __init__(self, graph: Graph, fault: str) -> None:
        super().__init__(graph)
        self.at = Node("", {}, (), "update")
        self.producers = graph.producers()
        self.inputs = list(graph.inputs)
        self.outputs = [port for port in graph.outputs if port.role != "pending"]
        self._old = {port.key: port.value for port in graph.inputs if port.role == "state"}
        self._accepted = self.value("aten.eq.Scalar", {"self": Ref(fault), "other": 0}, _FLAG)
        self._flags: dict[str | None, Value] = {None: self._accepted}

    def old(self, key: str, like: Value) -> Value:
        if key not in self._old:
            self._old[key] = self.fresh(like)
            self.inputs.insert(0, Input("state", key, self._old[key]))
        return self._old[key]

    def commit(self, key: str, new: Value, condition: str | None) -> None:
        if condition not in self._flags:
            operands: Mapping[str, Value | Ref] = {"self": self._accepted, "other": Ref(str(condition))}
            self._flags[condition] = self.value("aten.logical_and.default", operands, _FLAG)
        args = {"when": self._flags[condition], "new": new, "old": self.old(key, new)}
        self.outputs.append(Output("state", key, self.value("trainexport.commit", args, new).name))

    def count(self, key: str, condition: str | None) -> None:
        one = self.value(FULL, full_arguments(_COUNT, 1), _COUNT)
        self.commit(
            key, self.value("aten.add.Tensor", {"self": self.old(key, _COUNT), "other": one}, _COUNT), condition
        )

    def write(self, key: str, name: str) -> None:
        """A value that only some paths change is written only on those, so the others can skip its work."""
        new, node = self.values[name], self.producers.get(name)
        is_choice = node and node.op == "aten.where.self" and self.values[node.ref("condition")].type == _FLAG.type
        if (
            node
            and is_choice
            and node.ref("other") == self.old(key, new).name
            and self.values[node.ref("self")].type == new.type
        ):
            self.commit(key, self.values[node.ref("self")], node.ref("condition"))
        else:
            self.commit(key, new, None)


def with_commits(graph: Graph, *, is_step: bool) -> Graph:
    """Needs "pending" and "fault" outputs. A step counts its calls and its updates, and a method only its draws."""
    results = {(port.role, port.key): port.value for port in graph.outputs}
    build = _Committer(graph, results["fault", "fault"])
    if is_step or any(node.op == "trainexport.random_key" for node in graph.nodes):
        build.count(COUNTER, None)
    for port in graph.outputs:
        if port.role == "pending":
            build.write(port.key, port.value)
    if is_step:
        updated = build.producers[results["metric", "updated"]]
        is_always = updated.op == FULL and updated.args["fill_value"] is True
        build.count(UPDATES, None if is_always else updated.result.name)
        if is_always:
            build.outputs = [port for port in build.outputs if port.role != "metric"]
    return name_values(edit.prune(Graph(tuple(build.inputs), (*graph.nodes, *build.nodes), tuple(build.outputs))))
