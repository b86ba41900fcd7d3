"""With ``reference=``, what ``torch.export`` erased is found on the live model, though the example may not show it."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainexport
from trainexport import BuildError, BuildWarning

X, Y = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))


class Middle(nn.Linear):
    def __init__(self, body):
        super().__init__(4, 4)
        self.body = body

    def forward(self, x):
        h = super().forward(x)
        return self.body(h) if h.requires_grad else h


def network(body=lambda h: h):
    return nn.Sequential(nn.Linear(4, 4), Middle(body), nn.Tanh(), nn.Linear(4, 4))


def build(out, model, exported=None, **options):
    program = torch.export.export(exported or model, (X,))
    options = {"loss": "mse", "optimizer": "sgd", **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BuildWarning)
        trainexport.build(program, out, reference=model, target=Y, **options)
    return [str(each.message) for each in caught if "erased" in str(each.message)]


def clip(gradient):
    """The example's gradients are far smaller than this."""
    return gradient.clamp(-10, 10)


def clip_all(gradients):
    return tuple(None if each is None else clip(each) for each in gradients)


def clip_accumulated(parameter):
    parameter.grad.clamp_(-10, 10)


def after(action):
    return lambda h: (action(h), h)[1]


IN_FORWARD = {
    "tensor": lambda h: h.register_hook(clip),
    "node": lambda h: h.grad_fn.register_hook(lambda inputs, outputs: clip_all(inputs)),
    "before node": lambda h: h.grad_fn.register_prehook(clip_all),
}
ON_THE_LAYER = {
    "parameter": lambda layer: layer.weight.register_hook(clip),
    "accumulated": lambda layer: layer.weight.register_post_accumulate_grad_hook(clip_accumulated),
    "module": lambda layer: layer.register_full_backward_hook(lambda _, inputs, outputs: clip_all(inputs)),
    "before module": lambda layer: layer.register_full_backward_pre_hook(lambda _, outputs: clip_all(outputs)),
}


@pytest.mark.parametrize("kind", [*IN_FORWARD, *ON_THE_LAYER])
def test_a_hook_that_clips_is_refused_though_the_example_is_too_mild(kind, out):
    plain = network()
    model = copy.deepcopy(plain)
    if kind in IN_FORWARD:
        model[1].body = after(IN_FORWARD[kind])
    else:
        ON_THE_LAYER[kind](model[1])
    with pytest.raises(BuildError, match=r"hook.* in the layer '1', which changes gradients.*from the live module"):
        build(out, model, plain)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_hook_that_only_logs_draws_a_warning_and_stays_registered(out):
    model, seen = network(), {}
    model[3].register_full_backward_hook(lambda layer, inputs, outputs: seen.update(gradient=outputs[0]))
    (warning,) = build(out, model)
    assert "backward hook, in the layer '3'" in warning and seen == {}
    model(X).sum().backward()
    assert seen["gradient"].eq(1).all()


def test_a_hook_on_a_parameter_that_the_program_shares_is_kept(out):
    model = network()
    model[1].weight.register_hook(clip)
    assert build(out, model) == []
    F.mse_loss(model(X), Y * 1e4).backward()
    assert model[1].weight.grad.abs().max() == 10
    torch.testing.assert_close(trainexport.load(out).gradients(X, Y * 1e4)["1.weight"], model[1].weight.grad)


def test_a_hook_that_no_training_depends_on_is_ignored(out):
    model = network(after(IN_FORWARD["tensor"]))
    assert build(out, model, optimizer=torch.optim.SGD(model[3].parameters(), lr=0.1)) == []


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h * h

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def test_a_custom_function_draws_a_warning_in_the_model_and_none_in_the_loss(out):
    (warning,) = build(out, network(Square.apply))
    assert "autograd.Function Square, in the layer '1'" in warning
    assert build(out, network(), loss=lambda output, target: Square.apply(output - target).mean()) == []


def test_a_stage_is_searched_too(out):
    model = network(after(IN_FORWARD["tensor"]))
    with pytest.raises(BuildError, match="a hook on a tensor, in the layer '1'"):
        trainexport.build_stage(torch.export.export(model, (X,)), out, reference=model, optimizer="sgd")
