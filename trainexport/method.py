"""``Method``: a function beside the step, as ``build`` and ``build_step`` take it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Method:
    """A function to export beside the training step, which ``Trainer.call`` then runs on the trainer's state.

    It is captured as it stands: if it should run in eval mode or without gradients, it must see to that itself. It
    may change the state, as one that resets a hidden state or steps a scheduler does.

    Attributes:
        function: What to call, such as ``model.encode`` or a closure over the objects that are being trained.
        args: Its positional arguments for one example call. Only tensors may differ in later calls.
        kwargs: Its keyword arguments for that call.
        dynamic_shapes: The axes whose size may change, as for ``build``. By default, the first axis of each input may.
    """

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
