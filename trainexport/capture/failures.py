"""Turning whatever went wrong inside the user's model into a BuildError that says where."""

import contextlib
import dis
import itertools
import logging
import os
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import torch

from trainexport import errors
from trainexport._torch import autograd, fakes, reading, tracing
from trainexport.capture.source_lines import Line, place_of
from trainexport.errors import BuildError, first_line, layer_in_words
from trainexport.ir.calls import check_call
from trainexport.ir.graph import Graph
from trainexport.ops import is_storable

_TORCH_AND_OURS = tuple(f"{Path(module.__file__ or '').parent}{os.sep}" for module in (torch, errors))
_PYTHONS_OWN = (f"{Path(traceback.__file__).parent}{os.sep}", "<")
_EXPERTS = (
    "If you set experts_implementation on a Hugging Face model, leave it at its default. Code that loops over the "
    "experts that a batch has chosen must loop over all of them instead."
)
_LEFT_NONE = (
    "Libraries skip some work under torch.compiler.is_compiling(). If that leaves an optional input None, such as "
    "attention_mask, pass it in the example."
)
PACKED_SEQUENCES = "With packed sequences, keep the lengths in a tensor, and give pad_packed_sequence a total_length."
_ELSEWHERE = "Write that line with other torch operations, or compute its result outside and pass it in as an input."
DENSE_ONLY = "A graph holds dense tensors only: use .to_dense(), or keep the indices and values and use index_add."
SPARSE_GRADIENTS = (
    "An artifact's gradients are dense, which gives the same result under SGD and Adagrad without weight decay "
    "and with the usual eps. "
    "Use one of those, or make the embedding with sparse=False and use any optimizer."
)
_NOT_DENSE = "does not support dense gradients"  # as SparseAdam says
_NO_GPU = re.compile("not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver|ATen_cuda|dummy base class")
_WHILE_TRACED = (
    "A traced tensor has no values, and a dynamic size is no int, so remove that check or make the size static."
)
# Python raises these by itself, whether the values at hand are real or traced.
_PLAIN_ERRORS = (NameError, LookupError, ZeroDivisionError)


def is_users(filename: str) -> bool:
    """Whether a file holds the user's code, or a library's other than torch, Python's own and this one."""
    is_pythons = filename.startswith(_PYTHONS_OWN) and "site-packages" not in filename
    return not is_pythons and not filename.startswith(_TORCH_AND_OURS)


def source_line(error: BaseException) -> str:
    """The innermost line of the user's own code that the error passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""


def fails_in_eager(title: str, error: BaseException, when: str = "") -> BuildError:
    """The refusal of a routine whose own code raises on the example, with no trace involved."""
    if _NOT_DENSE in str(error):
        return BuildError(f"{title.capitalize()} needs sparse gradients. {SPARSE_GRADIENTS}")
    if _NO_GPU.search(str(error)):
        return BuildError(
            f"{title.capitalize()} needs a GPU itself{source_line(error)}, and a build runs on the CPU: "
            f"{first_line(error).rstrip('.')}. Make tensors with device=, and leave streams, events, generators and "
            "kernels that only CUDA has out of the step."
        )
    return BuildError(
        f"{title.capitalize()} fails on the example in eager PyTorch{when}{source_line(error)}: "
        f"{type(error).__name__}: {first_line(error)}"
    )


def without_paths(message: str) -> str:
    """A message that is fit to be stored: an artifact holds no local path and no source text."""
    return re.sub(
        r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][\w.-]+){2,}",
        "...",
        re.sub(r" at ((?! at )[^`])*?:\d+( \(`.*?`\))?", "", message),
    )


@contextlib.contextmanager
def tolerated(kind: type[Exception], what: str) -> Iterator[None]:
    """A context that logs an error of this kind, as a failure of ``what``, and lets the build go on."""
    try:
        yield
    except kind:
        logging.getLogger(__name__).debug("%s failed.", what, exc_info=True)


@contextlib.contextmanager
def no_hidden_branch() -> Iterator[None]:
    """A branch on a tensor's value stops a trace, unless the model catches the error. This raises that one again."""
    with fakes.noting_branches() as made:
        yield
    for error in made:  # a traceback starts at the frame that caught it
        if error.__traceback__ and is_users(error.__traceback__.tb_frame.f_code.co_filename):
            raise error


def raise_as_python_would(error: Exception) -> NoReturn:
    """Raise an error in place of Python's arithmetic, so that it counts as the traced code's own."""
    raise error


