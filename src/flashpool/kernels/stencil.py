"""Which sources each result of a patch needs, and the order that shares the most work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from flashpool.kernels.gradients import Renorm, Route
from flashpool.kernels.jobs import Job
from flashpool.kernels.patch import Coordinates, Patch
from flashpool.trace import Number, State, ceil_div, dot, every, where, within
from flashpool.windows import Window

type Sources = tuple[int, ...]  # along one axis, the source coordinates that one result needs
type Reader = Callable[[Coordinates], State]


class Stencil:
    """The results of one patch, as they follow from coordinates that are known while tracing."""

    def __init__(self, job: Job, target: Patch, patch: Iterable[range]) -> None:
        self.job, self.target = job, target
        axes = list(zip(job.windows, patch, strict=True))
        self.tables = [
            [_sources(job, window, at) if at in along else () for at in range(along.stop)]
            for window, along in axes
        ]
        self._copies = [{at: _copies(job, window, at) for at in along} for window, along in axes]

    def results(self, source: Patch) -> Callable[[Coordinates], State]:
        job = self.job
        copied = [sources for copies in self._copies[-1].values() for sources, _ in copies]
        read = source.reader(column for sources in self.tables[-1] + copied for column in sources)
        if isinstance(job, Renorm):
            read = self._times_slopes(job, source, read)
        fold = self._routed(job, read) if isinstance(job, Route) else self._separable(source, read)

        def result(at: Coordinates) -> State:
            if not all(table[step] for table, step in zip(self.tables, at, strict=True)):
                return job.nothing(source.machine, source.lanes)  # an input that no window holds
            starts = [window.start(step) for window, step in zip(job.windows, at, strict=True)]
            return job.leave(fold(at), self.target.positions(at), _label(job, starts))

        return result

    def _times_slopes(self, job: Renorm, source: Patch, read: Reader) -> Reader:
        """Each gradient times the derivative of its window's root."""
        norm, pairs = job.norm(), zip(self.tables, job.windows, strict=True)
        counts = [range(ceil_div(len(table), window.stride)) for table, window in pairs]
        results = Stencil(norm, source, counts).results(replace(self.target, job=norm))

        @cache
        def scaled(at: Coordinates) -> State:
            real = every(*map(within, source.positions(at), job.source.extents))
            return (where(real, read(at)[0] * results(at)[1], 0),)

        return scaled

    def _separable(self, source: Patch, read: Reader) -> Callable[[Coordinates], State]:
        """Folds one axis after the other, the last first; each partial fold is computed once."""
        job, splits = self.job, [_splits(table) for table in self.tables]

        @cache
        def across(outer: Coordinates, inner: Coordinates) -> State:
            """At source coordinates `outer`, the fold of the later axes for results `inner`."""
            if not inner:
                away = dot(source.to_originals(outer), job.place_values) if job.saved else 0
                return job.enter(read(outer), source.positions(outer), _label(job, outer) + away)
            axis, step, later = len(outer), inner[0], inner[1:]
            sources, split = self.tables[axis][step], splits[axis][step]
            state = prefix(outer, sources[split:], later)
            if split:
                state = job.combine(suffix(outer, sources[:split], later), state)
            for sources, pad in self._copies[axis][step]:
                window, positions = job.windows[axis], self.target.positions((0,) * axis + inner)
                copied = within(positions[axis] - window.source(pad), window.channels)
                (more,) = job.combine(state, prefix(outer, sources, later))
                state = (where(copied, more, state[0]),)
            return state

        @cache
        def prefix(outer: Coordinates, sources: Sources, inner: Coordinates) -> State:
            if len(sources) == 1:
                return across((*outer, sources[0]), inner)
            return job.combine(
                prefix(outer, sources[:-1], inner), prefix(outer, sources[-1:], inner)
            )

        @cache
        def suffix(outer: Coordinates, sources: Sources, inner: Coordinates) -> State:
            first = prefix(outer, sources[:1], inner)
            return job.combine(first, suffix(outer, sources[1:], inner)) if sources[1:] else first

        return lambda at: across((), at)

    def _routed(self, job: Route, read: Reader) -> Callable[[Coordinates], State]:
        """Asks every window that holds an input whether that input won."""

        def fold(at: Coordinates) -> State:
            total: State = ()
            for output in product(*(table[i] for table, i in zip(self.tables, at, strict=True))):
                taps = [i - w.start(o) for w, i, o in zip(job.windows, at, output, strict=True)]
                fields, label = read(output), _label(job, taps)
                total = job.credit(total, fields, label) if total else job.enter(fields, (), label)
            return total

        return fold


def _sources(job: Job, window: Window, at: int) -> Sources:
    if not job.backward:
        return tuple(window.taps(at))
    nearest = (at + window.before) * window.period // window.stride
    nearby = range(nearest - window.reach // window.stride - 1, nearest + window.period + 1)
    return tuple(output for output in nearby if at in window.taps(output))


def _copies(job: Job, window: Window, at: int) -> list[tuple[Sources, Number]]:
    """Backward: each pad that may be a copy of this input, with the outputs that then hold it."""
    if not (job.backward and window.copies_edge) or isinstance(job, Route):
        return []
    copies: list[tuple[Sources, Number]] = []
    pixel = window.channels
    factor = 2 if window.mode == "reflect" else 1  # how far a copy lies from its input, by depth
    for depth in range(pixel, window.before + 1, pixel):
        place = at - factor * depth
        held = [
            o
            for o in _sources(job, window, place)
            if place - window.start(o) <= window.before - depth
        ]
        copies.append((tuple(held), -depth))
    overhang = (window.stride - 1) * window.overhangs
    for depth in range(pixel, window.after + 1, pixel):
        place = at + factor * depth
        held = [
            o
            for o in _sources(job, window, place)
            if window.stop(o) - 1 - place <= window.after - depth + overhang
        ]
        copies.append((tuple(held), window.length + (depth - pixel)))
    return [copy for copy in copies if copy[0]]


def _label(job: Job, at: Sequence[Number]) -> Number:
    """Grows with the taps of every window that holds them, so neighbours can share a fold."""
    taps = [step // window.dilation for step, window in zip(at, job.windows, strict=True)]
    return dot(taps, job.place_values)


def _splits(table: list[Sources]) -> list[int]:
    """Where to cut each result's sources into a suffix and a prefix that its neighbours share.

    As in van Herk's algorithm, that takes three combinations per result for a window of any size.
    """
    splits, pivot = [], None
    for sources in reversed(table):
        pivot = pivot if pivot in sources[:-1] or not sources else sources[0]
        splits.append(sources.index(pivot) if pivot in sources else 0)
    return splits[::-1]
