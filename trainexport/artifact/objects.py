"""Where an artifact's state stood in the user's Python objects. Only ``copy_to`` needs it: the graphs do not."""

from typing import Annotated

from msgspec import Meta

from trainexport.ir.graph import Int64, Record

# The way from the objects that a build was given to one value: attribute names, keys and positions. A dict's key that
# is a parameter is written "@" and that parameter's key. A key of text that starts with "@" gets a second one.
# Any other key that is neither text nor an integer is "@=" and its literal, as in "@=0.9".
Route = Annotated[tuple[str | Int64, ...], Meta(min_length=1, max_length=64)]


class Weight(Record, frozen=True, tag_field="is", tag="weight"):
    """One of the modules' parameters or buffers.

    Attributes:
        key: Its key in the state.
    """

    key: str


class KeptTensor(Record, frozen=True, tag_field="is", tag="tensor"):
    """Any other tensor.

    Attributes:
        key: Its key in the state. If the state has no such key, no graph needs the tensor.
        attached: Whether it came from a computation that autograd had recorded.
        in_place: Whether it stays the object that the build saw. Otherwise calls put other tensors there.
    """

    key: str
    attached: bool = False
    in_place: bool = False


class KeptNumber(Record, frozen=True, tag_field="is", tag="number"):
    """A Python number that changes.

    Attributes:
        key: The key of the int64 or float64 scalar that holds it.
    """

    key: str


class Plain(Record, frozen=True, tag_field="is", tag="plain"):
    """None, a boolean, a number or a text.

    Attributes:
        literal: The value as Python prints it, which tells 1 from 1.0 and from True.
    """

    literal: str


class Container(Record, frozen=True, tag_field="is", tag="container"):
    """A dict, list, tuple or object, whose parts have routes of their own.

    Attributes:
        kind: The full name of its class.
        limit: The ``maxlen`` of a deque.
    """

    kind: str
    limit: Int64 | None = None


class Alias(Record, frozen=True, tag_field="is", tag="alias"):
    """The very object that is at another route.

    Attributes:
        route: That route.
    """

    route: Route


class Other(Record, frozen=True, tag_field="is", tag="other"):
    """Something that an artifact cannot hold, such as a function.

    Attributes:
        number: Tells such objects apart. It is 0 for one that a call leaves behind and that no later call may read.
    """

    number: Int64 = 0


Content = Weight | KeptTensor | KeptNumber | Plain | Container | Alias | Other
Binding = tuple[Route, Content | None]  # None where there is nothing


class Forms(Record, frozen=True):
    """The forms that a group of objects takes. An optimizer has one before its first step, and another after it.

    Attributes:
        key: The key of the int64 scalar that holds the present form's position in ``forms``. Without such a key in the
            state, that is 0.
        common: What all forms have, as pairs of a route and its content.
        forms: What each form has besides. The first is that of the build.
    """

    key: str
    common: tuple[Binding, ...]
    forms: Annotated[tuple[tuple[Binding, ...], ...], Meta(min_length=1)]