def eager_would_raise(error: Exception) -> bool:
    """Whether an error is the traced code's own, as from ``raise`` or ``assert``, and not one of tracing."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or isinstance(error, BuildError):
        return False
    code = last.tb_frame.f_code
    if code is raise_as_python_would.__code__:
        return True
    is_check = code.co_name.startswith(("_check", "_assert")) and code.co_filename == torch.__file__
    if code.co_filename.startswith(_TORCH_AND_OURS[1]) or (reading.is_machinery(code.co_filename) and not is_check):
        return False
    is_raised = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised or isinstance(error, _PLAIN_ERRORS) or "NoneType" in str(error)


def as_guard(error: Exception) -> str:
    """An error's message for the guard that takes its place, less any traced tensors that it shows."""
    text = re.split(r"Functional|FakeTensor|<tensor>|_to_functional|tensor\(\.\.\.", first_line(error))[0]
    return f"PyTorch would raise {type(error).__name__}: {without_paths(text).rstrip(' .:,')}"


@contextlib.contextmanager
def blaming(function: Callable[..., object]) -> Iterator[None]:
    """A context that notes on an error which of torch's functions was called. The outermost one has the last word."""
    try:
        yield
    except Exception as error:
        vars(error)["blamed_function"] = getattr(function, "__name__", None)
        raise


def needs_value(error: Exception) -> bool:
    """Whether a trace stopped at a number that only the data decide."""
    return isinstance(error, fakes.DataDependent) or "DataDependent" in type(error).__name__


def _cause(error: Exception) -> str:
    """Why a trace stopped, and the remedy. What torch says of its own insides is left to the error's ``__cause__``."""
    text, name = str(error), vars(error).get("blamed_function")
    called = "an operation" if name is None else f"`{name}`"
    if needs_value(error):
        return (
            "Python needs a tensor's value there, or a number that changes, where only a fixed one can "
            "stand: as a size, as the length of a loop, or as an option such as label_smoothing or a layer's momentum. "
            "Write it with tensor operations, such as torch.where or a mask."
        )
    if tracing.is_from_control_flow(error):
        return "a graph is straight-line code. Write a Python loop of a fixed length instead."
    if "non-functional tensor with a functional" in text or "an entirely functional graph" in text:
        return (
            "it writes to a tensor that is not the model's, and that an artifact would hold as a constant. "
            "Compute a new tensor instead, or make that one a buffer of the model."
        )
    if ".numpy()" in text:
        return "it leaves torch for NumPy. Write that part with torch operations."
    if _NOT_DENSE in text:
        return f"this optimizer needs sparse gradients. {SPARSE_GRADIENTS}"
    if "sparse" in f"{name} {text}".lower():
        return f"it uses a sparse tensor. {DENSE_ONLY}"
    if eager_would_raise(error) and not any(word in text for word in ("SymInt", "FakeTensor", "FunctionalTensor")):
        remedy = _LEFT_NONE if "NoneType" in text else _WHILE_TRACED
        return f"it raises {type(error).__name__} while it is traced ({first_line(error).rstrip('.')}). {remedy}"
    if "DynamicOutputShape" in type(error).__name__:
        return f"the values decide the size of what {called} gives, in a way that torch cannot trace. {_ELSEWHERE}"
    return f"torch cannot trace {called} there, as it is called. {_ELSEWHERE}"


def _is_in_users_backward(error: Exception) -> bool:
    """Whether it comes from a hook or a custom backward pass."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(
        is_users(each.filename) for each in itertools.dropwhile(lambda f: not autograd.starts_backward(f), frames)
    )


def explain_trace(error: Exception, layer: str, title: str = "the model", line: Line | None = None) -> BuildError:
    """What stopped a trace in this layer of the routine with this title. A backward pass has its own ``line``."""
    place = layer_in_words(layer) if layer or title == "the model" else title
    where = f"Cannot capture {place}{line if line and not _is_in_users_backward(error) else source_line(error)}"
    if isinstance(error, BuildError):
        return type(error)(f"{where}. {error}")
    return BuildError(f"{where}: {_cause(error)}" + (f" {_EXPERTS}" if "expert" in layer else ""))


def require_storable(graph: Graph) -> None:
    """Refuse, all at once, the operators that a loader would not accept."""
    problems: dict[str, str] = {}
    for node in graph.nodes:
        try:
            check_call(node)
        except ValueError as error:
            why = str(error) if is_storable(node.op) else node.op.removesuffix(".default")
            problems.setdefault(why, place_of(node.op, node.layer))
    if not problems:
        return
    remedy = "Write those lines with other torch operations."
    if any(not op.startswith(("aten.", "prims.")) and "." in op.split()[0] for op in problems):
        remedy = (
            "A custom operator that is not written in Python would need its author's code at load time: write it in "
            "torch operations, inside a torch.autograd.Function if it has a backward of its own."
        )
    listed = "; ".join(f"{op} in {place}" for op, place in problems.items())
    raise BuildError(f"An artifact cannot hold these operators: {listed}. {remedy}")
