"""The trained model as an ordinary ONNX inference model, which holds its weights and takes only its own inputs."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from trainexport.artifact import atomic
from trainexport.artifact.reader import Artifact
from trainexport.backends.onnx import SIZE_CHECK
from trainexport.errors import ArtifactError, first_line

_MOST_INSIDE = 1 << 30  # bytes of weights. A whole file must stay under 2 GiB
_FEWEST_BESIDE = 1024  # bytes


def _as_reals(array: np.ndarray) -> np.ndarray:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _beside(name: str, array: np.ndarray, file: Path, offset: int) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    for key, value in {"location": file.name, "offset": offset, "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _run_on_any_sizes(graph: onnx.GraphProto) -> None:
    """Who runs an inference model may not read its fault, and must not get the results of zeros for their own."""
    nodes = []
    for node in graph.node:
        if node.op_type == "If" and node.name.startswith(f"{SIZE_CHECK}/"):
            branch = onnx.helper.get_node_attr_value(node, "then_branch")
            pairs = zip(branch.output, node.output, strict=True)
            nodes += [*branch.node, *(onnx.helper.make_node("Identity", [own.name], [name]) for own, name in pairs)]
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def write_inference_model(artifact: Artifact, read: Callable[[str], np.ndarray], out: Path) -> list[Path]:
    """``read`` gives a piece of state. Returns the files: large weights stand beside the model, in ``NAME.data``."""
    artifact.graph("predict")  # it says why, if there is none
    assert artifact.manifest.onnx is not None
    listing = artifact.manifest.onnx.models["predict"]
    model = onnx.load_from_string(artifact.read(listing.file))
    _run_on_any_sizes(model.graph)
    state = {name: _as_reals(read(key)) for name, (role, key) in listing.inputs.items() if role == "state"}
    inputs = [each for each in model.graph.input if each.name not in state]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    is_large, data = sum(each.nbytes for each in state.values()) > _MOST_INSIDE, out.with_name(f"{out.name}.data")
    outside = {name: array for name, array in state.items() if is_large and array.nbytes >= _FEWEST_BESIDE}
    inside = {name: array for name, array in state.items() if name not in outside}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in inside.items())
    try:
        with atomic.replacing_file(out) as own:
            if outside:
                with atomic.replacing_file(data) as other, other.open("wb") as file:
                    for name, array in outside.items():
                        file.write(bytes(-file.tell() % 4096))  # so that a runtime can map it
                        model.graph.initializer.append(_beside(name, array, data, file.tell()))
                        file.write(array.reshape(-1).view(np.uint8).data)
            own.write_bytes(model.SerializeToString())
    except OSError as error:
        raise ArtifactError(f"Cannot write {out}: {first_line(error)}.") from error
    return [out, data] if outside else [out]
