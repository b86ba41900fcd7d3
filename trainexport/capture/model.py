"""The tensors of the user's module, and borrowing that module without leaving a mark on it."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from trainexport._torch import modules
from trainexport.artifact.tensors import STORABLE
from trainexport.capture.batch import cpu_copy
from trainexport.capture.cuda.devices import attributes_on_the_cpu, on_the_cpu
from trainexport.capture.frozen.lending import LentWeights, NotFrozen
from trainexport.capture.python_state.reachable import Root
from trainexport.capture.python_state.snapshot import Snapshot, restoring
from trainexport.errors import BuildError, layer_in_words
from trainexport.execution.operators import dtype_name

Kind = Literal["parameter", "buffer", "attribute"]
_TABLES: dict[Kind, str] = {"parameter": modules.PARAMETERS, "buffer": modules.BUFFERS, "attribute": "__dict__"}


@dataclass
class ModelTensor:
    """One distinct tensor. ``places`` are the (table, name) pairs that hold it; a tied tensor has several."""

    tensor: torch.Tensor
    kind: Kind
    names: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, object], str]] = field(default_factory=list)

    def put(self, tensor: torch.Tensor) -> None:
        for table, name in self.places:
            table[name] = tensor

    def current(self) -> object:
        """What the module holds now: forward may have assigned another tensor."""
        table, name = self.places[0]
        return table.get(name)


def _identity(tensor: torch.Tensor, by_memory: bool) -> Hashable:
    if by_memory and tensor.numel():
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _require_storable(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise BuildError(f"{name!r} belongs to a lazy layer and has no shape yet. Call the model once, then build.")
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if tensor.is_meta or tensor.layout is not torch.strided or not plain or dtype_name(tensor.dtype) not in STORABLE:
        raise BuildError(
            f"Expected {name!r} to be a dense tensor that holds its data, in one of {', '.join(sorted(STORABLE))}, and "
            f"found a {type(tensor).__name__} of {dtype_name(tensor.dtype)} ({tensor.layout}) on {tensor.device}."
        )


class Model:
    """A module and its tensors. ``held`` has each tensor once, under its first name, to which ``key_of`` maps all.

    A loaded program shows its ties ``by_memory`` alone.
    Borrowing moves that memory, so a second module of the same program takes its ties from the one it is ``like``.
    Tensors that are plain attributes count only ``with_attributes``.
    While it is borrowed it has copies of its tensors, except for the frozen weights that are ``lent``.
    """

    def __init__(
        self, module: nn.Module, by_memory: bool = False, like: "Model | None" = None, with_attributes: bool = True
    ) -> None:
        self.module = module
        self.lent = LentWeights({}, {})
        self.left_on_the_cpu = attributes_on_the_cpu(module)
        self._loaded: dict[str, int] = {}  # the address that each lent weight was given
        self._trains_in_train_mode = module.training
        found: dict[Hashable, ModelTensor] = {}
        layers = list(module.named_modules(remove_duplicate=False))
        for kind, table_name in _TABLES.items():
            for prefix, layer in layers if with_attributes or kind != "attribute" else ():
                table = getattr(layer, table_name)
                for name, tensor in table.items():
                    if isinstance(tensor, torch.Tensor):
                        full_name = f"{prefix}.{name}" if prefix else name
                        _require_storable(full_name, tensor)
                        known = like.key_of.get(full_name) if like and by_memory else None
                        held = found.setdefault(known or _identity(tensor, by_memory), ModelTensor(tensor, kind))
                        held.names.append(full_name)
                        held.places.append((table, name))
        self.held = {held.names[0]: held for held in found.values()}
        self.key_of: dict[str, str] = {name: key for key, held in self.held.items() for name in held.names}
        self._shapes = {key: held.tensor.shape for key, held in self.held.items() if held.kind == "buffer"}

    def resized_buffers(self) -> list[str]:
        return [key for key, shape in self._shapes.items() if self.held[key].tensor.shape != shape]

    def key_like(self, twin: ModelTensor) -> str | None:
        """The key of the tensor that shares a name with ``twin``, which belongs to another form of this model."""
        return next((self.key_of[name] for name in twin.names if name in self.key_of), None)

    def state_dict_keys(self) -> dict[str, list[str]]:
        """For each held tensor, the keys that ``state_dict`` gives it."""
        by_id = {id(table[name]): key for key, held in self.held.items() for table, name in held.places}
        keys: dict[str, list[str]] = {key: [] for key in self.held}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if key := by_id.get(id(tensor), self.key_of.get(name)):
                keys[key].append(name)
        return keys

    @property
    def is_evaluating(self) -> bool:
        """Whether the build has put the module into eval mode, where its weights stand still."""
        return self._trains_in_train_mode and not self.module.training

    def tensors(self) -> list[torch.Tensor]:
        """Those that ``borrowed`` and ``load`` look after."""
        return [held.tensor for held in self.held.values()]

    def names(self) -> dict[int, str]:
        """The key of each of those, by its id."""
        return {id(held.tensor): key for key, held in self.held.items()}

    def roots(self) -> list[Root]:
        """Where its Python-side state starts: each layer, and the hooks that torch calls for all modules."""
        layers = [(layer_in_words(name) if name else "the model", each) for name, each in self.module.named_modules()]
        return [*layers, *(("a global module hook", table) for table in modules.global_hook_tables())]

    def restoring(self) -> contextlib.AbstractContextManager[Snapshot]:
        """Undo the changes to all that the module can reach, other than the values of its ``held`` tensors."""
        return restoring(self.roots(), self.tensors())

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Let the module run on CPU copies of its tensors, with no gradients and with its ties in force.

        The tensor objects stay the same, because hooks, closures and lists may refer to them.
        """
        tensors = self.tensors()
        saved = [(tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in tensors]
        try:
            with self.restoring():
                for held in self.held.values():
                    held.put(held.tensor)
                self.load({key: held.tensor.data for key, held in self.held.items()})
                yield
        finally:
            self._loaded.clear()
            for tensor, (data, grad) in zip(tensors, saved, strict=True):
                _set_data(tensor, data)
                if grad is not None:
                    tensor.grad = grad

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A context for all eager code that may use the borrowed module. Raises NotFrozen if a lent weight changes."""
        with self.lent.guarded(), on_the_cpu(self.left_on_the_cpu):
            yield
        moved = [
            key
            for key in self.lent.tensors.keys() & self._loaded.keys()
            if self.held[key].current() is not self.held[key].tensor
            or self.held[key].tensor.data_ptr() != self._loaded[key]
        ]
        if moved:
            raise NotFrozen(moved)

    def clear_gradients(self) -> None:
        for tensor in self.tensors():
            if tensor.is_leaf:
                tensor.grad = None

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        """Give a borrowed module copies of these values, which may be in another precision, and clear its gradients.

        A lent weight keeps its own values, and takes only the precision.
        """
        for key, held in self.held.items():
            if key not in values:
                continue
            held.put(held.tensor)
            if (lent := self.lent.tensors.get(key)) is None:
                _set_data(held.tensor, cpu_copy(values[key]))
            else:
                dtype = values[key].dtype
                _set_data(held.tensor, lent if dtype == lent.dtype else self.lent.values(key, dtype))
                self._loaded[key] = held.tensor.data_ptr()


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if tensor.is_leaf:
        tensor.grad = None
    tensor.data = data
