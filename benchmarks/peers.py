"""onnxruntime-training and ExecuTorch, each set up as well as we could. They run in their own environments."""

import time


def build_ort(job):
    import onnx
    import torch
    from onnxruntime.training import artifacts, onnxblock

    model, batch, folder = job.model(), job.batches()[0], job.folder / "ort"
    folder.mkdir(exist_ok=True)
    for layer in model.modules():  # its exporter cannot take fused attention
        if type(layer).__name__ == "GPT2SdpaAttention":
            layer.__class__ = type(layer).__base__
        if hasattr(layer, "_attn_implementation"):
            layer._attn_implementation = "eager"
    started = time.perf_counter()
    torch.onnx.export(
        model, batch, folder / "model.onnx", dynamo=False, opset_version=14, do_constant_folding=False,
        training=torch.onnx.TrainingMode.TRAINING, input_names=["x", "y"], output_names=["loss"],
    )  # fmt: skip
    graph = onnx.load(folder / "model.onnx")
    for node in graph.graph.node:  # its gradient reads an optional output, which the exporter leaves out
        if node.op_type == "SoftmaxCrossEntropyLoss" and len(node.output) == 1:
            node.output.append(f"{node.output[0]}_log_prob")
    trained = {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    names = [each.name for each in graph.graph.initializer]
    artifacts.generate_artifacts(
        graph, [n for n in names if n in trained], [n for n in names if n not in trained],
        optimizer=onnxblock.optim.AdamW(eps=1e-8, weight_decay=0.01), artifact_directory=folder,
    )  # fmt: skip
    return time.perf_counter() - started


def start_ort(job):
    import onnxruntime
    from onnxruntime.training import api

    folder, options = job.folder / "ort", onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(1e-3)
    module.train()

    def step(x, y):
        loss = module(x, y)
        optimizer.step()
        module.lazy_reset_grad()
        return loss

    return step


def build_executorch(job):
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from torch.export.experimental import _export_forward_backward

    model, batch, started = job.model(), job.batches()[0], time.perf_counter()
    joint = _export_forward_backward(torch.export.export(model, batch, strict=True))
    partitioners = [XnnpackPartitioner(force_non_static_weights_for_f32_linear=True)] * (
        job.workload in ("tiny", "mlp")
    )
    edge = to_edge_transform_and_lower(
        joint, partitioner=partitioners, compile_config=EdgeCompileConfig(_check_ir_validity=False)
    )
    (job.folder / "model.pte").write_bytes(edge.to_executorch().buffer)
    return time.perf_counter() - started


def start_executorch(job):
    """It has plain SGD alone, which is less work than the others' AdamW."""
    from executorch.extension.training import _load_for_executorch_for_training_from_buffer, get_sgd_optimizer

    program = (job.folder / "model.pte").read_bytes()
    module, optimizers = _load_for_executorch_for_training_from_buffer(program), []

    def step(x, y, program=program):  # the module does not keep its buffer alive
        loss = module.forward_backward("forward", (x, y))[0]
        if not optimizers:  # it names its parameters only once it has run
            optimizers.append(get_sgd_optimizer(module.named_parameters(), 1e-3, 0, 0, 0, False))
        optimizers[0].step(module.named_gradients())
        return loss

    return step
