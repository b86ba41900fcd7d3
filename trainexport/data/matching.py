"""Which array, or which columns, each of an artifact's inputs reads. An ambiguity is an error, never a guess."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from trainexport.artifact.signature import Signature
from trainexport.data import names as naming
from trainexport.data.names import simple
from trainexport.data.table import Column
from trainexport.errors import InputError, some
from trainexport.ir.graph import shape_text


def is_target(signature: Signature, key: str) -> bool:
    """Whether an input is the loss's target or, if the model has its own loss, is named like one."""
    return key == signature.target or (signature.target is None and naming.mentions_target(key))


class _Matcher:
    """What arrays and columns share. ``found`` has the positions in ``names`` that each input has taken so far."""

    def __init__(self, signature: Signature, names: Sequence[str], chosen: Mapping[str, str]) -> None:
        if unknown := [key for key in chosen if key not in signature.tensors]:
            raise InputError(f"The artifact has no input {unknown[0]!r}. Its inputs are {some(signature.tensors, 20)}.")
        self.signature, self.names, self.chosen = signature, names, chosen
        self.found = {key: naming.selected(text, names, key) for key, text in chosen.items()}

    def open(self) -> list[str]:
        """The inputs that have taken nothing yet."""
        return [key for key in self.signature.tensors if key not in self.found]

    def free(self) -> list[int]:
        """The positions that no input has taken yet."""
        taken = {position for positions in self.found.values() for position in positions}
        return [position for position in range(len(self.names)) if position not in taken]

    def own_name(self, key: str) -> list[int]:
        return naming.named(key, self.names, key) or naming.named(key.rpartition(".")[2], self.names, key)

    def open_target(self) -> str | None:
        targets = [key for key in self.open() if is_target(self.signature, key)]
        return targets[0] if len(targets) == 1 else None

    def usual_target(self, key: str, among: Sequence[int]) -> list[int]:
        plain = [n for n in among if simple(self.names[n]) in naming.TARGETS]
        return naming.only(plain or [n for n in among if naming.means_target(self.names[n])], self.names, key)

    def refuse_sharing(self, *, spare: bool) -> None:
        """Sharing is asked for by mapping both inputs, or, if nothing is ``spare``, as in --map labels=input_ids."""
        owners: dict[int, str] = {}
        for key, positions in self.found.items():
            for position in positions:
                other = owners.setdefault(position, key)
                asked = key in self.chosen or (is_target(self.signature, other) and not spare)
                if other != key and not (other in self.chosen and asked):
                    raise InputError(
                        f"{self.names[position]!r} would feed both of the inputs {other!r} and {key!r}. "
                        f"Say what each takes, with --map {other}=NAME and --map {key}=NAME."
                    )

    def unmatched(
        self, key: str, what: str = "columns make", example: str = "COLUMN (a name or a number)"
    ) -> InputError:
        tensor = self.signature.tensors[key]
        held = f"The data has {some(filter(None, self.names), 12)}" if any(self.names) else "The file has no header"
        return InputError(
            f"Cannot tell which {what} the input {key!r} ({tensor.dtype}{shape_text(tensor.shape)}). {held}. "
            f"Use the input's name in the file, or pass --map {key}={example}."
        )


