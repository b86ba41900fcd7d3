"""Changes of state that Ctrl-C, or an exception from any other signal handler, must not leave half made."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from trainexport.backends.protocol import Array, Runner

T = TypeVar("T")
_ATTEMPTS = 20  # an error that the action itself raises would come back for ever


def see_through(action: Callable[[], object], attempts: int = _ATTEMPTS) -> None:
    """Run an action that is safe to repeat. If it is interrupted, it runs again before the exception goes on."""
    try:
        action()
    except BaseException:
        if attempts > 1:
            see_through(action, attempts - 1)
        raise


def write_all(runner: Runner, values: Mapping[str, Array], then: Callable[[], object] = lambda: None) -> None:
    """Write all of the values and call ``then``, which must be safe to repeat, or do none of it."""
    waiting = list(values.items())

    def write_the_rest() -> None:
        while waiting:
            runner.write(*waiting[-1])
            waiting.pop()
        then()

    see_through(write_the_rest)


def with_value(runner: Runner, key: str, value: int, action: Callable[[], T]) -> T:
    """Run an action while a piece of state holds another value.

    This is no context manager, and has no ``finally``: an interrupt at the start of either would skip the restoring.
    """
    original = runner.read(key)
    try:
        runner.write(key, value)
        result = action()
        runner.write(key, original)
    except BaseException:
        see_through(lambda: runner.write(key, original))
        raise
    return result
