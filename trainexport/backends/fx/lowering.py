"""From a stored graph to a function that runs it on one of this machine's devices."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import torch

from trainexport.backends.fx import codegen, pipeline
from trainexport.backends.fx.kernels import products
from trainexport.backends.fx.target import Target
from trainexport.execution import interpreter
from trainexport.ir.graph import Graph

_OWN_MASKS = contextvars.ContextVar("own_masks", default=True)


@contextlib.contextmanager
def same_masks_as_cpu() -> Iterator[None]:
    """Graphs that are lowered in this context leave attention with dropout unfused, for a check to compare."""
    token = _OWN_MASKS.set(False)
    try:
        yield
    finally:
        _OWN_MASKS.reset(token)


def target_of(device: torch.device, state: Mapping[str, torch.Tensor]) -> Target:
    """This machine, as it is set now, with the layouts of this state."""
    if device.type == "cuda":
        return Target(
            "cuda",
            capability=torch.cuda.get_device_capability(device),
            has_cudnn=torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled,
            has_flash_attention=torch.backends.cuda.is_flash_attention_available()
            and torch.backends.cuda.flash_sdp_enabled(),
            host_state=frozenset(key for key, tensor in state.items() if tensor.is_cpu),
            own_masks=_OWN_MASKS.get(),
        )
    strided = frozenset(key for key, tensor in state.items() if not tensor.is_contiguous())
    return Target(
        device.type, torch.get_num_threads(), products.onednn_is_faster(), strided, torch.backends.mkldnn.is_available()
    )


def lower(
    graph: Graph,
    state: Mapping[str, torch.Tensor],
    device: torch.device,
    target: Target | None = None,
    on_gradient: codegen.OnGradient | None = None,
) -> codegen.Function:
    """A function of the graph's arguments that updates ``state`` in place and returns the other outputs."""
    schedule = pipeline.schedule(graph, target or target_of(device, state))
    scope = {port.value.name: state[port.key] for port in schedule.graph.inputs if port.role == "state"}
    for node in schedule.hoisted:
        interpreter.run_node(node, scope, device)
    used = {*schedule.results, *(block.when for block in schedule.blocks)}
    used.update(name for node in schedule.nodes() for name in node.reads())
    bound = {name: value for name, value in scope.items() if name in used}
    return codegen.generate(schedule, bound, device, on_gradient)
