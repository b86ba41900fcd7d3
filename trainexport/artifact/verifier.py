"""Checks that a manifest and its graphs make sense, beyond having the right JSON types."""

import math

from trainexport.artifact import limits
from trainexport.artifact.manifest import (
    ACCUMULATED,
    COUNTER,
    METHOD,
    SEED,
    UPDATES,
    WEIGHTS,
    Manifest,
    graph_path,
    group_state,
    signature_name,
    takes_batch,
)
from trainexport.artifact.signature import Signature, Tree, children, leaves
from trainexport.artifact.tensors import STORABLE
from trainexport.ir.calls import check_call
from trainexport.ir.graph import Graph, Ref
from trainexport.ir.verifier import check_graph, require, require_known

_REQUIRED_ENTRIES = {
    "trainer": {"step", "gradients", "update"},
    "loop": {"step"},
    "stage": {"forward", "backward", "flush"},
}
_REQUIRED_OUTPUTS = {"step": {"loss", "fault"}, "gradients": {"loss", "fault"}, "evaluate": {"loss", "fault"}}


def check_manifest(manifest: Manifest) -> None:
    """Raise ValueError unless the manifest is consistent with itself."""
    missing = _REQUIRED_ENTRIES[manifest.kind] - set(manifest.entry_points)
    require(not missing, f"it lacks the entry points {sorted(missing)}")
    require("train" in manifest.signatures, "it has no signature for training")
    libraries = [library for native in manifest.native.values() for library in native.libraries]
    models = manifest.onnx.models if manifest.onnx else {}
    require(not manifest.onnx or set(models) == set(manifest.entry_points), "its ONNX graphs are not its entry points")
    extras = [*(library.file for library in libraries), *(model.file for model in models.values())]
    for path in (WEIGHTS, *map(graph_path, manifest.entry_points), *extras):
        require(path in manifest.files, f"it has no checksum for {path!r}")
    require(len(manifest.files) <= limits.FILES, f"it lists more files than the limit of {limits.FILES}")
    require(len(set(manifest.entry_points)) == len(manifest.entry_points), "it repeats an entry point")
    for path in manifest.files:
        parts = path.split("/")
        plain = all(part not in ("", ".", "..") for part in parts) and not set(path) & set("\\:\0")
        require(plain and len(path) < 256 and path.isprintable(), f"the path {path!r} leaves the artifact's folder")
    for entry in manifest.entry_points:
        require(signature_name(entry) in manifest.signatures, f"{entry!r} has no signature")
    for signature in manifest.signatures.values():
        _check_signature(signature)
    for library in libraries:
        require(library.entry in manifest.entry_points, f"{library.file!r} is for an entry point that does not exist")
        require_known(library.conditions, manifest.signatures[signature_name(library.entry)].dims)
    for key in (key for native in manifest.native.values() for key in native.channels_last):
        require(key in manifest.state and len(manifest.state[key].shape) == 4, f"{key!r} cannot be channels-last")
    _check_state(manifest)
    for key in manifest.packed:
        _check_packed(manifest, key)
    for name, paths in manifest.paths.items():
        require(name in manifest.signatures, f"it has paths for {name!r}, which is no signature")
        for way in paths:
            require(way.numbers.keys() <= manifest.state.keys(), "a path names state that does not exist")
            require(way.sizes.keys() <= manifest.signatures[name].dims.keys(), "a path names an unknown dimension")


def _check_state(manifest: Manifest) -> None:
    zeros = sum(state.bytes for state in manifest.state.values() if not state.stored)
    allowed = limits.ZEROS_PER_STORED_BYTE * manifest.files[WEIGHTS].size + limits.ZEROS_ALLOWANCE
    require(zeros <= allowed, f"its state starts with more bytes of zeros than the limit of {allowed}")
    for key, state in manifest.state.items():
        require(math.prod(filter(None, state.shape)) < 2**56 and len(state.shape) <= 32, f"{key!r} is too large")
        require(state.dtype in STORABLE, f"{key!r} is of a dtype that no checkpoint can hold")
        require(state.stored or not state.keys, f"the weight {key!r} is not stored")
    scalars = {ACCUMULATED: "int64"} if ACCUMULATED in manifest.state else {}
    scalars |= {SEED: "int64", COUNTER: "int64", UPDATES: "int64"}
    for number, group in enumerate(manifest.recipe.groups):
        scalars[group_state(number, "lr")] = "float64"
        require(group.parameters.keys() <= manifest.state.keys(), f"group {number} trains an unknown parameter")
    for key, dtype in scalars.items():
        found = manifest.state.get(key)
        require(found and (found.dtype, found.shape) == (dtype, ()), f"it lacks the {dtype} scalar {key!r}")
        require(found and found.role in ("optimizer", "accumulator", "random"), f"{key!r} has the wrong role")


