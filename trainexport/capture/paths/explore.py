"""Tracing every path of some routines that share their state, from every form that the state can take."""

import itertools
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence

from trainexport.capture import shapes
from trainexport.capture.decisions.decider import MAX_PATHS, Lessons, Retrace, Site
from trainexport.capture.encode import Constants
from trainexport.capture.model import Model
from trainexport.capture.paths.join import join
from trainexport.capture.paths.liveness import without_idle_state
from trainexport.capture.paths.ranges import Ranges
from trainexport.capture.routines import Routine
from trainexport.capture.running.traced import FormsChanged
from trainexport.capture.trace import PathTrace, Start, Tracer, trace_path
from trainexport.capture.traced import Traced
from trainexport.capture.variables.filling import UnkeptIsRead
from trainexport.capture.variables.group import ObjectGroup
from trainexport.errors import BuildError


class TooManyPaths(BuildError):
    """Static shapes would not help."""


def _too_many(routine: Routine, paths: Sequence[PathTrace]) -> TooManyPaths:
    sites = Counter(decision.site for path in paths for decision in path.decisions if not decision.refusal)
    place = (
        f", most of them from the branch at {site.file}:{site.line}"
        if (site := max(sites, key=sites.__getitem__, default=None))
        else ""
    )
    return TooManyPaths(
        f"{routine.title.capitalize()} has more than {MAX_PATHS} paths{place}. Each branch on a value doubles their "
        "number. Write that one with torch.where, or with min and max."
    )


