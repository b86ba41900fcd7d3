"""The graphs for a GPU on real CPU tensors, so that their numbers can be checked.

Plain torch stands in for the kernels that only CUDA has, and the C++ of the jitted ones is compiled for this machine.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
from fake_cuda import gpu_target, with_jitted
from torch.cuda.jiterator import _CodeParser
from torch.utils._python_dispatch import TorchDispatchMode

from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import lowering
from trainexport.backends.fx.kernels.cuda import attention
from trainexport.ops.definitions import randomness

C_TYPES = {torch.float32: "float", torch.int32: "int", torch.int64: "long long"}
SCALARS = {bool: ("bool", ctypes.c_bool), int: ("long long", ctypes.c_longlong), float: ("double", ctypes.c_double)}


@functools.cache
def _compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        subprocess.run(["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library], input=source.encode(), check=True)
        return ctypes.CDLL(library).run


def compile_elementwise(code, outputs, **defaults):
    name = _CodeParser(code).function_name

    def kernel(*tensors, **scalars):
        assert list(scalars) == list(defaults)
        dtype = torch.float32 if tensors[0].is_floating_point() else tensors[0].dtype
        given = [each.to(dtype).contiguous() for each in torch.broadcast_tensors(*tensors)]
        made, kind = [torch.empty_like(given[0]) for _ in range(outputs)], C_TYPES[dtype]
        arrays = [f"a{n}[at]" for n in range(len(given) + outputs)]
        arguments = [*arrays[: len(given)], *scalars, *(arrays[len(given) :] if outputs > 1 else ())]
        declared = [f"{kind}* a{n}" for n in range(len(arrays))] + [
            f"{SCALARS[type(v)][0]} {n}" for n, v in scalars.items()
        ]
        run = _compiled(f"""int __float_as_int(float x) {{ return __builtin_bit_cast(int, x); }} {code}
            extern "C" void run(int count, {", ".join(declared)}) {{ for (int at = 0; at < count; ++at)
            {f"{arrays[-1]} =" if outputs == 1 else ""} {name}<{kind}>({", ".join(arguments)}); }}""")
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (*given, *made)]
        run(given[0].numel(), *pointers, *(SCALARS[type(value)][1](value) for value in scalars.values()))
        return made if outputs > 1 else made[0]

    return kernel


def _attended(query, key, value, bias, is_causal, scale, kept):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1).float() for each in (key, value))
    scores = query.float() @ key.mT * (scale or query.shape[3] ** -0.5) + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -torch.inf)
    return (
        ((torch._safe_softmax(scores, 3) * kept) @ value).to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    )


def _recurrent(x, hidden, cell, weights, mode):
    function = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru][mode]
    with torch.backends.mkldnn.flags(enabled=False):
        return function(
            x, hidden if cell is None else (hidden, cell), weights, len(weights) >= 4, 1, 0.0, False, False, False
        )


def _gradients(function, operands, grads):
    """Autograd is off inside a kernel, and this turns it on again."""
    with torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS), torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in operands]
        results = function(*leaves)
        pairs = [(each, grad) for each, grad in zip(results, grads, strict=False) if grad is not None]
        return torch.autograd.grad([each for each, _ in pairs], leaves, [grad for _, grad in pairs])


_USUAL_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


class CudaKernels(TorchDispatchMode):
    """Attention draws the mask that the stored graph has for its site, and hands that on in the seed's place."""

    draws = None

    def _attention(self, query, key, value, bias, dropout, is_causal, scale):
        size = [*query.shape[:3], key.shape[2]]
        kept = randomness.bernoulli(*self.draws, size, 1 - dropout) / (1 - dropout) if self.draws else torch.ones(())
        logsumexp = torch.empty(*size[:2], size[2] + -size[2] % 32)
        return _attended(query, key, value, bias, is_causal, scale, kept), logsumexp, kept, torch.empty(())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        named = {each.name: each.default_value for each in func._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | (kwargs or {})
        name = func.overloadpacket.__name__.removeprefix("_scaled_dot_product_")
        if name in ("efficient_attention", "flash_attention"):
            operands = map(named.get, ("query", "key", "value", "attn_bias", "dropout_p", "is_causal", "scale"))
            output, logsumexp, *seeds = self._attention(*operands)
            return (
                (output, logsumexp, *seeds)
                if "efficient" in name
                else (output, logsumexp, None, None, 0, 0, *seeds, None)
            )
        if name in ("efficient_attention_backward", "flash_attention_backward"):
            kept = named["philox_seed"] if named["dropout_p"] else 1
            options = named.get("attn_bias"), named["is_causal"], named["scale"], kept
            found = _gradients(lambda *operands: [_attended(*operands, *options)], args[1:4], args[:1])
            found = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in found]
            return (*found, None) if "efficient" in name else tuple(found)
        if name == "native_batch_norm_backward":  # the CPU's kernel alone needs both in one layout
            return func(args[0].contiguous(), args[1].contiguous(), *args[2:], **(kwargs or {}))
        if name == "_cudnn_rnn_flatten_weight":
            return torch.empty(1)
        if name == "_cudnn_rnn":
            results = _recurrent(*map(named.get, ("input", "hx", "cx", "weight", "mode")))
            return *results, *[torch.empty(0)] * (5 - len(results))
        if name == "_cudnn_rnn_backward":
            state = [each for each in (named["hx"], named["cx"]) if each is not None]

            def layer(x, *others):
                cell = others[1] if len(state) == 2 else None
                return _recurrent(x, others[0], cell, list(others[len(state) :]), named["mode"])

            grads = [named[each] for each in ("grad_output", "grad_hy", "grad_cy")]
            of_input, *found = _gradients(layer, [named["input"], *state, *named["weight"]], grads)
            return of_input, found[0], found[1] if len(state) == 2 else None, found[len(state) :]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def as_on_a_gpu(path, **changes):
    """A context in which an fx trainer on the CPU runs the artifact's graphs as they are lowered for a GPU."""
    target, kernels = gpu_target(Artifact(path).manifest, **changes), CudaKernels()

    def seeded(key, site, device):
        kernels.draws = None if key is None else (key, site)
        return contextlib.nullcontext()

    with (
        mock.patch.object(lowering, "target_of", lambda device, state: target),
        mock.patch.object(attention, "_seeded", seeded),
        with_jitted(compile_elementwise),
        kernels,
    ):
        yield
