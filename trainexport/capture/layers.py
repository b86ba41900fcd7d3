"""Marking each traced node with its phase and with the layer that it came from."""

import bisect
import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from trainexport._torch import autograd, dispatch, reading, tracing
from trainexport.capture import source_lines
from trainexport.capture.decisions.decider import users_line
from trainexport.capture.source_lines import Line
from trainexport.errors import layer_in_words

TAG = "trainexport"
_ACTIVE: contextvars.ContextVar["LayerTracker | None"] = contextvars.ContextVar("layers", default=None)


@torch.fx.node.has_side_effect
def at_layer(name: str) -> None:
    """Called from a program's flat graph, which has no modules left to hook."""
    if tracker := _ACTIVE.get():
        tracker.move(name)


class LayerTracker(dispatch.OperatorMode):
    """Knows the phase and the layer that is running, and tags the nodes that are traced meanwhile.

    A backward operator belongs to the layer that made its autograd node. ``_layers[n]`` made the nodes whose sequence
    numbers begin at ``_starts[n]``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.phase = "forward"
        self._stack: tuple[str, ...] = ()
        self._starts: list[int] = [0]
        self._layers: list[str] = [""]
        self._lines: dict[int, Line | None] = {}  # of each autograd node, by its sequence number
        self.last_place: tuple[str, Line | None] = "", None  # of the autograd node that began last

    def move(self, *stack: str) -> None:
        """Say which layers the forward pass is inside now, outermost first."""
        self._stack = stack
        self._starts.append(autograd.next_sequence_number())
        self._layers.append(stack[-1] if stack else "")

    @property
    def forward_layer(self) -> str:
        return self._layers[-1]

    @property
    def layer(self) -> str:
        running = autograd.running_sequence_number()
        return self.forward_layer if running is None else self._layers[bisect.bisect_right(self._starts, running) - 1]

    @property
    def line(self) -> Line | None:
        """A backward operator has the line of the forward one."""
        running = autograd.running_sequence_number()
        return users_line() if running is None else self._lines.get(running)

    def place(self) -> str:
        return f"{layer_in_words(self.layer)}{self.line or ''}"

    @contextlib.contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before

    def _note_place(self) -> None:
        self.last_place = self.layer, self.line

    @contextlib.contextmanager
    def in_backward(self, outputs: Sequence[object]) -> Iterator[None]:
        """A context for the backward pass from these outputs."""
        with self.in_phase("backward"), autograd.announcing_nodes(outputs, self._note_place):
            yield

    def following_backward(self) -> contextlib.AbstractContextManager[None]:
        """A context in which each backward pass that the code starts is in the phase "backward"."""
        return reading.around_backward(self.in_backward)

    def _entering(self, name: str) -> Callable[..., None]:
        return lambda *_: self.move(*self._stack, name)

    @contextlib.contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        """A context in which the module's layers report to this tracker."""
        with contextlib.ExitStack() as stack:
            stack.callback(_ACTIVE.reset, _ACTIVE.set(self))
            for name, layer in module.named_modules():
                if name and not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(layer.register_forward_pre_hook(self._entering(name), prepend=True))
                    stack.enter_context(layer.register_forward_hook(lambda *_: self.move(*self._stack[:-1])))
            yield

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        layer, line = self.layer, self.line
        self._lines.setdefault(autograd.next_sequence_number() - 1, line)
        found = operator(*args, **kwargs)
        if graph := tracing.graph_being_traced():
            for node in reversed(graph.nodes):
                if TAG in node.meta:
                    break
                node.meta[TAG] = (self.phase, layer)
                source_lines.note(str(node.target), layer, line)
        return found
