import copy

import pytest
import torch
from helpers import python
from safetensors.torch import load_file, save_file

import trainexport
from cases.oracle import assert_close, assert_gradients
from trainexport.artifact.reader import Artifact


def call(module, known):
    return dict(zip(module.meta["outputs"], module(*(known[port] for port in module.meta["inputs"])), strict=True))


@pytest.mark.parametrize("name", ["cnn", pytest.param("gpt", marks=pytest.mark.slow)])
def test_graph_modules_are_plain_aten_and_give_every_gradient(workload, name):
    model, make_batch, path = workload(name)
    graphs, manifest, batch = trainexport.graphs(path), Artifact(path).manifest, [t[:3] for t in make_batch()]
    assert list(graphs) == ["forward", "backward", "joint", "update", "step"]
    for node in (node for module in graphs.values() for node in module.graph.nodes):
        assert node.op != "get_attr"
        assert (
            node.op != "call_function" or str(node.target).startswith("aten.") or node.target.__module__ == "_operator"
        )
    stored = load_file(path / "weights.safetensors")
    known = {
        ("state", k): stored.get(k, torch.zeros(s.shape, dtype=getattr(torch, s.dtype)))
        for k, s in manifest.state.items()
    }
    known |= {("batch", key): tensor for key, tensor in zip(manifest.signatures["train"].tensors, batch, strict=True)}

    eager = copy.deepcopy(model)
    eager(*batch).backward()
    joint, halves = call(graphs["joint"], known), call(graphs["backward"], known | call(graphs["forward"], known))
    for found in (joint, halves):
        assert_gradients({key: tensor for (role, key), tensor in found.items() if role == "gradient"}, eager)
    names = {node.name for node in graphs["backward"].graph.nodes}
    assert {f"{key.replace('.', '_')}_grad" for key, _ in eager.named_parameters()} <= names
    whole, seamed = call(graphs["step"], known), call(graphs["update"], known | joint)
    assert all(torch.equal(whole[port], tensor) for port, tensor in seamed.items())


STANDALONE = """
import runpy, sys
sys.modules["trainexport"] = sys.modules["transformers"] = None
from safetensors.torch import load_file, save_file
code, batch = runpy.run_path(sys.argv[1] + "/graphs/step.py"), load_file(sys.argv[2])
state = code["initial_state"]()
for _ in range(3):
    outputs, changed = code["step"](state, batch["x"], batch["y"])
    state.update(changed)
save_file({key: tensor.contiguous() for key, tensor in (state | outputs["loss"]).items()}, sys.argv[2] + ".after")
"""


@pytest.mark.parametrize("name", ["tiny", "mlp", "cnn", pytest.param("gpt", marks=pytest.mark.slow)])
def test_stored_code_takes_the_same_steps_with_torch_and_safetensors_alone(workload, name, tmp_path):
    _, make_batch, path = workload(name)
    (x, y), trainer = make_batch(), trainexport.load(path)
    save_file({"x": x, "y": y}, tmp_path / "batch")
    python(STANDALONE, path, tmp_path / "batch")
    found, losses = load_file(tmp_path / "batch.after"), [trainer.step(x, y).loss for _ in range(3)]
    assert losses[2] < losses[0]
    assert_close("the third loss", found["loss"], losses[2])
    for key, tensor in trainer.state_dict().items():
        if key in found and tensor.dim() > 1:
            assert_close(key, found[key], tensor)
    assert "_weight_grad" in (path / "graphs/step.py").read_text()
