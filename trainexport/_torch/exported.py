"""The private parts of ``torch.export``: its log, and the nodes and hooks that it adds to a program."""

import contextlib
import logging
from unittest import mock

import torch
from torch import fx, nn


def logging_errors_to(errors: list[BaseException]) -> contextlib.AbstractContextManager[object]:
    """A context in which the errors that ``torch.export`` logs go into this list, and are not shown.

    ``torch.export.load`` logs the real cause of a failure, and raises something vaguer.
    """

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and record.exc_info[1]:
                errors.append(record.exc_info[1])

    return mock.patch.multiple(logging.getLogger("torch.export"), handlers=[Collector()], propagate=False)


def drop_input_checks(program_module: nn.Module) -> None:
    """A program's module checks its inputs in a hook that cannot read symbolic sizes. Its guards function stays."""
    program_module._forward_pre_hooks.clear()
    program_module._forward_hooks.clear()


def is_metadata_check(node: fx.Node) -> bool:
    """Whether a node asserts that a tensor has the dtype and the device that it had in the export."""
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def is_autocast_region(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "wrap_with_autocast"
