"""manifest.json: everything about an artifact but its graphs and tensors."""

import hashlib
import math
from typing import Annotated, Literal

from msgspec import Meta

from trainexport.artifact.objects import Forms
from trainexport.artifact.packed import Packed
from trainexport.artifact.signature import Signature
from trainexport.ir.graph import ITEM_SIZE, Count, DType, Int64, Record, Role

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"

SEED = "random/seed"
COUNTER = "random/counter"
RANDOM = (SEED, COUNTER)
UPDATES = "optimizer/updates"
ACCUMULATED = "accumulation/count"

METHOD = "call_"  # the entry point of a method is this and the method's name
METHOD_NAME = "[A-Za-z_][A-Za-z0-9_]{0,63}"
_OWN_ENTRIES = "step|gradients|update|flush|evaluate|predict|forward|backward"
EntryName = Annotated[str, Meta(pattern=f"^({_OWN_ENTRIES}|{METHOD}{METHOD_NAME})$")]
StateRole = Literal["parameter", "buffer", "constant", "optimizer", "accumulator", "random", "variable"]
Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
Option = None | bool | Int64 | float | str | tuple[float | None, ...]


class State(Record, frozen=True):
    """One tensor that lives between calls.

    Attributes:
        role: What it is. A "constant" is a tensor that a graph reads and that is neither a parameter nor a buffer. A
            "variable" is a Python number, or a tensor outside the modules, that a call changes.
        dtype: The type of its elements.
        shape: Its sizes, which never change.
        keys: Its names in the model's ``state_dict``: several if it is tied, and none if it is not in there.
        stored: Whether the weights file holds it. If not, it starts as zeros.
        written: Whether some entry point changes it.
        trained: Whether it is a parameter that an optimizer updates.
        why_untrained: For a parameter that is not trained, the reason in words.
        reached: For a parameter that gets no gradient on some paths, the key of the "gradient" that is 0 there.
        restarts: For a variable, whether a reset of the optimizer puts it back to its first value.
    """

    role: StateRole
    dtype: DType
    shape: Annotated[tuple[Count, ...], Meta(max_length=64)]
    keys: tuple[str, ...] = ()
    stored: bool = True
    written: bool = False
    trained: bool = False
    why_untrained: str = ""
    reached: str = ""
    restarts: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * ITEM_SIZE[self.dtype]


class Group(Record, frozen=True):
    """One of the optimizers' parameter groups. The graphs hold all that an update needs, and this describes them.

    Attributes:
        optimizer: The name of the class whose update it makes.
        options: Its ``torch.optim`` options, as they stood at the build.
        parameters: The key of each trained parameter, with the number of updates that it had taken before the build.
        schedule: Its scheduler, in words. It is empty if there is none.
        schedule_epoch: The scheduler's ``last_epoch`` at the build.
    """

    optimizer: str
    options: dict[str, Option]
    parameters: dict[str, Count]
    schedule: str = ""
    schedule_epoch: Int64 = 0


class Recipe(Record, frozen=True):
    """How the artifact trains, as the build was told. The graphs do all of it, so a loader need not.

    Attributes:
        loss: The loss, in words.
        groups: The parameter groups of all optimizers, in order. A group's position here is its number in state keys.
        clip_grad_norm: The norm that all gradients together are clipped to.
        clip_grad_value: The magnitude that each element of a gradient is clipped to, before the norm is.
        accumulate: The number of batches whose mean gradient makes one update.
        autocast: The dtype of mixed precision.
        skip_nonfinite: Whether gradients that are not finite are skipped.
        total_steps: The length of the schedule, in updates.
    """

    loss: str
    groups: tuple[Group, ...]
    clip_grad_norm: float | None = None
    clip_grad_value: float | None = None
    accumulate: Annotated[int, Meta(ge=1, le=2**31)] = 1
    autocast: Literal["bfloat16"] | None = None
    skip_nonfinite: bool = False
    total_steps: Count | None = None


class Verification(Record, frozen=True):
    """What the build compared the artifact with.

    Attributes:
        against: The eager "model", or the exported "program" if no model was at hand.
        steps: The number of training steps that were compared.
        sizes: The dynamic dimensions' sizes in the batches that were compared.
        evaluation: How evaluation was checked, in words.
        needed_float64: Whether rounding left a comparison in doubt, so that it was settled in float64.
    """

    against: Literal["model", "program"]
    steps: Count
    sizes: tuple[dict[str, Count], ...]
    evaluation: str
    needed_float64: bool = False


class Path(Record, frozen=True):
    """One way through the branches of the user's code. The graph holds all of them, and chooses by itself.

    Attributes:
        conditions: What decides for it, in words.
        numbers: Scalars of the state, by key, with values from which a call may take it.
        sizes: The dimensions' sizes at which it may be taken, if they matter.
    """

    conditions: tuple[str, ...]
    numbers: dict[str, Int64 | float] = {}
    sizes: dict[str, Count] = {}


