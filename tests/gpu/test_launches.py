"""A step on fake CUDA launches hardly more kernels than eager would, and makes the host wait at most once."""

import contextlib
from collections import Counter
from unittest import mock

import gpu_models
import pytest
import torch
import torch.nn.functional as F
from fake_cuda import launches_of, run_on_fake_cuda
from imitated_cuda import CudaKernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trainexport
from cases import workloads


class Counting(TorchDispatchMode):
    """What an optimizer does with scalars alone is on the host."""

    def __init__(self):
        super().__init__()
        self.launches, self.is_updating = Counter(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        has_axes = any(each.dim() for each in tree_leaves(args) if isinstance(each, torch.Tensor))
        if has_axes or not self.is_updating:
            self.launches[func.overloadpacket.__name__] += launches_of(func, args)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def choosing_as_on_cuda():
    aten = torch.ops.aten

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
        )[0]

    def lstm(layer, x):
        state = [x.new_zeros(1, len(x), layer.hidden_size) for _ in range(2)]
        sizes = 2, layer.hidden_size, 0, 1
        operands = x.transpose(0, 1), layer._flat_weights, 4, torch.empty(1), *state
        return aten._cudnn_rnn(*operands, *sizes, False, 0.0, True, False, [], None)[0].transpose(0, 1), None

    with (
        mock.patch.object(F, "scaled_dot_product_attention", attention),
        mock.patch.object(F, "dropout", lambda x, p, training, inplace=False: torch.native_dropout(x, p, training)[0]),
        mock.patch.object(torch.nn.LSTM, "forward", lstm),
        CudaKernels(),
    ):
        yield


def eager_launches(model, batch, optimizers, clips):
    for _ in range(2):  # the first step makes the optimizer's state
        with choosing_as_on_cuda(), Counting() as counting:
            model(*batch).backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            counting.is_updating = True
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return +counting.launches


CASES = {
    **{f"encoder with {name}": (gpu_models.encoder, name) for name in gpu_models.STOCK},
    "encoder, clipped": (gpu_models.encoder, "AdamW"),
    "cnn": (workloads.cnn, "AdamW"),
    "gpt_dropout": (workloads.gpt_dropout, "AdamW"),
    "lstm": (gpu_models.recurrent, "AdamW"),
}


QUICK = ("encoder with NAdam", "encoder with Adafactor", "encoder, clipped", "cnn", "gpt_dropout", "lstm")


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in CASES]
)
def test_a_step_launches_at_most_a_tenth_more_than_eager(case, out):
    make, name = CASES[case]
    (model, make_batch), clips = make(), "clipped" in case
    batch, limit = make_batch(), 1.0 if clips else None
    trainexport.build(model, out, batch, optimizer=gpu_models.optimizers(name, model), clip_grad_norm=limit)
    fastest = {"fused": True} if name in ("SGD", "Adam", "AdamW", "Muon") else {"foreach": True}
    eager, record = (
        eager_launches(model, batch, gpu_models.optimizers(name, model, **fastest), clips),
        run_on_fake_cuda(out),
    )
    print(f"{case}: {record.launches.total()} launches, and {eager.total()} in eager")
    assert record.launches.total() <= 1.1 * eager.total(), f"{record.launches - eager} for {eager - record.launches}"
    assert record.synchronisations == 1
    assert run_on_fake_cuda(out, waits_for_host=False).synchronisations == 0
