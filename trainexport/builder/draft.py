"""An artifact while it is being built, and writing it out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from trainexport.artifact import manifest, writer
from trainexport.artifact.manifest import (
    COUNTER,
    SEED,
    UPDATES,
    EntryName,
    Manifest,
    Recipe,
    State,
    StateRole,
    Verification,
    group_state,
)
from trainexport.artifact.packed import Packed, part_key
from trainexport.artifact.reader import Artifact
from trainexport.artifact.signature import Signature
from trainexport.artifact.state import added_role, is_python_state
from trainexport.artifact.versions import lowest_for
from trainexport.backends.fx.exporter import fx_code
from trainexport.backends.graphs import runnable_graph
from trainexport.capture.encode import Constants
from trainexport.capture.failures import without_paths
from trainexport.capture.frozen.lending import NotFrozen
from trainexport.capture.model import Model
from trainexport.capture.traced import Traced
from trainexport.capture.variables.group import ObjectGroup
from trainexport.errors import ArtifactError, BuildError
from trainexport.execution.operators import dtype_name
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Input, Output, Value
from trainexport.passes.unpacking import StoredWeight, unpack_where_used
from trainexport.version import __version__


@dataclass
class ArtifactDraft:
    """What the steps of a build have found so far.

    Attributes:
        initial: The state at build time. Its tensors may be the user's own, and are never written to.
        unavailable: For each entry point that the artifact lacks, why.
        untrained: For each parameter that it will not train, why.
        trained: The parameters that it trains.
        reached: For each of those that some paths give no gradient, the key of its flag.
        groups: The objects other than modules that hold state.
        paths: The paths of each signature that has several.
        examples: The example batch of each signature.
    """

    model: Model
    initial: dict[str, Tensor]
    constants: Constants = field(default_factory=Constants)
    graphs: dict[str, Graph] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)
    unavailable: dict[EntryName, str] = field(default_factory=dict)
    untrained: dict[str, str] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)
    reached: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    groups: list[ObjectGroup] = field(default_factory=list)
    paths: dict[str, tuple[manifest.Path, ...]] = field(default_factory=dict)
    examples: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model) -> "ArtifactDraft":
        """A draft with no graphs yet."""
        weights = {key: held.tensor.detach() for key, held in model.held.items()}
        return cls(model, weights | {SEED: torch.tensor(0), COUNTER: torch.tensor(0)})

    def copy(self) -> "ArtifactDraft":
        """One to make an attempt on. It shares the model, the constants and all tensors."""
        own: dict[str, Any] = {
            name: value.copy() for name, value in vars(self).items() if isinstance(value, dict | list)
        }
        return replace(self, **own)

    def add_objects(self, groups: Collection[ObjectGroup], graphs: Collection[Graph]) -> None:
        """Add to the state what these graphs use of the groups, and the groups' learning rates."""
        ports: list[Input | Output] = [port for graph in graphs for port in graph.inputs]
        ports += [port for graph in graphs for port in graph.outputs]
        used = {port.key for port in ports if port.role in ("state", "pending")}
        for group in groups:
            group.read.update(port.key for port in ports if port.role == "state")
            rates = group.keys.rates.values()
            self.initial |= {key: each for key, each in group.initial_state().items() if key in used or key in rates}
            self.groups += [] if group in self.groups else [group]

    def add_rates(self, groups: int) -> None:
        """Every artifact counts its updates, and has a rate for each group, even where the optimizer sets its own."""
        self.initial.setdefault(UPDATES, torch.tensor(0))
        for number in range(groups):
            self.initial.setdefault(group_state(number, "lr"), torch.tensor(0.0, dtype=torch.float64))

    def add_paths(self, signature: str, traced: Traced) -> None:
        """Note a routine's paths, if it has several, and its example."""
        self.examples.setdefault(signature, traced.example)
        if len(traced.paths) > 1:
            self.paths[signature] = (*self.paths.get(signature, ()), *(path.record for path in traced.paths))

    def _packed_records(self) -> dict[str, Packed]:
        keys = self.model.state_dict_keys() if self.model.lent.packed else {}
        return {
            key: Packed(cast(Any, dtype_name(self.initial[key].dtype)), tuple(each.shape), each.bits, tuple(keys[key]))
            for key, each in self.model.lent.packed.items()
        }

    def packed_parts(self) -> dict[str, Tensor]:
        """The state that holds the weights which are stored small."""
        packed = self.model.lent.packed
        return {part_key(key, name): part for key, each in packed.items() for name, part in each.parts.items()}

    def packed(self, graph: Graph) -> Graph:
        """The graph as it is stored: it unpacks those weights. The draft's own graphs read them like any other."""
        lent = self.model.lent
        if written := {port.key for port in graph.outputs if port.role in ("state", "pending")} & lent.tensors.keys():
            raise NotFrozen(written)
        namer, weights = edit.Namer(edit.names_in(graph)), {}
        for key, each in lent.packed.items():
            values = {
                name: Value(namer(f"{key}_{name}"), dtype_name(part.dtype), tuple(part.shape))
                for name, part in each.parts.items()
            }
            parts = {name: Input("state", part_key(key, name), value) for name, value in values.items()}
            weights[key] = StoredWeight(parts, each.bits)
        return unpack_where_used(graph, weights)

    def split_state(self, graphs: Collection[Graph]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The state that training may change, and the rest of what the graphs or the model hold. On the CPU."""
        read, written = _state_keys(graphs)
        changing, frozen = {}, {key: tensor for key, tensor in self.constants.tensors.items() if key in read}
        for key, tensor in self.initial.items():
            held = self.model.held.get(key)
            if key in written or (held is None and not is_python_state(key)):
                changing[key] = tensor.cpu()
            elif held is None or key in read or held.kind != "attribute":
                frozen[key] = tensor.cpu()
        return changing, frozen

    def _describe(self) -> dict[str, State]:
        """The manifest's state. It leaves out a buffer or constant that no graph reads and no state dict has."""
        read, written = _state_keys(self.graphs.values())
        keys = self.model.state_dict_keys()
        trained = set(self.trained)
        restarting = {key for group in self.groups for key in group.restarting_keys()}
        found = {key: State("constant", dtype_name(t.dtype), tuple(t.shape)) for key, t in self.packed_parts().items()}
        for key, tensor in (self.initial | self.constants.tensors).items():
            if key in self.model.lent.packed:
                continue
            held = self.model.held.get(key)
            role: StateRole
            if held is None:
                role = "constant" if key in self.constants.tensors else added_role(key, key in written)
            elif held.kind == "attribute":
                role = "buffer" if key in written else "constant"
            else:
                role = held.kind
            if key in read or keys.get(key) or role not in ("buffer", "constant"):
                stored = role in ("parameter", "buffer", "constant") or _has_values(tensor)
                found[key] = State(
                    role, dtype_name(tensor.dtype), tuple(tensor.shape), tuple(keys.get(key, ())),
                    stored, key in written, key in trained, self.untrained.get(key, ""), self.reached.get(key, ""),
                    restarts=role == "variable" and key in restarting,
                )  # fmt: skip
        return found

    def write(self, folder: Path, recipe: Recipe, verification: Verification) -> None:
        """Write everything, and read the graphs back as a loader would."""
        state, graphs = self._describe(), {entry: self.packed(graph) for entry, graph in self.graphs.items()}
        described = Manifest(
            format="trainexport",
            version=0,
            kind="stage" if "backward" in self.graphs else "trainer" if "gradients" in self.graphs else "loop",
            id="0" * 64,  # sealing sets it, and lists the files
            files={},
            built_with={"trainexport": __version__, "torch": str(torch.__version__)},
            signatures=self.signatures,
            entry_points=tuple(self.graphs),
            state=state,
            recipe=recipe,
            verification=verification,
            unavailable=self.unavailable,
            warnings=tuple(map(without_paths, self.warnings)),
            paths={name: tuple(_within(path, state) for path in paths) for name, paths in self.paths.items()},
            objects=tuple(
                group.record()
                for group in self.groups
                if group.keys.kinds.keys() & state.keys() or group.form_key in state
            ),
            packed=self._packed_records(),
        )
        described = msgspec.structs.replace(described, version=lowest_for(described, graphs.values()))
        tensors = self.initial | self.constants.tensors | self.packed_parts()
        stored = {key: tensors[key] for key, each in state.items() if each.stored}
        save_file(_unshared(stored), folder / manifest.WEIGHTS)
        for entry, graph in graphs.items():
            writer.write_file(folder, manifest.graph_path(entry), writer.encode_graph(graph))
            writer.write_file(folder, f"graphs/{entry}.py", fx_code(entry, graph, described).encode())
        writer.seal(folder, described)
        try:
            artifact = Artifact(folder)
            for entry, graph in graphs.items():
                runnable_graph(artifact, entry)
                if artifact.graph(entry) != graph:
                    raise ArtifactError(f"the graph {entry!r} changed when it was written")
        except ArtifactError as error:
            raise BuildError(
                f"The build made an artifact that would not load, which is a bug in trainexport: {error}"
            ) from error


def _within(path: manifest.Path, state: Collection[str]) -> manifest.Path:
    return msgspec.structs.replace(path, numbers={key: each for key, each in path.numbers.items() if key in state})


def _state_keys(graphs: Collection[Graph]) -> tuple[set[str], set[str]]:
    """The state that the graphs read, and that which they write."""
    read = {port.key for graph in graphs for port in graph.inputs if port.role == "state"}
    return read, {port.key for graph in graphs for port in graph.outputs if port.role == "state"}


def _has_values(tensor: Tensor) -> bool:
    """Whether any element is not zero. Of a scalar that is expanded, it reads only the one."""
    return bool(tensor.as_strided((), ()).any() if tensor.numel() and not any(tensor.stride()) else tensor.any())


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as an RNN's flattened weights do."""
    found, seen = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.cpu().resolve_conj().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        found[key] = tensor.clone() if memory in seen or tensor.untyped_storage().nbytes() != tensor.nbytes else tensor
        seen.add(memory)
    return found
