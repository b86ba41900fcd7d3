"""What a call gives back."""

from collections.abc import Sequence
from typing import Any

from trainexport.runtime.backend import Array
from trainexport.runtime.entry import Entry


class Result:
    """What a step, an evaluation or a flush gives."""

    __slots__ = ("_entry", "_values")

    def __init__(self, entry: Entry, values: Sequence[Array]) -> None:
        self._entry, self._values = entry, values

    @property
    def loss(self) -> Array:
        """The batch's loss, before any update, as a scalar tensor. A flush has none."""
        return None if self._entry.loss is None else self._values[self._entry.loss]

    @property
    def outputs(self) -> Any:
        """The model's outputs as plain dicts and tuples, or None where the build did not keep them."""
        return self._entry.outputs(self._values)

    def _metric(self, name: str) -> Any:
        position = self._entry.positions.get("metric", {}).get(name)
        return None if position is None else self._values[position]

    @property
    def skipped(self) -> bool:
        """Whether the batch changed nothing because its gradients were not finite (with ``skip_nonfinite``)."""
        return bool(self._metric("skipped"))

    @property
    def updated(self) -> bool:
        """Whether the optimizer took a step. It does not in the middle of an accumulation."""
        flag = self._metric("updated")
        return self._entry.writes and not self.skipped if flag is None else bool(flag)

    @property
    def grad_norm(self) -> Array | None:
        """The global norm before clipping. None without ``clip_grad_norm``, and in the middle of an accumulation."""
        return self._metric("grad_norm") if self.updated or self.skipped else None

    def __repr__(self) -> str:
        loss = "" if self.loss is None else f"loss={float(self.loss):.6g}, "
        return f"Result({loss}updated={self.updated})"