def _check_packed(manifest: Manifest, key: str) -> None:
    packed, problem = manifest.packed[key], f"the parts of {key!r} do not fit it"
    require(key not in manifest.state and manifest.state.keys() >= set(packed.parts(key).values()), problem)
    codes, *ranges = parts = [manifest.state[part] for part in packed.parts(key).values()]
    require(all(len(each.shape) == 2 and each.shape[0] == packed.shape[0] for each in parts), problem)
    require(all(each.stored and not each.written for each in parts), problem)
    if not ranges:
        require((codes.dtype, codes.shape[1]) == ("bfloat16", packed.columns), problem)
        return
    length, groups = codes.shape[1] * 8 // packed.bits, ranges[0].shape[1]
    require(codes.dtype == "uint8" and length >= packed.columns and groups and length % groups == 0, problem)
    require(all("float" in each.dtype and each.shape[1] == groups for each in ranges), problem)


def _depth(tree: Tree | None) -> int:
    return 1 + max(map(_depth, children(tree)), default=0)


def _check_signature(signature: Signature) -> None:
    trees = (signature.outputs, *(parameter.tree for parameter in signature.parameters))
    depth = max(map(_depth, trees))
    require(depth <= limits.NESTING, f"a signature is nested deeper than the limit of {limits.NESTING}")
    keys = [key for parameter in signature.parameters for key in leaves(parameter.tree)]
    require(keys == list(signature.tensors), "a signature's parameters and tensors disagree")
    names = [parameter.name for parameter in signature.parameters]
    require(len(set(names)) == len(names), "a signature repeats a parameter")
    require(signature.target in (None, *names), "a signature's target is none of its parameters")
    shapes = [size for tensor in signature.tensors.values() for size in tensor.shape]
    require(signature.dims.keys() <= set(shapes), "a signature has a dimension that no input defines")
    require_known([*shapes, *signature.constraints], signature.dims)
    for guard in signature.guards:
        require(set(guard.inputs) <= signature.tensors.keys(), "a guard names an input that does not exist")


def check_entry(entry: str, graph: Graph, manifest: Manifest) -> None:
    """Raise ValueError unless the graph is well formed, fits the operator table and agrees with the manifest."""
    require(len(graph.nodes) <= limits.NODES, f"it has more nodes than the limit of {limits.NODES}")
    check_graph(graph)
    for node in graph.nodes:
        check_call(node)
    values = graph.values()
    held = [(port.key, port.value) for port in graph.inputs if port.role == "state"]
    written = [(port.key, values[port.value]) for port in graph.outputs if port.role == "state"]
    for key, value in held + written:
        state = manifest.state.get(key)
        require(state and (state.dtype, state.shape) == (value.dtype, value.shape), f"{key!r} is not such state")
    producers = graph.producers()
    old = {key: Ref(value.name) for key, value in held}
    for key, value in written:
        commit = producers.get(value.name)
        guarded = commit and commit.op == "trainexport.commit" and key in old and commit.args.get("old") == old[key]
        require(guarded and manifest.state[key].written, f"{key!r} is written without a commit")
    roles = {port.role for port in graph.outputs}
    is_users_own = manifest.kind == "loop" or entry.startswith(METHOD)
    required = {"fault"} if is_users_own else _REQUIRED_OUTPUTS.get(entry, set())
    require(required <= roles, "it lacks a loss or a fault among its outputs")
    if manifest.onnx:
        model = next(model for name, model in manifest.onnx.models.items() if name == entry)
        for listed, ports in ((model.inputs, graph.inputs), (model.outputs, graph.outputs)):
            own = [(port.role, port.key) for port in ports]
            require(list(listed.values()) == own, "it is not the graph that ONNX is listed for")
    if takes_batch(entry):
        signature = manifest.signatures[signature_name(entry)]
        found = [(port.role, port.key, port.value.dtype, port.value.shape) for port in graph.arguments()]
        expected = [("batch", key, tensor.dtype, tensor.shape) for key, tensor in signature.tensors.items()]
        require(found == expected, "its inputs are not those of its signature")
        outputs = [port.key for port in graph.outputs if port.role == "output"]
        require(outputs == list(leaves(signature.outputs)), "its outputs are not those of its signature")
