"""Which branches on sizes to follow, which only the check can tell."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from trainexport.artifact.signature import Signature
from trainexport.capture import failures
from trainexport.capture.decisions.decider import Lessons
from trainexport.errors import BuildError
from trainexport.verify.small_sizes import OTHER_PATH

T = TypeVar("T")


def _lacking_size_one(signatures: Iterable[Signature]) -> int:
    return sum(dim.note == OTHER_PATH for signature in signatures for dim in signature.dims.values())


def best_attempt(attempt: Callable[[Lessons], T], signatures: Callable[[T], Iterable[Signature]]) -> T:
    """``attempt`` captures and checks. Its result takes as many sizes as can be had.

    Libraries often branch at size 1 only for speed, and a graph with both sides would compute both. So those branches
    are followed only if the graph proves wrong at that size without them. If following a branch fails, the sizes that
    would take it are refused when a batch has them.
    """
    lessons = Lessons("open")
    try:
        first = attempt(lessons)
    except BuildError:
        if not lessons.followed_sizes:
            raise
        return attempt(Lessons("none"))
    if lessons.differs_at_one and (lacking := _lacking_size_one(signatures(first))):
        with failures.tolerated(BuildError, "Following the branches at size 1"):
            second = attempt(Lessons("all"))
            if _lacking_size_one(signatures(second)) < lacking:
                return second
    return first
