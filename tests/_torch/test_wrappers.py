"""What _torch/ reads from torch's private names, and that each of its patches ends with its context."""

import contextlib
import logging
import sys
import warnings

import torch

from trainexport._torch import autograd, dispatch, exported, fakes, patches, process

aten = torch.ops.aten


def test_what_a_schema_declares():
    first, second = torch.ones(1), torch.ones(1)
    assert [id(each) for each in dispatch.written_by(aten.add_.Tensor, (first, second), {})] == [id(first)]
    assert [id(each) for each in dispatch.written_by(aten.neg.out, (first,), {"out": second})] == [id(second)]
    assert dispatch.by_name(aten.add.Tensor, (1, 2), {"alpha": 3}) == {"self": 1, "other": 2, "alpha": 3}
    assert dispatch.defaults(aten.add.Tensor)["alpha"] == 1
    assert dispatch.returns_alias(aten.t.default) and not dispatch.returns_alias(aten.add.Tensor)
    assert dispatch.is_random(aten.rand.default) and not dispatch.is_overload(aten.rand)


def test_a_branch_on_data_is_noted_even_if_it_is_caught():
    with fakes.new_fake_mode(), fakes.noting_branches() as noted:
        count = torch.empty(5).nonzero().shape[0]
        with contextlib.suppress(fakes.DataDependent):
            bool(count > 2)
    assert noted and fakes.symbol_from_data(count) is not None
    assert fakes.symbol_from_data(fakes.new_size(fakes.new_fake_mode(), "n", 4, 2, None)) is None


def test_a_function_is_watched_only_inside_the_context():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor, label):
            return tensor.clone()

    seen = []
    with autograd.watching_functions(lambda function, arguments: seen.append((function, arguments[1]))):
        Same.apply(torch.ones(1), "inside")
    Same.apply(torch.ones(1), "outside")
    assert seen == [(Same, "inside")]


def test_lines_are_followed_up_to_the_one_that_matters():
    namespace, before = {"done": []}, sys.gettrace()
    with patches.following_lines(lambda file: file == "model.py", lambda: bool(namespace["done"])) as lines:
        exec(compile("a = 1\ndone.append(a)\nb = 2", "model.py", "exec"), namespace)
    assert lines[-1] == "model.py:2" and sys.gettrace() is before


def test_the_errors_that_torch_export_logs_are_collected():
    log, errors, error = logging.getLogger("torch.export"), [], ValueError("the cause")
    before = list(log.handlers), log.propagate
    with exported.logging_errors_to(errors):
        log.error("It failed.", exc_info=error)
    assert errors == [error] and (log.handlers, log.propagate) == before


def test_only_one_kind_of_warning_is_shown_otherwise():
    shown = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = usual = lambda message, *rest: shown.append(f"usual {message}")
        with process.showing_warnings(FutureWarning, lambda message: shown.append(f"ours {message}")):
            warnings.warn("a", FutureWarning, stacklevel=1)
            warnings.warn("b", UserWarning, stacklevel=1)
        assert shown == ["ours a", "usual b"] and warnings.showwarning is usual
