"""Code that is written for CUDA, built without one, beside a twin that is written for the CPU."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import trainexport
from trainexport import BuildError, BuildWarning

pytestmark = [
    pytest.mark.filterwarnings("error::trainexport.BuildWarning"),
    pytest.mark.filterwarnings("ignore:.*CUDA is not available", "ignore::FutureWarning"),
]
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch forgets nothing where there is a GPU")
X, Y = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body

    def forward(self, x):
        return self.body(self, x).float()


def assert_trains_as(body, twin, out, **options):
    trainexport.build(Net(body), out, (X,), loss="mse", target=Y, optimizer={"name": "sgd", "lr": 1.0}, **options)
    trainer, model = trainexport.load(out), Net(twin)
    trainer.step(X, Y)
    F.mse_loss(model(X), Y).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    torch.testing.assert_close(dict(trainer.state_dict()), dict(model.state_dict()))


def linear(layer, x, dtype):
    return F.linear(x.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype))


def under_default_device(x):
    with torch.device("cuda"):
        return x * torch.ones(4)


def with_housekeeping(x):
    with torch.cuda.device(x.device), torch.cuda.nvtx.range("layer"):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return x.to(torch.cuda.current_device())


IDENTITIES = {
    "cuda": lambda x: x.cuda().cuda(1).cuda(x.get_device(), non_blocking=True),
    "to": lambda x: x.to("cuda").to(torch.device("cuda:1"), torch.float64).to(0).to(device="cuda", dtype=x.dtype),
    "factories": lambda x: x * torch.tensor([1.0], device="cuda") + x.new_zeros(4, device=torch.device("cuda", 1)),
    "type": lambda x: x.type(torch.cuda.DoubleTensor).type("torch.cuda.FloatTensor"),
    "pinned": lambda x: x * torch.ones(4).pin_memory().cuda() + torch.zeros(4, pin_memory=True),
    "default device": under_default_device,
    "housekeeping": with_housekeeping,
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_a_named_device(name, out):
    identity = IDENTITIES[name]
    assert_trains_as(lambda m, x: m.second(identity(m.first(x))), lambda m, x: m.second(m.first(x)), out)


@pytest.mark.parametrize("move", [lambda table: table.cuda(), lambda table: table[:4].to(device="cuda")])
@pytest.mark.parametrize("is_buffer", [False, True])
def test_moving_a_plain_attribute_copies_it_and_moving_a_buffer_does_not(move, is_buffer, out):
    model = Net(lambda m, x: m.second(m.first(x) * move(m.table).add_(1)))
    model.table = nn.Buffer(torch.ones(4)) if is_buffer else torch.ones(4)
    trainexport.build(model, out, (X,), loss="mse", target=Y, optimizer={"name": "sgd", "lr": 0.0})
    trainer = trainexport.load(out)
    for factor in (2, 3, 4) if is_buffer else (2, 2, 2):
        torch.testing.assert_close(trainer.step(X, Y).loss, F.mse_loss(model.second(model.first(X) * factor), Y))


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.full((), 3.0 if grad.is_cuda else 5.0, device="cuda")


def tripling(m, x):
    return checkpoint(lambda h: m.second(Tripled.apply(h).cuda()).tanh(), m.first(x), use_reentrant=False)


def tripling_twin(m, x):
    hidden = m.first(x)
    hidden.register_hook(lambda grad: grad * 3)
    return m.second(hidden).tanh()


def test_a_custom_backward_in_a_checkpointed_block(out):
    assert_trains_as(tripling, tripling_twin, out)


def test_a_stage(out):
    trainexport.build_stage(Net(tripling), out, (X,), optimizer={"name": "sgd", "lr": 1.0})
    stage, model = trainexport.load_stage(out), Net(tripling_twin)
    _, saved = stage.forward(X)
    stage.backward(saved, Y)
    stage.update()
    model(X).backward(Y)
    torch.optim.SGD(model.parameters(), 1.0).step()
    torch.testing.assert_close(dict(stage.state_dict()), dict(model.state_dict()))


def in_float32(m, x):
    hidden = m.first(x)
    with torch.autocast("cuda", enabled=False):
        return m.second(hidden.float())


with warnings.catch_warnings(action="ignore"):

    @torch.cuda.amp.autocast(False)
    def exact(layer, x):
        return layer(x.float())

    @torch.autocast("cuda")
    def halved(layer, x):
        return layer(x)

    MADE_EARLY = torch.autocast("cuda")


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


class LowProduct(Product):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T


EXACT_SECOND_LAYERS = {
    "region": in_float32,
    "decorator": lambda m, x: exact(m.second, m.first(x)),
    "custom_fwd": lambda m, x: Product.apply(m.first(x), m.second.weight) + m.second.bias,
}


@pytest.mark.parametrize("name", EXACT_SECOND_LAYERS)
def test_the_model_turns_the_option_off(name, out):
    def twin(m, x):
        return m.second(linear(m.first, x, torch.bfloat16).float())

    assert_trains_as(EXACT_SECOND_LAYERS[name], twin, out, autocast="bfloat16")


def test_a_custom_backward_has_the_autocast_of_its_forward(out):
    def body(m, x):
        return LowProduct.apply(m.first(x), m.second.weight) + m.second.bias

    def twin(m, x):
        return linear(m.first, x, torch.bfloat16) @ m.second.weight.bfloat16().T + m.second.bias

    assert_trains_as(body, twin, out, autocast="bfloat16")


def test_a_decorator_that_torch_has_disabled(out):
    assert_trains_as(
        lambda m, x: m.second(halved(m.first, x).float()),
        lambda m, x: m.second(linear(m.first, x, torch.float16).float()),
        out,
    )


@without_a_gpu
def test_a_region_whose_setting_is_lost_is_off_and_named(out):
    def body(m, x):
        with MADE_EARLY:
            return m.second(m.first(x))

    with pytest.warns(BuildWarning, match="with MADE_EARLY"):
        assert_trains_as(body, lambda m, x: m.second(m.first(x)), out)


def block(m, h):
    h = F.layer_norm(h, (4,))
    return torch.einsum("bi,oi->bo", h, m.second.weight).add(m.second.bias).softmax(-1) ** 2


def block_twin(m, h, dtype):
    h = F.layer_norm(h.float(), (4,)).to(dtype)
    return torch.einsum("bi,oi->bo", h, m.second.weight.to(dtype)).add(m.second.bias).softmax(-1) ** 2


@pytest.mark.parametrize(("dtype", "reentrant"), [(None, None), (torch.bfloat16, False), (None, True)])
def test_a_cuda_region_casts_as_cuda_does(dtype, reentrant, out):
    low = dtype or torch.float16

    def body(m, x):
        with torch.autocast("cuda", dtype=dtype):
            assert torch.is_autocast_enabled("cuda")
            assert torch.get_autocast_dtype("cuda") is low
            hidden = m.first(x)
            return block(m, hidden) if reentrant is None else checkpoint(block, m, hidden, use_reentrant=reentrant)

    assert_trains_as(body, lambda m, x: block_twin(m, linear(m.first, x, low), low), out)


def test_a_cpu_region_beside_a_cuda_region_casts_as_the_cpu_does(out):
    def on_cpu(m, h):
        with torch.autocast("cpu"):
            return torch.einsum("bi,oi->bo", m.second(h), m.second.weight).softmax(-1).exp()

    assert_trains_as(
        lambda m, x: on_cpu(m, halved(m.first, x).float()),
        lambda m, x: on_cpu(m, linear(m.first, x, torch.float16).float()),
        out,
    )


def loop(forward, scaler):
    model = Net(forward)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step, {"model": model, "optimizer": optimizer, "scaler": scaler}


def in_float16(m, x):
    with torch.cuda.amp.autocast():
        return block(m, Tripled.apply(m.first(x.cuda())))


def test_a_float16_loop_with_loss_scaling(out):
    def twin(m, x):
        hidden = linear(m.first, x, torch.float16)
        hidden.register_hook(lambda grad: grad * 3)
        return block_twin(m, hidden, torch.float16)

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    (step, state), (twin_step, twin_state) = loop(in_float16, scaler), loop(twin, copy.deepcopy(scaler))
    trainer = trainexport.load(trainexport.build_step(step, out, (X, Y), state=state))
    for _ in range(10):
        torch.testing.assert_close(trainer.step(X, Y).loss, twin_step(X, Y).detach())
    assert 0 < trainer.updates < 10
    torch.testing.assert_close(trainer.state_dict()["model.first.weight"], twin_state["model"].first.weight.detach())


@without_a_gpu
def test_a_scaler_that_disabled_itself(out):
    step, state = loop(in_float16, torch.amp.GradScaler())
    with pytest.raises(BuildError, match=r'GradScaler\("cpu"'):
        trainexport.build_step(step, out, (X, Y), state=state)
    step, state = loop(tripling, torch.amp.GradScaler())
    with pytest.warns(BuildWarning, match="neither scales"):
        trainexport.build_step(step, out, (X, Y), state=state)


def scaled(factor):
    return lambda m, x: m.second(m.first(x) * factor)


def asking(m, x):
    return scaled(2 if x.is_cuda else 3)(m, x)


def insisting(m, x):
    assert x.is_cuda
    assert not x.is_cpu
    return asking(m, x)


@pytest.mark.parametrize("body", [lambda m, x: asking(m, x.cuda()), lambda m, x: asking(m, x).cuda(), insisting])
def test_is_cuda_is_true_in_a_model_for_cuda(body, out):
    assert_trains_as(body, scaled(2), out)


def test_is_cuda_is_otherwise_false_with_a_warning(out):
    with pytest.warns(BuildWarning, match="2 if x.is_cuda else 3.*the CPU's side"):
        assert_trains_as(asking, scaled(3), out)


def test_a_library_is_told_the_truth(out):
    library = {}
    exec(compile("factor = lambda x: 2 if x.is_cuda else 3", "/lib/site-packages/fast.py", "exec"), library)
    factor = library["factor"]
    assert_trains_as(lambda m, x: scaled(factor(x.cuda()))(m, x), scaled(3), out)


@without_a_gpu
def test_a_side_that_needs_a_real_gpu(out):
    def with_stream(m, x):
        torch.cuda.current_stream()

    with pytest.warns(BuildWarning, match="CUDA's side was refused: The model needs a GPU itself"):
        assert_trains_as(lambda m, x: with_stream(m, x) if x.cuda().is_cuda else scaled(3)(m, x), scaled(3), out)
    with pytest.raises(BuildError, match=r"(?s)Neither side.*current_stream.*AssertionError"):
        assert_trains_as(lambda m, x: (insisting(m, x), with_stream(m, x)), None, out)


def state_of_torch():
    owners = (torch.autocast, torch.amp.GradScaler, torch.cuda.device, torch.amp.autocast_mode, torch.cuda.nvtx)
    with torch.autocast("cpu"):
        softmax = X.bfloat16().softmax(-1).dtype
    return (
        [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners],
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::exp", "AutocastCPU"),
        (torch.cuda.synchronize, X.is_cuda, softmax),
    )


def test_the_process_is_left_as_it_was_and_other_threads_see_no_change(out):
    def in_another_thread():
        with torch.autocast("cpu"):
            assert not torch.is_autocast_enabled("cuda")
            raise LookupError(X.bfloat16().exp().dtype)

    def body(m, x):
        with torch.autocast("cuda"), ThreadPoolExecutor() as pool:
            pool.submit(in_another_thread).result()

    before = state_of_torch()
    with pytest.raises(BuildError, match=r"LookupError: torch\.bfloat16"):
        assert_trains_as(body, None, out)
    assert state_of_torch() == before


def test_attention_may_ask_for_kernels_that_only_cuda_has(out):
    def attend(net, x):
        heads = net.first(x)[:, None, :, None]
        return net.second(F.scaled_dot_product_attention(heads, heads, heads)[:, 0, :, 0])

    assert_trains_as(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(attend), attend, out)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        trainexport.build(Net(attend), out.with_name("other"), (X,), loss="mse", target=Y, optimizer="sgd")
        assert not torch.backends.cuda.math_sdp_enabled()


def test_the_check_still_steers_a_line_that_asks_twice(out):
    def asking(net, x):
        for layer in (net.first, net.second):
            if layer.weight.abs().max() < 1e-9:
                return layer(x) * 3
        return net.second(net.first(x))

    assert_trains_as(asking, asking, out)
