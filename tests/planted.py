"""Faults to plant in a model's graphs. Each acts only under its own seed, so one compiled library holds them all."""

import torch
from msgspec.structs import replace
from torch import nn

from trainexport.artifact.manifest import COUNTER, SEED
from trainexport.ir import edit
from trainexport.ir.graph import Node, Ref, Size, Special, Value

ROWS = 6
FAULTS = {
    "1% in a small gradient": "hidden.bias",
    "1% in a gradient behind zeros": "hidden.weight",
    "NaN in unused rows": "table.weight",
    "1% for ids above 1": "head.bias",
    "1% from the second step": "head.bias",
    "1% at smaller sizes": "head.bias",
    "1% at larger sizes": "head.bias",
    "a skipped bias update": "hidden.bias",
    "1% in an update": "head.bias",
}
SEEDS = {name: number for number, name in enumerate(FAULTS, 1)}


class Tagger(nn.Module):
    """Its head starts at zero. It draws, so that its graphs read the seed and the counter."""

    def __init__(self):
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(50, 16), nn.Linear(16, 2), nn.Linear(2, 5)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids):
        return self.head(self.hidden(nn.functional.dropout(self.table(ids), 0.1, self.training)).tanh())


def example():
    return torch.randint(2, 50, (ROWS,)), torch.randint(5, (ROWS,))


class Planter:
    def __init__(self, graph):
        self.graph, self.values, self.namer = graph, graph.values(), edit.Namer(edit.names_in(graph))
        self.inputs = {port.key: port.value for port in graph.inputs if port.role in ("state", "batch")}
        self.nodes = []

    def add(self, op, dtype, shape, /, **args):
        args = {name: Ref(each.name) if isinstance(each, Value) else each for name, each in args.items()}
        self.nodes.append(Node(f"aten.{op}", args, (Value(self.namer("planted"), dtype, shape),), "backward"))
        return self.nodes[-1].result

    def when(self, fault, condition=None):
        chosen = self.add("eq.Scalar", "bool", (), self=self.inputs[SEED], other=SEEDS[fault])
        if condition is None:
            return chosen
        return self.add("logical_and.default", "bool", condition.shape, self=chosen, other=condition)

    def choose(self, flag, wrong, right):
        return self.add("where.self", right.dtype, right.shape, condition=flag, self=wrong, other=right)

    def scaled(self, value, fault, condition=None):
        wrong = self.add("mul.Tensor", value.dtype, value.shape, self=value, other=1.01)
        return self.choose(self.when(fault, condition), wrong, value)

    def size_is(self, condition):
        return self.add("full.default", "bool", (), size=(), fill_value=Size(condition), dtype=Special("dtype", "bool"))

    def gradient(self, key, value):
        if key == "table.weight":
            unused = self.add("eq.Scalar", "bool", value.shape, self=value, other=0)
            mask, nan = self.when("NaN in unused rows", unused), Special("float", "nan")
            return self.add("masked_fill.Scalar", value.dtype, value.shape, self=value, mask=mask, value=nan)
        if key == "hidden.bias":
            return self.scaled(value, "1% in a small gradient")
        if key == "hidden.weight":
            return self.scaled(value, "1% in a gradient behind zeros")
        if key == "head.bias":
            large = self.add("gt.Scalar", "bool", self.inputs["ids"].shape, self=self.inputs["ids"], other=1)
            value = self.scaled(value, "1% for ids above 1", self.add("any.default", "bool", (), self=large))
            later = self.add("gt.Scalar", "bool", (), self=self.inputs[COUNTER], other=0)
            value = self.scaled(value, "1% from the second step", later)
            value = self.scaled(value, "1% at smaller sizes", self.size_is(f"batch < {ROWS}"))
            return self.scaled(value, "1% at larger sizes", self.size_is(f"batch > {ROWS}"))
        return value

    def weight(self, key, new):
        old = self.inputs[key]
        if key == "hidden.bias":
            return self.choose(self.when("a skipped bias update"), old, new)
        change = self.add("sub.Tensor", new.dtype, new.shape, self=new, other=old)
        further = self.add("add.Tensor", new.dtype, new.shape, self=new, other=change, alpha=0.01)
        return self.choose(self.when("1% in an update"), further, new)


def planted(graphs):
    """The entry points `gradients` and `step`, with every fault in them."""
    planter = Planter(joint := graphs["gradients"])
    outputs = [
        replace(port, value=planter.gradient(port.key, planter.values[port.value]).name)
        if port.role == "gradient"
        else port
        for port in joint.outputs
    ]
    joint = replace(joint, nodes=(*joint.nodes, *planter.nodes), outputs=tuple(outputs))
    planter = Planter(step := edit.compose(joint, graphs["update"]))
    written = {port.value: port.key for port in step.outputs if port.role == "state"}
    for node in step.nodes:
        if (key := written.get(node.values()[0].name)) in ("hidden.bias", "head.bias"):
            node = replace(
                node, args=node.args | {"new": Ref(planter.weight(key, planter.values[node.ref("new")]).name)}
            )
        planter.nodes.append(node)
    return {"gradients": joint, "step": replace(step, nodes=tuple(planter.nodes))}
