"""manifest.json: everything about an artifact but its graphs and tensors."""

import hashlib
import math
from typing import Annotated, Literal

from msgspec import Meta

from trainexport.artifact.signature import Signature
from trainexport.ir.graph import ITEM_SIZE, Count, DType, Int64, Record, Role

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"

SEED = "random/seed"
COUNTER = "random/counter"
RANDOM = (SEED, COUNTER)
UPDATES = "optimizer/updates"
ACCUMULATED = "accumulation/count"

EntryName = Literal["step", "gradients", "update", "flush", "evaluate", "predict", "forward", "backward"]
StateRole = Literal["parameter", "buffer", "constant", "optimizer", "accumulator", "random"]
Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Option = None | bool | Int64 | float | str | tuple[float | None, ...]


class State(Record, frozen=True):
    """One tensor that lives between calls.

    ``keys`` are its names in the model's ``state_dict`` (several if it is tied). A tensor that is not
    ``stored`` starts as zeros. ``written`` says that training changes it.
    """

    role: StateRole
    dtype: DType
    shape: Annotated[tuple[Count, ...], Meta(max_length=64)]
    keys: tuple[str, ...] = ()
    stored: bool = True
    written: bool = False
    trained: bool = False
    why_untrained: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * ITEM_SIZE[self.dtype]


class Group(Record, frozen=True):
    """A parameter group, with its ``torch.optim`` options as they stood at build time.

    ``parameters`` gives each trained parameter, with the number of updates it had taken before the build.
    ``schedule_epoch`` is the scheduler's ``last_epoch`` at the build.
    """

    optimizer: str
    options: dict[str, Option]
    parameters: dict[str, Count]
    schedule: str = ""
    schedule_epoch: Int64 = 0


class Recipe(Record, frozen=True):
    loss: str
    groups: tuple[Group, ...]
    clip_grad_norm: float | None = None
    clip_grad_value: float | None = None
    accumulate: Annotated[int, Meta(ge=1, le=2**31)] = 1
    autocast: Literal["bfloat16"] | None = None
    skip_nonfinite: bool = False
    total_steps: Count | None = None


class Verification(Record, frozen=True):
    """What the build compared the artifact with."""

    against: Literal["model", "program"]
    steps: Count
    sizes: tuple[dict[str, Count], ...]
    evaluation: str
    needed_float64: bool = False


class Library(Record, frozen=True):
    """A compiled entry point. It takes the batches whose dimensions meet all of its ``conditions``."""

    entry: EntryName
    file: str
    conditions: tuple[str, ...] = ()


class Native(Record, frozen=True):
    """Compiled entry points, and the only kind of machine that may load them.

    They expect the ``channels_last`` state in that layout, and all other tensors contiguous.
    """

    libraries: tuple[Library, ...]
    torch: str
    platform: str
    cpu_features: tuple[str, ...]
    gpu_capability: str | None = None
    channels_last: tuple[str, ...] = ()


class OnnxModel(Record, frozen=True):
    """An entry point in ONNX. Each of its inputs and outputs, by name, has a role and a key.

    A ``state`` output is the next value of the ``state`` input with the same key; ``feeds`` pairs their names.
    """

    file: str
    inputs: dict[str, tuple[Role, str]]
    outputs: dict[str, tuple[Role, str]]
    feeds: dict[str, str]


class Onnx(Record, frozen=True):
    opset: Count
    models: dict[EntryName, OnnxModel]


class File(Record, frozen=True):
    size: Count
    sha256: Sha256


class Manifest(Record, frozen=True):
    """``id`` is a digest of the graphs and weights; a checkpoint carries the id of its artifact."""

    format: Literal["trainexport"]
    version: int
    kind: Literal["trainer", "stage"]
    id: Sha256
    built_with: dict[str, str]
    signatures: dict[str, Signature]
    entry_points: tuple[EntryName, ...]
    state: dict[str, State]
    recipe: Recipe
    verification: Verification
    files: dict[str, File]
    unavailable: dict[EntryName, str] = {}
    warnings: tuple[str, ...] = ()
    native: dict[Literal["cpu", "cuda"], Native] = {}
    onnx: Onnx | None = None


# Entry points that take a batch, and the signature that describes it.
SIGNATURE_OF = {"step": "train", "gradients": "train", "forward": "train", "evaluate": "evaluate", "predict": "predict"}


def graph_path(entry: str) -> str:
    return f"graphs/{entry}.json"


def identity(manifest: Manifest) -> str:
    """What the manifest's ``id`` must be."""
    names = (WEIGHTS, *map(graph_path, manifest.entry_points))
    return hashlib.sha256("".join(manifest.files[name].sha256 for name in names).encode()).hexdigest()


def group_state(group: int, name: str) -> str:
    """The key of a parameter group's own state, such as its ``lr``."""
    return f"optimizer/group{group}/{name}"


def slot_state(parameter: str, slot: str) -> str:
    """The key of one of the optimizer's tensors for a parameter, by its ``torch.optim`` name."""
    return f"optimizer/{slot}/{parameter}"


def constant_state(number: int) -> str:
    """The key of a tensor that a graph uses and that the model does not hold, such as one in a closure."""
    return f"constant/{number}"


def accumulator_state(parameter: str) -> str:
    """The key of the sum of a parameter's gradients since the last update."""
    return f"accumulation/gradient/{parameter}"
