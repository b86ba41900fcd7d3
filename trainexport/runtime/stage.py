"""A Stage: part of a model, whose outputs' gradients arrive from outside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainexport.artifact.manifest import ACCUMULATED, input_gradient
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.artifact.signature import Fields, Fixed, Items, Leaf, Tree, fields_of, leaves
from trainexport.backends import registry
from trainexport.backends.protocol import Array, DeviceLike
from trainexport.errors import ArtifactError, InputError, some
from trainexport.ir import sizes
from trainexport.ir.graph import Value, bare_dims
from trainexport.runtime.result import Result
from trainexport.runtime.session import Session


@dataclass(eq=False)
class Saved:
    """The activations that one ``Stage.forward`` keeps for its backward pass.

    Pass it to the same stage's ``backward``, once, and before the weights change. That frees its memory. To give up a
    forward pass, simply drop it.
    """

    tensors: dict[str, Array] = field(repr=False)
    _origin: tuple["Stage", tuple[int, int]] | None = field(repr=False)  # with its weights' version; None once used
    _dims: dict[str, int] = field(repr=False)
    _by_keyword: bool = field(repr=False)

    @property
    def nbytes(self) -> int:
        """The bytes of memory that it keeps alive. Tensors that share memory count once."""
        storages = (tensor.untyped_storage() for tensor in self.tensors.values())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _gather(tree: Tree, value: object, found: dict[str, object]) -> bool:
    """Whether the value has the tree's structure, where None or a missing key may stand for any part.

    What it has at each leaf goes into ``found``, by key.
    """
    if value is None or isinstance(tree, Fixed):
        return True
    fields = fields_of(value)
    if isinstance(tree, Leaf):
        found[tree.key] = value
        return fields is None and not isinstance(value, list | tuple)
    if isinstance(tree, Items):
        if not isinstance(value, list | tuple) or len(value) != len(tree.items):
            return False
        return all(_gather(child, item, found) for child, item in zip(tree.items, value, strict=True))
    if fields is None or not fields.keys() <= tree.fields.keys():
        return False
    return all(_gather(tree.fields[name], item, found) for name, item in fields.items())


def _spread(tree: Tree, gradients: Mapping[str, Array]) -> object:
    """The gradients of one argument's tensors, in that argument's structure."""
    if isinstance(tree, Items):
        return tuple(_spread(item, gradients) for item in tree.items)
    if isinstance(tree, Fields):
        return {name: _spread(child, gradients) for name, child in tree.fields.items()}
    return gradients.get(input_gradient(tree.key)) if isinstance(tree, Leaf) else None


class Stage(Session):
    """A model without a loss, whose outputs' gradients arrive from outside. ``trainexport.load_stage`` makes one.

    It may be one part of a pipeline, or a network whose loss is computed elsewhere. Call ``forward``, then ``backward``
    with the gradients of its outputs, and then ``update``. Several forward passes may wait for their backward passes,
    and several backward passes may come before one update.
    """

    def __init__(self, artifact: Artifact, device: DeviceLike, seed: int | None) -> None:
        super().__init__(artifact, device, registry.find(registry.DEFAULT), seed)
        self._forward, self._backward = self._entry("forward"), self._entry("backward")
        self._tangents = {port.key: port.value for port in self._backward.graph.inputs if port.role == "tangent"}
        values = self._forward.graph.values()
        self._returned = [values[port.value] for port in self._forward.graph.returned()]

    def forward(self, /, *args: object, **kwargs: object) -> tuple[Any, Saved]:
        """Run the model on a batch, in training mode. Buffers such as BatchNorm's statistics move on.

        Args:
            args, kwargs: The model's arguments, as tensors or NumPy arrays.

        Returns:
            A pair of the model's outputs, as a tensor or as plain tuples and dicts of them, and the ``Saved`` that
            ``backward`` will need.

        Raises:
            InputError: The batch has the wrong structure, dtype or shape, or a value that the model would refuse.
                Nothing has changed.
        """
        with self._lock:
            results = self._forward(args, kwargs)
            pairs = zip(self._returned, results, strict=True)
            dims = {name: tensor.shape[axis] for value, tensor in pairs for axis, name in bare_dims(value)}
            layout = self._forward.layout
            saved = Saved(layout.by_role(results, "saved"), (self, self._weights_version()), dims, not args)
            return layout.outputs(results), saved

    def backward(self, saved: Saved, output_grads: object) -> Any:
        """Run the backward pass of one ``forward``, and add the parameters' gradients to those since the last update.

        Args:
            saved: The second result of that ``forward``. It can be used once.
            output_grads: The gradients of the loss with respect to the outputs, in the outputs' structure. None
                stands for zeros.

        Returns:
            The gradients of the inputs: a tuple with an item for each argument of ``forward``, or a dict if all went by
            keyword. An input without a gradient has None. It can go straight into the previous stage's ``backward``.

        Raises:
            InputError: ``saved`` has been used, is another stage's or is from before the weights last changed, or the
                gradients do not fit the outputs. Nothing has changed.
        """
        with self._lock:
            self._require_usable(saved)
            given = self._by_output(output_grads)
            tangents = {key: self._tangent(key, value, given.get(key), saved) for key, value in self._tangents.items()}
            ports = self._backward.graph.arguments()
            results = self._use_up(saved, [(saved.tensors if p.role == "saved" else tangents)[p.key] for p in ports])
        gradients = self._backward.layout.by_role(results, "gradient")
        found = {p.name: _spread(p.tree, gradients) for p in self._forward.signature.parameters if not p.optional}
        return found if saved._by_keyword else tuple(found.values())

    def update(self) -> Result:
        """Let the optimizer update the weights with the sum of the gradients since the last update, and clear them.

        For a mean over several batches, divide the loss by their number. Finish every backward pass first, as a
        ``Saved`` from before the update cannot be used after it.

        Returns:
            A ``Result``, which has no loss.
        """
        with self._lock:
            entry = self._entry("flush")
            return Result(entry.layout, entry.run())

    def _weights_version(self) -> tuple[int, int]:
        """It differs after each update, and after each load of weights or of a checkpoint."""
        return self._loads, self.updates

    def _use_up(self, saved: Saved, arguments: Sequence[Array]) -> Sequence[Array]:
        """Run the backward pass. After an interrupt, ``saved`` is still usable only if no gradient was added."""
        origin, passes = saved._origin, int(self._runner.read(ACCUMULATED))
        try:
            saved._origin = None
            results = self._backward.run(*arguments)
        except BaseException:
            if int(self._runner.read(ACCUMULATED)) == passes:
                saved._origin = origin
            raise
        saved.tensors = {}
        return results

    def _require_usable(self, saved: Saved) -> None:
        if not isinstance(saved, Saved):
            raise InputError(f"Expected the second result of this stage's forward, and found a {type(saved).__name__}.")
        if saved._origin is None:
            raise InputError("These saved values have been through backward already. Call forward again.")
        if saved._origin[0] is not self:
            raise InputError("These saved values come from another stage's forward.")
        if saved._origin[1] != self._weights_version():
            raise InputError(
                "The weights have changed since this forward pass, so its gradients would be wrong. "
                "Finish every backward pass before update()."
            )

    def _by_output(self, grads: object) -> dict[str, object]:
        """The caller's gradients, by the key of each output.

        They may also come as a flat sequence, for all outputs or for those that have a gradient.
        """
        tree, found = self._forward.signature.outputs or Fixed(None), dict[str, object]()
        if _gather(tree, grads, found):
            return found
        fields = fields_of(grads)
        flat = list(fields.values()) if fields else [grads]
        if isinstance(grads, list | tuple):
            flat = list(grads)
        for keys in (list(leaves(tree)), list(self._tangents)):
            if len(flat) == len(keys) and (len(keys) == 1 or fields is None):
                return dict(zip(keys, flat, strict=True))
        raise InputError(
            f"Expected gradients in the structure of the stage's outputs ({some(leaves(tree), 20)}), "
            f"and found a {type(grads).__name__} of {len(flat)}."
        )

    def _tangent(self, key: str, value: Value, given: object, saved: Saved) -> Array:
        """The gradient of one output, checked against its dtype and shape, or zeros if none was ``given``."""
        known = all(isinstance(size, int) or sizes.names(size) <= saved._dims.keys() for size in value.dims)
        shape = [sizes.evaluate(size, saved._dims) for size in value.dims] if known else None
        if given is None and shape is not None:
            return self._runner.zeros(shape, value.dtype)
        try:
            tensor = self._runner.accept(given, value.dtype)
        except TypeError as found:
            raise InputError(f"Expected the gradient of {key!r} to be {value.dtype}, and found {found}.") from None
        if shape is not None and list(tensor.shape) != shape:
            raise InputError(f"Expected the gradient of {key!r} to have shape {shape}, and found {list(tensor.shape)}.")
        return tensor


def load_stage(path: StrPath, device: DeviceLike = "cpu", seed: int | None = 0) -> Stage:
    """Open an artifact that ``build_stage`` wrote. It runs on the fx backend, and does not need the model's code.

    Args:
        path: The artifact's folder, or a zip of it.
        device: "cpu", "cuda" or "cuda:N".
        seed: Starts the stage's own random stream, which dropout and all other draws come from. None takes one from
            the operating system.

    Returns:
        A new ``Stage``, with the weights and the optimizer's state as they were at the build.

    Raises:
        ArtifactError: The artifact is missing, damaged, of a newer format or not a stage, or this machine lacks torch
            or the device.
        InputError: The device or the seed is not valid.
    """
    artifact = Artifact(path)
    if artifact.manifest.kind != "stage":
        raise ArtifactError(f"{artifact.path} is a whole training step, not a stage. Open it with trainexport.load.")
    return Stage(artifact, device, seed)
