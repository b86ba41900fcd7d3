"""What CUDA's kernels require beyond shapes, as their sources in torch say. Fake tensors check none of it."""

import torch

HALVES = (torch.float16, torch.bfloat16)


def _is_aligned(tensor):
    *strides, last = tensor.stride()
    steps = [stride for stride, size in zip(strides, tensor.shape, strict=False) if size > 1]
    return last == 1 and all(each * tensor.element_size() % 16 == 0 for each in (*steps, tensor.storage_offset()))


def _normalisation(named, capability):
    given = [named.get(name) for name in ("input", "weight", "bias", "grad_out")]
    assert len({each.dtype for each in given if each is not None}) == 1, "only the CPU takes mixed dtypes"


def _attention(named, capability):
    query, key, value = operands = [named[name] for name in ("query", "key", "value")]
    assert query.dtype == key.dtype == value.dtype and all(map(_is_aligned, operands))
    assert query.dtype != torch.bfloat16 or capability >= (8, 0)
    assert query.shape[3] * query.element_size() % 16 == 0


def _efficient(named, capability):
    _attention(named, capability)
    query, key, bias = named["query"], named["key"], named["attn_bias"]
    assert query.dtype in (torch.float32, *HALVES) and query.shape[1] == key.shape[1]
    assert bias is None or (bias.shape == (*query.shape[:3], key.shape[2]) and bias.dtype == query.dtype)
    assert bias is None or _is_aligned(bias)
    if "out" in named:
        assert named["out"].transpose(1, 2).is_contiguous() and named["logsumexp"].shape[2] % 32 == 0
        assert named["grad_out_"].dtype == query.dtype and named["logsumexp"].is_contiguous()


def _flash(named, capability):
    _attention(named, capability)
    query, key, value = (named[name] for name in ("query", "key", "value"))
    assert capability >= (8, 0) and query.dtype in HALVES and query.shape[3] == value.shape[3] <= 256
    assert not named.get("is_causal") or query.shape[2] == key.shape[2], "it aligns its triangle at the other corner"


def _fused_update(named, capability):
    lists = [named.get(name) for name in ("self", "grads", "exp_avgs", "exp_avg_sqs", "momentum_buffer_list")]
    for row in zip(*filter(None, lists), strict=True):
        assert len({(each.dtype, each.device, each.stride()) for each in row}) == 1
    assert all(step.is_cuda and step.dtype == torch.float32 for step in named.get("state_steps", ()))
    assert named.get("momentum_buffer_list") or not named.get("is_first_step"), "it warns of that"
    assert bool(named.get("momentum_buffer_list")) == bool(named.get("momentum"))


def _recurrent(named, capability):
    state = [each for each in (named["hx"], named["cx"]) if each is not None]
    assert all(each.is_contiguous() and each.dim() == 3 for each in state) and len(state) == 1 + (named["mode"] == 2)
    assert len({each.dtype for each in (named["input"], *state, *named["weight"])}) == 1
    assert named["weight_buf"] is not None, "it warns at each call without one"
    if "output_mask" in named:
        assert named["train"] and (named["cx"] is not None or not named["output_mask"][2])


def _for_each(named, capability):
    """A scalar on the host beside a list on the GPU would take the slow path, or fail."""
    assert all(each.is_cuda for each in named.values() if isinstance(each, torch.Tensor))


def _product(named, capability):
    assert all(
        each.is_floating_point() or each.is_complex() for each in named.values() if isinstance(each, torch.Tensor)
    )


_CHECKS = {
    ("native_layer_norm", "native_group_norm"): _normalisation,
    ("_scaled_dot_product_efficient_attention",): _efficient,
    ("_scaled_dot_product_flash_attention",): _flash,
    ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"): _fused_update,
    ("_cudnn_rnn",): _recurrent,
    ("mm", "bmm", "addmm", "mv", "dot"): _product,
}


def check(func, args, kwargs, capability):
    name = func.overloadpacket.__name__.removesuffix("_backward")
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    for names, holds in _CHECKS.items():
        if name in names:
            holds(named, capability)
    if name.startswith("_foreach_"):
        _for_each(named, capability)
