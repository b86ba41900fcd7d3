"""An exported program as a module that can be traced and run like the user's own."""

import importlib
import logging
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from trainexport._torch import tracing
from trainexport.capture.batch import Batch
from trainexport.capture.layers import at_layer
from trainexport.capture.shapes import Axes, Axis
from trainexport.errors import BuildError, first_line

HOW_TO_EXPORT = "torch.export.save(torch.export.export(model, example_args), 'model.pt2')"
STATIC_NOTE = (
    "The program was exported with static shapes. For other batch sizes, export it again with "
    "dynamic_shapes=({0: torch.export.Dim('batch')}, ...), one item for each input, and build again."
)


def _what_else(path: Path) -> str | None:
    """What a file is, if it is one of those that people mistake for a program."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            start = file.read(16)
        if start[8:9] == b"{":
            return "a safetensors file, which holds weights and no computation"
        return "a cut-off zip archive" if start.startswith(b"PK") else "not a .pt2 archive"
    with zipfile.ZipFile(path) as archive:
        names = [name.partition("/")[2] for name in archive.namelist()]
    if "constants.pkl" in names:
        return "a TorchScript file"
    if "data.pkl" in names:
        return "a torch.save file, such as a state dict, which holds no computation"
    if any(name.startswith("data/aotinductor") for name in names) and not any(n.startswith("models/") for n in names):
        return "an AOTInductor package, compiled for inference"
    return None


class _Causes(logging.Handler):
    """``torch.export.load`` logs the real cause of a failure, and raises something vaguer."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.errors += [record.exc_info[1]] if record.exc_info and record.exc_info[1] else []


def load_program(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise BuildError(f"{path} does not exist or is not a file. Expected a program saved with {HOW_TO_EXPORT}.")
    log, causes = logging.getLogger("torch.export"), _Causes()
    handlers, log.handlers, propagates, log.propagate = log.handlers, [causes], log.propagate, False
    try:
        if found := _what_else(path):
            raise BuildError(f"{path} is {found}. Expected a program saved with {HOW_TO_EXPORT}.")
        with path.open("rb") as file:
            return torch.export.load(file)
    except BuildError:
        raise
    except Exception as error:
        cause = first_line(causes.errors[0] if causes.errors else error)
        if "transformers" in cause and _import_output_classes(cause):
            return load_program(path)
        raise BuildError(
            f"Cannot read {path} with torch {torch.__version__}: {cause.rstrip('.')}. If another torch version "
            "wrote it, export it again with this one. If it names a class or an operator of yours, import that first."
        ) from error
    finally:
        log.handlers, log.propagate = handlers, propagates


def _import_output_classes(cause: str) -> bool:
    """A program that returns a Hugging Face output loads only once its class is imported. True if that was new."""
    named = re.search(r"\b(transformers(?:\.\w+)*)\.\w+", cause)
    if named is None or named[1] in sys.modules:
        return False
    try:
        importlib.import_module(named[1])
    except ImportError:
        return False
    return True


def require_distinct_inputs(program: ExportedProgram) -> None:
    """``torch.export`` takes one tensor that is passed twice for one input, and ignores the other from then on."""
    given = tracing.pytree.tree_leaves(program.example_inputs)
    inputs = [
        node for node in program.graph.find_nodes(op="placeholder") if node.name in program.graph_signature.user_inputs
    ]
    tensors = [each for each in given if isinstance(each, torch.Tensor)]
    nodes = [node for node in inputs if isinstance(node.meta.get("val"), torch.Tensor)]
    for node, tensor in zip(nodes, tensors, strict=False):
        twins = [other.name for other, each in zip(nodes, tensors, strict=False) if each is tensor and other.users]
        if twins and all("sym_size" in str(user.target) for user in node.users) and twins != [node.name]:
            raise BuildError(
                f"The program was exported with one tensor as both {node.name!r} and {twins[-1]!r}, so it reads only "
                "one of them. Export it again with a .clone() of that tensor."
            )


def graph_modules(module: torch.nn.Module) -> list[fx.GraphModule]:
    """The module and the bodies of its ``no_grad`` and autocast regions."""
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def layer_of(node: fx.Node) -> tuple[str, str]:
    """The name and the class of the innermost module that made a node."""
    name, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    return name.partition("@")[0], str(kind)


def _on_cpu(argument: Any) -> Any:
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def as_module(program: ExportedProgram) -> torch.nn.Module:
    """It shares the program's tensors, runs on the CPU, and says which layer it is in."""
    module = program.module()
    tracing.drop_input_checks(module)
    for part in graph_modules(module):
        current = None
        for node in list(part.graph.nodes):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _on_cpu)
            if getattr(node.target, "__name__", "") == "wrap_with_autocast":
                node.update_arg(0, "cpu")
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                part.graph.erase_node(node)
            elif node.op == "call_function" and "nn_module_stack" in node.meta and layer_of(node)[0] != current:
                with part.graph.inserting_before(node):
                    part.graph.call_function(at_layer, (current := layer_of(node)[0],))
        part.recompile()
    return module


def program_axes(program: ExportedProgram, module: Any, batch: Batch) -> Axes:
    """The axes that the program was exported with as dynamic."""
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    fakes = [each for each in inputs if isinstance(each, torch.Tensor)]
    keys = [key for key in batch.tensors if key.partition(".")[0] != batch.target]
    if [fake.dim() for fake in fakes] != [batch.tensors[key].dim() for key in keys]:
        raise BuildError(
            "The example's tensors are not those that the program was exported with. Leave out args and kwargs."
        )
    axes: Axes = {}
    for key, fake in zip(keys, fakes, strict=True):
        for position, size in enumerate(fake.shape):
            expression = None if isinstance(size, int) else tracing.expression_of(size)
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
            high = int(allowed.upper) if allowed.upper < 2**62 else None
            low = int(allowed.lower)  # an unbounded Dim.AUTO starts at 2 only because tracing does
            axes[key, position] = Axis(
                str(symbol), "", 1 if low < 2 or (low, high) == (2, None) else low, high, int(scale), int(offset)
            )
    return axes
