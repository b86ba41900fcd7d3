"""An embedding's sparse gradient, and the momentum that SGD makes of it, are dense in an artifact."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.optim import Optimizer

from trainexport.capture.python_state.reachable import Walk


def make_dense(optimizers: Iterable[Optimizer], undo: contextlib.ExitStack | None = None) -> None:
    """Put a dense tensor in the place of each sparse one that these optimizers hold."""
    for optimizer in optimizers:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if parameter.is_leaf and (gradient := parameter.grad) is not None and gradient.is_sparse:
                parameter.grad = gradient.to_dense()
                if undo:
                    undo.callback(setattr, parameter, "grad", gradient)
            state = getattr(optimizer, "state", {}).get(parameter, {})
            for name, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Tensor) and value.is_sparse:
                    state[name] = value.to_dense()
                    if undo:
                        undo.callback(state.update, {name: value})


@contextlib.contextmanager
def dense_within(objects: object) -> Iterator[None]:
    """A context in which the optimizers among these objects hold nothing sparse."""
    reached = [place.value for place in Walk([("the state", objects)]).places.values()]
    with contextlib.ExitStack() as undo:
        make_dense((each for each in reached if isinstance(each, Optimizer) and hasattr(each, "param_groups")), undo)
        yield
