"""Turning whatever went wrong inside the user's model into a BuildError that says where."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from trainexport import errors
from trainexport._torch import fakes, tracing
from trainexport.errors import BuildError, first_line, layer_in_words
from trainexport.ir.calls import check_call
from trainexport.ir.graph import Graph
from trainexport.ops import is_storable

_TORCH_AND_OURS = tuple(str(Path(module.__file__ or "").parent) for module in (torch, errors))
_PYTHONS_OWN = (str(Path(traceback.__file__).parent), "<")
_EXPERTS = "For a Hugging Face mixture of experts, make the model with experts_implementation='batched_mm'."
# The files and functions in which torch branches on a value, and how a model can keep out of them.
_OWN_VALUE_CHECKS = {
    "distributions/distribution.py": "Pass validate_args=False to the distribution.",
    tracing.CAUSAL_MASK_CHECK: "Say whether the mask is causal, with is_causal= or tgt_is_causal=.",
    "gaussian_nll_loss": "Write the loss out: (var.log() + (input - target) ** 2 / var) / 2.",
}


def is_users(filename: str) -> bool:
    """Whether a file holds the user's code, or a library's other than torch, Python's own and this one."""
    is_pythons = filename.startswith(_PYTHONS_OWN) and "site-packages" not in filename
    return not is_pythons and not filename.startswith(_TORCH_AND_OURS)


def source_line(error: BaseException) -> str:
    """The innermost line of the user's own code that the error passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""


def without_paths(message: str) -> str:
    """A message that is fit to be stored: an artifact holds no local path and no source text."""
    return re.sub(
        r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][\w.-]+){2,}", "...", re.sub(r" at [^`]*?:\d+( \(`.*?`\))?", "", message)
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


def explain_trace(error: Exception, layer: str) -> BuildError:
    """What stopped a trace while it was in this layer, and the remedy."""
    where = f"Cannot capture {layer_in_words(layer)}{source_line(error)}"
    text, about_experts = str(error), f" {_EXPERTS}" if "expert" in layer else ""
    if isinstance(error, BuildError):
        return BuildError(f"{where}. {error}")
    if isinstance(error, fakes.DataDependent) or "DataDependent" in type(error).__name__:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_users(frame.filename)]
        for ending, remedy in _OWN_VALUE_CHECKS.items():
            if any(frame.filename.endswith(ending) or frame.name.endswith(ending) for frame in frames):
                return BuildError(f"{where}: torch itself looks at a tensor's values there. {remedy}")
        return BuildError(
            f"{where}: Python needs a tensor's value there, for a branch, a loop or a size, and a graph takes the "
            f"same path for every batch. Write it with tensor operations, such as torch.where or a mask.{about_experts}"
        )
    if tracing.is_from_control_flow(error):
        return BuildError(f"{where}: a graph is straight-line code. Compute both sides and choose with torch.where.")
    if "non-functional tensor with a functional" in text or "an entirely functional graph" in text:
        return BuildError(
            f"{where}: it writes to a tensor that is not the model's, and that an artifact would hold as a constant. "
            "Compute a new tensor instead, or make that one a buffer of the model."
        )
    if ".numpy()" in text:
        return BuildError(f"{where}: it leaves torch for NumPy. Write that part with torch operations.")
    return BuildError(f"{where}: {type(error).__name__}: {first_line(error)}{about_experts}")


def require_storable(graph: Graph) -> None:
    """Refuse, all at once, the operators that a loader would not accept."""
    problems: dict[str, str] = {}
    for node in graph.nodes:
        try:
            check_call(node)
        except ValueError as error:
            why = str(error) if is_storable(node.op) else node.op.removesuffix(".default")
            problems.setdefault(why, node.layer)
    if not problems:
        return
    remedy = "Write those parts with other torch operations."
    if any(not op.startswith(("aten.", "prims.")) and "." in op.split()[0] for op in problems):
        remedy = (
            "A custom operator would need its author's code at load time: write it in torch operations, "
            "inside a torch.autograd.Function if it has a backward of its own."
        )
    if any("grouped_mm" in op or "expert" in layer for op, layer in problems.items()):
        remedy = _EXPERTS
    listed = "; ".join(f"{op} in {layer_in_words(layer)}" for op, layer in problems.items())
    raise BuildError(f"An artifact cannot hold these operators: {listed}. {remedy}")
