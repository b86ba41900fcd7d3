"""Marking each traced node with its phase and with the layer that it came from."""

import bisect
import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import nn

from trainexport._torch import autograd, dispatch, tracing

TAG = "trainexport"
_ACTIVE: contextvars.ContextVar["LayerTracker | None"] = contextvars.ContextVar("layers", default=None)


@torch.fx.node.has_side_effect
def at_layer(name: str) -> None:
    """Called from a program's flat graph, which has no modules left to hook."""
    if tracker := _ACTIVE.get():
        tracker.move([name])


class LayerTracker(dispatch.OperatorMode):
    """A backward operator belongs to the layer that made its autograd node, found by sequence number."""

    def __init__(self) -> None:
        super().__init__()
        self.phase = "forward"
        self.stack: list[str] = []
        self._starts: list[int] = [0]
        self._layers: list[str] = [""]

    def move(self, stack: list[str]) -> None:
        self.stack = stack
        self._starts.append(autograd.next_sequence_number())
        self._layers.append(stack[-1] if stack else "")

    @property
    def layer(self) -> str:
        running = autograd.running_sequence_number()
        if running is None:
            return self.stack[-1] if self.stack else ""
        return self._layers[bisect.bisect_right(self._starts, running) - 1]

    @contextlib.contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_ACTIVE.reset, _ACTIVE.set(self))
            for name, layer in module.named_modules():
                if name and not isinstance(layer, torch.jit.ScriptModule):
                    enter = layer.register_forward_pre_hook(
                        lambda *_, n=name: self.move([*self.stack, n]), prepend=True
                    )
                    stack.enter_context(enter)
                    stack.enter_context(layer.register_forward_hook(lambda *_: self.move(self.stack[:-1])))
            yield

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        found = operator(*args, **kwargs)
        if graph := tracing.graph_being_traced():
            for node in reversed(graph.nodes):
                if TAG in node.meta:
                    break
                node.meta[TAG] = (self.phase, self.layer)
        return found
