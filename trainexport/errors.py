"""The errors that trainexport raises on purpose, and help with wording them."""

from collections.abc import Iterable


class Error(Exception):
    """The base class of every error that trainexport raises on purpose. Catch it to handle them all.

    The message says what was wrong and, where there is one, the remedy.
    """


class BuildError(Error):
    """The model or recipe cannot be turned into an artifact that trains as PyTorch does.

    A build refuses rather than write an artifact that would train differently. An earlier artifact at the same path is
    unchanged.
    """


class ArtifactError(Error):
    """An artifact or checkpoint is missing or damaged, or cannot do what was asked on this machine.

    For example, it is of a newer format, it lacks the backend that was asked for, or a checkpoint belongs to another
    artifact.
    """


class InputError(Error):
    """A batch, data file or argument is not what the artifact takes.

    No state has changed, so a training loop may leave the batch out and go on.
    """


class BuildWarning(UserWarning):
    """The build succeeded, but the artifact may not do what its author expects.

    The artifact keeps the text, and ``trainexport inspect`` shows it. To make it an error, use
    ``warnings.simplefilter("error", trainexport.BuildWarning)``.
    """


class Fault(Exception):
    """A guard failed inside a running graph. The runtime turns this into an InputError."""

    def __init__(self, number: int) -> None:
        self.number = number


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that proposes the choice nearest to a misspelt word, or nothing if none is near."""
    import difflib

    lowered = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), lowered, n=1)
    return f" Did you mean {lowered[near[0]]!r}?" if near else ""


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, quoted, and how many more there are."""
    listed = [repr(name) for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def layer_in_words(layer: str) -> str:
    """What a message calls the layer of this name. The model itself has an empty name."""
    return f"the layer {layer!r}" if layer else "the model's forward or its loss"


def first_line(error: BaseException) -> str:
    """The part of a library's error that is fit to quote in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)[:400]