class Explorer:
    """It keeps its traces, so routines may be added one after another. The model must be borrowed."""

    def __init__(self, model: Model, constants: Constants, lessons: Lessons) -> None:
        self._tracer, self._ranges = Tracer(constants, lessons), Ranges(model)
        self._paths: dict[tuple[Routine, tuple[int, ...]], list[PathTrace]] = {}
        self._at_work: Routine | None = None

    @property
    def lessons(self) -> Lessons:
        return self._tracer.lessons

    @lessons.setter
    def lessons(self, lessons: Lessons) -> None:
        self._tracer.lessons = lessons

    def capture(self, *routines: Routine) -> list[Traced]:
        """Each routine's graph. Axes that we chose ourselves turn static if the code needs that."""
        untied: set[Routine] = set()
        while True:
            try:
                found = self._capture(routines)
            except BuildError as error:
                self._turn_static(routines, error)
                continue
            pinned = [r for r, traced in zip(routines, found, strict=True) if r.flexible and not traced.signature.dims]
            if not (doubtful := [routine for routine in pinned if len(routine.axes) > 1 and routine not in untied]):
                break
            for routine in doubtful:  # one input may only look like a batch
                untied.add(routine)
                self._start_again(routine, shapes.batch_axes(routine.batch.tensors, tied=False))
        for routine in routines:
            pins = {at: place for path in reversed(self._paths_of(routine)) for at, place in path.pins.items()}
            pins = {at: place for at, place in pins.items() if not (at in routine.axes and routine.axes[at].tried)}
            # Of the axes that we chose, only the first input's is surely the batch. Another may be a list of classes.
            if pins and (not routine.flexible or next(iter(routine.axes)) in pins):
                routine.static_warning = shapes.about_pins(pins, routine.batch.tensors, is_default=routine in pinned)
            routine.limits = [limit for path in self._paths_of(routine) for limit in path.limits]
        return found

    def _turn_static(self, routines: Sequence[Routine], error: BuildError) -> None:
        """What one routine cannot read may have got its shape from another's batch."""
        suspects = [self._at_work, *routines] if isinstance(error, UnkeptIsRead) else [self._at_work]
        routine = next((each for each in suspects if each and each.flexible and each.axes), None)
        if routine is None or isinstance(error, TooManyPaths):
            raise error
        routine.static_warning = (
            f"{routine.title.capitalize()} could only be traced at the example's batch size. With any other: {error}"
        )
        self._start_again(routine, {})

    def _start_again(self, routine: Routine, axes: shapes.Axes) -> None:
        routine.axes = axes
        self._paths = {key: paths for key, paths in self._paths.items() if key[0] is not routine}
        for group in routine.groups if routine.keeps_changes else ():
            group.unkept.clear()
            self._forget(group)

    def _forget(self, group: ObjectGroup) -> None:
        group.start_again()
        self._ranges.forget(group)
        self._paths = {key: paths for key, paths in self._paths.items() if group not in key[0].groups}

    def _paths_of(self, routine: Routine) -> list[PathTrace]:
        return [
            path for key in sorted(k[1] for k in self._paths if k[0] is routine) for path in self._paths[routine, key]
        ]

    def _untraced(self, routines: Sequence[Routine]) -> Iterator[tuple[Routine, tuple[int, ...]]]:
        for routine in routines:
            for forms in itertools.product(*(range(len(group.forms)) for group in routine.groups)):
                if (routine, forms) not in self._paths:
                    yield routine, forms

    def _capture(self, routines: Sequence[Routine]) -> list[Traced]:
        while untraced := min(self._untraced(routines), key=lambda each: sum(each[1]), default=None):
            routine, forms = untraced
            self._at_work = routine
            try:
                self._paths[routine, forms] = paths = self._explore(routine, self._ranges.start(routine.groups, forms))
            except FormsChanged as changed:
                self._forget(changed.group)
                continue
            self._follow(routine, paths)
        found = []
        for routine in routines:
            self._at_work, paths = routine, self._paths_of(routine)
            if all(path.error for path in paths):
                raise paths[0].error  # type: ignore[misc]
            found.append(join(routine, paths))
        return without_idle_state(routines, found)

    def _follow(self, routine: Routine, paths: Sequence[PathTrace]) -> None:
        """Widen the ranges until they hold all that any path leaves. Traces that relied on less are dropped."""
        waiting = [(routine, path) for path in paths]
        while waiting:
            for owner, path in waiting:
                if owner.keeps_changes and not path.failure:
                    self._ranges.follow(owner.groups, path)
            waiting = []
            for (owner, forms), known in list(self._paths.items()):
                before, now = known[0].start, self._ranges.start(owner.groups, forms)
                wider = {key for key, each in now.ranges.items() if repr(before.ranges.get(key)) != repr(each)}
                if any(wider & path.consulted for path in known):
                    del self._paths[owner, forms]
                if wider:
                    for path in known:
                        path.start = now
                        waiting.append((owner, path))

    def _explore(self, routine: Routine, start: Start) -> list[PathTrace]:
        """Every path from one start. A branch on sizes whose other side cannot be kept becomes a constraint."""
        while True:
            paths = self._depth_first(routine, start)
            if paths is None:
                continue
            if not (unusable := _unusable_size_branch(paths)):
                return paths
            self.lessons.pinned.add(unusable)

    def _depth_first(self, routine: Routine, start: Start) -> list[PathTrace] | None:
        """None if the decisions that the code makes have changed on the way, so that it must be done again."""
        paths: list[PathTrace] = []
        scripts: list[list[bool]] = [[]]
        while scripts:
            script = scripts.pop()
            try:
                path = trace_path(self._tracer, routine, start, script)
            except FormsChanged:
                raise
            except Retrace:
                return None
            if path.error and (unusual := [each.size for each in path.decisions if each.is_unusual_size]):
                self.lessons.pinned.add(unusual[-1])
                return None
            if path.error and not path.raises:
                raise path.error
            if path.error and path.decisions and _raises_at_once(path):
                self.lessons.raising[path.decisions[-1].site, path.decisions[-1].outcome] = path.failure
            if not any(start.forms) and any(path.ends) and (repeated := _repeated(path) - self.lessons.set_up):
                self.lessons.set_up |= repeated
                return None
            paths.append(path)
            outcomes = [decision.outcome for decision in path.decisions]
            for position in range(len(script), len(outcomes)):
                if not path.decisions[position].refusal:
                    scripts.append([*outcomes[:position], not outcomes[position]])
            if (
                sum(not each.failure for each in (*self._paths_of(routine), *paths)) > MAX_PATHS
                or len(paths) > 8 * MAX_PATHS
            ):
                raise _too_many(routine, paths)
        return paths


def _repeated(path: PathTrace) -> set[Site]:
    """The lines that branch on several tensors, as one in a loop over the parameters does."""
    counts = Counter(each.site for each in path.decisions if each.about == "data" and not each.refusal)
    return {site for site, count in counts.items() if count > 1}


def _raises_at_once(path: PathTrace) -> bool:
    """Whether the error comes from the statement that made the last decision, or from the line after it."""
    site, cause = path.decisions[-1].site, path.error and path.error.__cause__
    frames = traceback.extract_tb(cause.__traceback__ if cause else None)[-1:]
    return any(frame.filename == site.file and 0 <= (frame.lineno or 0) - site.line <= 1 for frame in frames)


def _unusable_size_branch(paths: Sequence[PathTrace]) -> str:
    """A condition whose other side than the example's takes fewer batches than the example's side does."""
    whole = [path for path in paths if not path.failure]
    usual = [path.signature for path in whole if not any(each.is_unusual_size for each in path.decisions)]
    for path in whole:
        own = path.signature
        fits = any(
            (own.tensors, own.dims) == (other.tensors, other.dims) and set(own.constraints) <= set(other.constraints)
            for other in usual
        )
        if not fits and (unusual := [each.size for each in path.decisions if each.is_unusual_size]):
            return unusual[-1]
    return ""