class Library(Record, frozen=True):
    """A compiled entry point.

    Attributes:
        entry: The entry point that it runs.
        file: The path of its AOTInductor package in the artifact.
        conditions: Expressions on the dimensions. It takes the batches that meet them all.
    """

    entry: EntryName
    file: str
    conditions: tuple[str, ...] = ()


class Native(Record, frozen=True):
    """Compiled entry points, and the only kind of machine that may load them.

    Attributes:
        libraries: The compiled code. An entry point may have several, for different sizes.
        torch: The version of torch that compiled them.
        platform: The operating system and the processor's architecture.
        cpu_features: The instruction sets that the code may use.
        gpu_capability: The GPU's compute capability, if the code is for one.
        channels_last: The state that they expect in that layout. They expect all other tensors to be contiguous.
    """

    libraries: tuple[Library, ...]
    torch: str
    platform: str
    cpu_features: tuple[str, ...]
    gpu_capability: str | None = None
    channels_last: tuple[str, ...] = ()


class OnnxModel(Record, frozen=True):
    """An entry point in ONNX.

    Attributes:
        file: Its path in the artifact.
        inputs: The role and the key of each input, by its ONNX name.
        outputs: The same for each output. A ``state`` output is the next value of the input with the same key.
        feeds: For the name of each ``state`` output, the name of that input.
    """

    file: str
    inputs: dict[str, tuple[Role, str]]
    outputs: dict[str, tuple[Role, str]]
    feeds: dict[str, str]


class Onnx(Record, frozen=True):
    """The entry points in standard ONNX operators.

    Attributes:
        opset: The version of ONNX's operator set that they use.
        models: One for each entry point.
    """

    opset: Count
    models: dict[EntryName, OnnxModel]


class File(Record, frozen=True):
    """What a file must be. A ``.json`` or ``.py`` file is measured with CRLF read as LF.

    Attributes:
        size: Its length in bytes.
        sha256: Its digest, in hexadecimal.
    """

    size: Count
    sha256: Sha256


class Manifest(Record, frozen=True):
    """Everything about an artifact but its graphs and tensors.

    Attributes:
        format: Marks the folder as an artifact. Every version keeps this field and the next.
        version: The lowest format version that has all that the artifact uses.
        kind: A "trainer" takes whole steps, which it also has in two halves. A "loop" takes the steps of its user's own
            function. A "stage" is one part of a pipeline, with a forward and a backward pass.
        id: A digest of the weights and the graphs. A checkpoint carries it, and adding a backend does not change it.
        built_with: The versions of trainexport and torch that built it. They are for people, and not for loaders.
        signatures: How a batch is passed: under "train", and under "evaluate" and "predict" if it has those.
            A method's is under the name of its entry point.
        entry_points: The graphs that it has. Each is in ``graphs/NAME.json``.
        state: Every tensor that lives between calls, by key.
        recipe: How it trains.
        verification: What the build compared it with.
        files: Every file but the manifest, by its path in the artifact.
        unavailable: For an entry point that the build had to leave out, the reason in words.
        warnings: What the build warned of.
        native: Compiled entry points, by kind of device.
        onnx: The entry points in ONNX, if they were added.
        paths: For each signature whose code branches, the ways that a call may take.
        objects: Where the state stood in the user's objects, if that is more than a model and a stock optimizer.
        packed: The frozen parameters that are stored in fewer bits, by key.
    """

    format: Literal["trainexport"]
    version: int
    kind: Literal["trainer", "loop", "stage"]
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
    paths: dict[str, tuple[Path, ...]] = {}
    objects: tuple[Forms, ...] = ()
    packed: dict[str, Packed] = {}


def takes_batch(entry: str) -> bool:
    """Whether an entry point's arguments are those of a signature."""
    return entry not in ("update", "flush", "backward")


def signature_name(entry: str) -> str:
    """The signature that has an entry point's dimensions and guards."""
    return entry if entry in ("evaluate", "predict") or entry.startswith(METHOD) else "train"


def method_entries(manifest: Manifest) -> dict[str, str]:
    """The entry point of each method, by the method's name."""
    return {entry.removeprefix(METHOD): entry for entry in manifest.entry_points if entry.startswith(METHOD)}


def graph_path(entry: str) -> str:
    """Where an entry point's graph is in the artifact."""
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


def python_state(name: str) -> str:
    """The key of a number or a tensor that the user's objects keep outside their modules."""
    return f"python/{name}"


def constant_state(number: int) -> str:
    """The key of a tensor that a graph uses and that the model does not hold, such as one in a closure."""
    return f"constant/{number}"


def input_gradient(key: str) -> str:
    """The key of the gradient that a stage gives for one of its batch's tensors."""
    return f"input/{key}"


def reached_key(parameter: str) -> str:
    """For a parameter that has a gradient on some paths only: the key of a "gradient" that is 0 on the others."""
    return f"reached/{parameter}"


def accumulator_state(parameter: str) -> str:
    """The key of the sum of a parameter's gradients since the last update."""
    return f"accumulation/gradient/{parameter}"
