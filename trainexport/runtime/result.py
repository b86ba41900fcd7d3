"""What a call gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainexport.artifact.signature import Tree, fill
from trainexport.backends.protocol import Array


@dataclass(frozen=True)
class Layout:
    """What each of the tensors that an entry point returns is. It is plain data, so a Result can be pickled."""

    positions: Mapping[str, Mapping[str, int]]  # by role, and then by key
    output_tree: Tree | None
    writes_state: bool

    def by_role(self, values: Sequence[Array], role: str) -> dict[str, Array]:
        return {key: values[position] for key, position in self.positions.get(role, {}).items()}

    def outputs(self, values: Sequence[Array]) -> Any:
        """The model's outputs in their own structure, or None if the graph keeps none."""
        return self.output_tree and fill(self.output_tree, self.by_role(values, "output").__getitem__)


class Result:
    """What ``Trainer.step``, ``Trainer.evaluate``, ``Trainer.flush`` and ``Stage.update`` return.

    Its properties are read-only, and it can be pickled.
    """

    __slots__ = ("_layout", "_values")

    def __init__(self, layout: Layout, values: Sequence[Array]) -> None:
        self._layout, self._values = layout, values

    def __reduce__(self) -> tuple[type["Result"], tuple[Layout, Sequence[Array]]]:
        return Result, (self._layout, self._values)

    def _find(self, role: str, key: str) -> Array | None:
        position = self._layout.positions.get(role, {}).get(key)
        return None if position is None else self._values[position]

    @property
    def loss(self) -> Array:
        """The batch's loss from before any update, as a scalar tensor. ``float(result.loss)`` gives the number.

        It is None after ``Trainer.flush`` and ``Stage.update``, which take no batch. For your own step, it
        is what that returned if that is one number, or else its "loss", and otherwise None.
        """
        return self._find("loss", "loss")

    @property
    def outputs(self) -> Any:
        """What the model returned, as a tensor or as plain tuples and dicts of them.

        After a step it is None, unless the artifact was built with ``outputs=True`` or by ``build_step``.
        """
        return self._layout.outputs(self._values)

    @property
    def skipped(self) -> bool:
        """Whether the batch was left out because its gradients were not finite. Only ``skip_nonfinite`` does that."""
        return bool(self._find("metric", "skipped"))

    @property
    def updated(self) -> bool:
        """Whether the optimizer took a step. It takes none in the middle of an accumulation, or for a skipped batch."""
        if (flag := self._find("metric", "updated")) is not None:
            return bool(flag)
        return self._layout.writes_state and not self.skipped

    @property
    def grad_norm(self) -> Array | None:
        """The norm of all gradients together, from before clipping, as a scalar tensor.

        It is None if the artifact was built without ``clip_grad_norm``, and in the middle of an accumulation.
        """
        return self._find("metric", "grad_norm") if self.updated or self.skipped else None

    def __repr__(self) -> str:
        loss = "" if self.loss is None else f"loss={float(self.loss):.6g}, "
        return f"Result({loss}updated={self.updated})"
