"""An exported program as a module that can be traced and run like the user's own."""

from collections.abc import Iterator

import torch
from torch import fx
from torch.export import ExportedProgram

from trainexport._torch import dispatch, exported, fakes
from trainexport.capture.batch import Batch
from trainexport.capture.layers import at_layer
from trainexport.capture.shapes import Axes, Axis
from trainexport.errors import BuildError

STATIC_NOTE = (
    "The program was exported with static shapes. For other batch sizes, export it again with "
    "dynamic_shapes=({0: torch.export.Dim('batch')}, ...), one item for each input, and build again."
)


def _tensor_inputs(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), torch.Tensor)]


def require_distinct_inputs(program: ExportedProgram) -> None:
    """``torch.export`` takes one tensor that is passed twice for one input, and ignores the other from then on."""
    tensors = dispatch.tensors_in(program.example_inputs)
    inputs = [node for node in _tensor_inputs(program.graph) if node.name in program.graph_signature.user_inputs]
    for node, tensor in zip(inputs, tensors, strict=False):
        twins = [other.name for other, each in zip(inputs, tensors, strict=False) if each is tensor and other.users]
        if twins and all("sym_size" in str(user.target) for user in node.users) and twins != [node.name]:
            raise BuildError(
                f"The program was exported with one tensor as both {node.name!r} and {twins[-1]!r}, so it reads only "
                "one of them. Export it again with a .clone() of that tensor."
            )


def graph_modules(module: torch.nn.Module) -> list[fx.GraphModule]:
    """The module and the bodies of its ``no_grad`` and autocast regions."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def nodes(module: torch.nn.Module) -> Iterator[fx.Node]:
    return (node for part in graph_modules(module) for node in part.graph.nodes if node.op == "call_function")


def layer_of(node: fx.Node) -> tuple[str, str]:
    """The name and the class of the innermost module that made a node."""
    name, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
    return name.partition("@")[0], str(kind)


def _on_cpu(argument: fx.node.Argument) -> fx.node.Argument:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def as_module(program: ExportedProgram) -> fx.GraphModule:
    """A module that shares the program's tensors, runs on the CPU, and says which layer it is in."""
    module = program.module()
    exported.drop_input_checks(module)
    for part in graph_modules(module):
        current = None
        for node in list(part.graph.nodes):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _on_cpu)
            if exported.is_autocast_region(node) and node.args[0] != "cuda":
                node.update_arg(0, "cpu")
            if exported.is_metadata_check(node):
                part.graph.erase_node(node)
            elif node.op == "call_function" and "nn_module_stack" in node.meta and layer_of(node)[0] != current:
                with part.graph.inserting_before(node):
                    part.graph.call_function(at_layer, (current := layer_of(node)[0],))
        part.recompile()
    return module


def program_axes(program: ExportedProgram, module: torch.nn.Module, batch: Batch) -> Axes:
    """The axes that the program was exported with as dynamic."""
    traced = [node.meta["val"] for node in _tensor_inputs(graph_modules(module)[0].graph)]
    keys = [key for key in batch.tensors if key not in batch.target_keys]
    if [fake.dim() for fake in traced] != [batch.tensors[key].dim() for key in keys]:
        raise BuildError(
            "The example's tensors are not those that the program was exported with. Leave out args and kwargs."
        )
    axes: Axes = {}
    for key, fake in zip(keys, traced, strict=True):
        for position, size in enumerate(fake.shape):
            expression = None if isinstance(size, int) else fakes.expression_of(size)
            if expression is None or not expression.free_symbols:
                if (found := batch.tensors[key].shape[position]) != int(size):
                    raise BuildError(
                        f"Axis {position} of {key!r} is {size} in the program, and {found} in the example."
                    )
                continue
            symbol = min(expression.free_symbols, key=str)
            offset, scale = expression.subs(symbol, 0), expression.coeff(symbol)
            if not (offset.is_Integer and scale.is_Integer and symbol in program.range_constraints):
                axes[key, position] = Axis(f"{key}/{position}")  # the program's guards tie it to the others
                continue
            allowed = program.range_constraints[symbol]
            low, high = int(allowed.lower), fakes.upper_limit(allowed.upper)
            # An unbounded Dim.AUTO starts at 2 only because tracing does.
            low = 1 if low < 2 or (low, high) == (2, None) else low
            axes[key, position] = Axis(str(symbol), "", low, high, int(scale), int(offset))
    return axes
