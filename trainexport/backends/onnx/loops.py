"""A loop over an axis of any length, for decompositions. It becomes an ONNX Scan.

The trace stays flat: the step is traced once, between two marks.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from trainexport._torch import library
from trainexport.ops.definitions.recurrent import Step, Tensors

__all__ = ["BEGIN", "END", "Step", "Tensors", "scan"]

BEGIN, END = "trainexport_onnx.begin_loop.default", "trainexport_onnx.end_loop.default"
_marks: Any = torch.ops.trainexport_onnx


def scan(step: Step, carried: Tensors, sequences: Tensors, reverse: bool = False) -> tuple[Tensors, Tensors]:
    """What is carried after a step for each slice of the sequences, and what the steps emit, in the slices' order."""
    count = len(carried)
    given = _marks.begin_loop(list(carried), list(sequences), reverse)
    after, emitted = step(given[:count], given[count:])
    found = _marks.end_loop(list(after), list(emitted), given, sequences[0].shape[0])
    return found[:count], found[count:]


def _only_traced() -> NoReturn:
    raise NotImplementedError("A mark exists only in a trace.")


def _begin(carried: list[Tensor], sequences: list[Tensor], reverse: bool) -> list[Tensor]:
    _only_traced()


def _end(carried: list[Tensor], emitted: list[Tensor], given: list[Tensor], length: int) -> list[Tensor]:
    """It takes what the step was ``given``, so that the first mark stays in the graph as long as this one does."""
    _only_traced()


def _one_step(carried: list[Tensor], sequences: list[Tensor], reverse: bool) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in carried] + [each.new_empty(each.shape[1:]) for each in sequences]


def _all_steps(carried: list[Tensor], emitted: list[Tensor], given: list[Tensor], length: int) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in carried] + [each.new_empty(length, *each.shape) for each in emitted]


library.define(BEGIN.removesuffix(".default"), _begin, _one_step)
library.define(END.removesuffix(".default"), _end, _all_steps)