def match_arrays(signature: Signature, names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """By name; the target by a usual name; a last input by the last array; and np.savez's arr_N by order."""
    if not chosen and list(names) == [f"arr_{n}" for n in range(len(signature.tensors))]:
        return dict(zip(signature.tensors, names, strict=True))
    matcher = _Matcher(signature, names, chosen)
    found = matcher.found
    found |= {key: own for key in matcher.open() if (own := matcher.own_name(key))}
    if target := matcher.open_target():
        usual = matcher.usual_target(target, matcher.free())
        if not usual and len(names) == len(signature.tensors):  # each array is some input's, as mnist_labels.npy is
            usual = naming.only([n for n in matcher.free() if naming.mentions_target(names[n])], names, target)
        found |= {target: usual} if usual else {}
    missing = [key for key in signature.tensors if len(found.get(key, ())) != 1]
    if len(missing) == 1 and missing[0] not in found and len(matcher.free()) == 1:
        found[missing.pop()] = matcher.free()
    if missing:
        raise matcher.unmatched(missing[0], "array is", "ARRAY")
    matcher.refuse_sharing(spare=bool(matcher.free()))
    return {key: names[found[key][0]] for key in signature.tensors}


class _ColumnMatcher(_Matcher):
    """Each ``take_`` method settles some of the inputs that are still open."""

    def __init__(self, signature: Signature, columns: Sequence[Column], chosen: Mapping[str, str]) -> None:
        super().__init__(signature, [column.name for column in columns], chosen)
        self.columns = columns
        self.inferred_target: str | None = None

    def width(self, key: str) -> int | None:
        """The values in a row of the input, if that is fixed."""
        sizes = self.signature.tensors[key].shape[1:]
        return None if any(isinstance(size, str) for size in sizes) else math.prod(map(int, sizes))

    def size(self, positions: Sequence[int]) -> int:
        return sum(self.columns[n].list_size or 1 for n in positions)

    def is_list(self, position: int) -> bool:
        return self.columns[position].list_size is not None

    def spare(self) -> list[int]:
        """The free columns, less those with no name under a header, which are an index or padding."""
        has_header = any(self.names)
        return [n for n in self.free() if not (has_header and naming.is_index(self.names[n]))]

    def take_as_before(self, earlier: Mapping[str, Sequence[str]]) -> None:
        counts = Counter(map(simple, self.names))
        unique = {simple(name): n for n, name in enumerate(self.names) if name and counts[simple(name)] == 1}
        for key in self.open():
            wanted = [simple(name) for name in earlier.get(key, ())]
            if wanted and all(name in unique for name in wanted):
                self.found[key] = [unique[name] for name in wanted]

    def take_own_names(self) -> None:
        for key in self.open():
            own = self.own_name(key)
            if own and (self.is_list(own[0]) or self.width(key) == 1):
                self.found[key] = own

    def take_numbered(self) -> None:
        for key in self.open():
            free = [n for n in self.free() if not self.is_list(n)]
            stems = [simple(key), *(sorted(naming.TARGETS) if is_target(self.signature, key) else ())]
            for stem in stems:
                series = naming.numbered(stem, self.names, free, key)
                if series and self.width(key) in (None, len(series)):
                    self.found[key] = series
                    self.inferred_target = self.inferred_target if stem == stems[0] else key
                    break

    def take_target(self) -> None:
        if key := self.open_target():
            free = [n for n in self.free() if self.is_list(n) or self.width(key) == 1]
            if usual := self.usual_target(key, free):
                self.found[key], self.inferred_target = usual, key

    def doubt_target(self, features: Sequence[int]) -> None:
        """A 'y' or 'class' that stands among the features, or beside an 'x' or 'z', may be one of them."""
        if self.inferred_target is None or len(features) < 2:
            return
        key, name = self.inferred_target, self.names[self.found[self.inferred_target][0]]
        among = min(features) < min(self.found[key]) < max(features)
        axes = {simple(name).replace("y", axis) for axis in "xz"}
        coordinate = any(simple(self.names[n]) in axes for n in features)
        if naming.could_be_feature(name) and (among or coordinate):
            raise InputError(
                f"The column {name!r} may be the target, or one of the features beside it "
                f"({some(self.names[n] for n in features)}). Name the target with --map {key}=NAME."
            )

    def take_rest(self, key: str) -> None:
        """One list column, or all the other columns. If those are too many, the ones with no numbers are left out."""
        width, spare = self.width(key), self.spare()
        lists = [n for n in spare if self.is_list(n) and self.columns[n].numeric]
        scalars = [n for n in spare if not self.is_list(n)]
        numeric = [n for n in scalars if self.columns[n].numeric]
        fitting = [n for n in lists if width in (None, self.size([n]))]
        if fitting and len(numeric) == width:
            fitting = sorted(fitting + numeric)
        if lists and (fitting or len(numeric) != width):
            self.found[key] = naming.only(fitting or lists, self.names, key)
            return
        self.found[key] = naming.in_order(self.names, numeric if len(numeric) == width else scalars)
        self.doubt_target(self.found[key])

    def check_width(self, key: str) -> None:
        positions, width = self.found[key], self.width(key)
        if not positions:
            raise self.unmatched(key)
        one_list = len(positions) == 1 and self.is_list(positions[0])  # its shape is checked once it is read
        if not one_list and width not in (None, self.size(positions)):
            listed = some((self.names[n] or n + 1 for n in positions), 6)
            raise InputError(
                f"The input {key!r} needs {width} columns, and {self.size(positions)} are there for it "
                f"({listed}). Name them with --map {key}=FIRST:LAST or --map {key}=A,B,C."
            )

    def keep_order(self, key: str, earlier: Sequence[str]) -> None:
        """The weights have learnt the earlier columns, in their order."""
        own, wanted = [simple(self.names[n]) for n in self.found[key]], [simple(name) for name in earlier]
        if len(wanted) < 2 or len(own) < 2 or not any(self.names) or own == wanted:
            return
        if sorted(own) == sorted(wanted) and len(set(own)) == len(own):
            positions = dict(zip(own, self.found[key], strict=True))
            self.found[key] = [positions[name] for name in wanted]
            return
        raise InputError(
            f"The input {key!r} was trained on the columns {some(earlier, 12)}, and here it would take "
            f"{some((self.names[n] for n in self.found[key]), 12)}. Rename them, or list them in the order of "
            f"training with --map {key}=A,B,C (for validation data, --validation-map)."
        )


def match_columns(
    signature: Signature, columns: Sequence[Column], chosen: Mapping[str, str], earlier: Mapping[str, Sequence[str]]
) -> dict[str, list[int]]:
    """As for arrays. An input with several values a row takes a list column, KEY0, KEY1, ..., or else all that is left.

    ``earlier`` has the names of the columns that the model has trained on.
    """
    matcher = _ColumnMatcher(signature, columns, chosen)
    matcher.take_as_before(earlier)
    matcher.take_own_names()
    matcher.take_numbered()
    matcher.take_target()
    if len(missing := matcher.open()) > 1:
        raise matcher.unmatched(missing[-1])
    if missing:
        matcher.take_rest(missing[0])
    matcher.refuse_sharing(spare=any(columns[n].numeric for n in matcher.spare()))
    for key in signature.tensors:
        matcher.check_width(key)
        matcher.keep_order(key, earlier.get(key, ()))
    return {key: matcher.found[key] for key in signature.tensors}
