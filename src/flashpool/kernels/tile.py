"""Tile: small windows, fully unrolled. A thread computes a patch of results in its registers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

from flashpool.kernels.gradients import Route
from flashpool.kernels.jobs import Job, JobKernel
from flashpool.kernels.patch import Coordinates, Patch
from flashpool.kernels.reductions import Linear
from flashpool.trace import Machine, Number, State, ceil_div, dot, every, minimum
from flashpool.windows import Window

Sources = tuple[int, ...]  # along one axis, the source coordinates that one result needs


class Edge(NamedTuple):
    """How patches meet the end of an axis."""

    steps_back: bool  # whether the last one overlaps its neighbour, so as to end with the axis
    source_safe: int  # see `Patch`
    target_safe: int


@dataclass(frozen=True)
class Tile(JobKernel):
    periods: tuple[int, ...]  # the patch's size along each axis, in periods of the window
    lanes: int  # see `Patch`
    load_run: int
    store_run: int
    edges: tuple[Edge, ...]

    @property
    def patch(self) -> list[int]:
        """Its extents in the target."""
        return _times(self.periods, [steps(self.job, window)[1] for window in self.job.windows])

    def extents(self) -> list[Number]:
        return [ceil_div(*pair) for pair in zip(self._totals(), self._sizes(), strict=True)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        target, results = self.compute(machine, item)
        for row, states in results.items():
            target.write(row, states, self._owns(item, row))

    def compute(
        self, machine: Machine, item: list[Number]
    ) -> tuple[Patch, dict[Coordinates, list[State]]]:
        """The patch's place in the target, and the fields for each of its rows."""
        job, lanes = self.job, self.lanes
        _, source_safe, target_safe = zip(*self.edges, strict=True)
        source_steps, target_steps = zip(*(steps(job, w) for w in job.windows), strict=True)
        first = [self.first_period(axis, number) for axis, number in enumerate(item)]
        source_at, target_at = _times(first, source_steps), _times(first, target_steps)
        tables = [
            [_sources(job, window, at) for at in range(size)]
            for window, size in zip(job.windows, self.patch, strict=True)
        ]
        fresh = self._fresh(tables, _times(self.periods, source_steps))
        source = Patch(
            machine,
            job,
            job.source,
            source_at,
            lanes,
            self.load_run,
            True,
            source_safe,
            self.ahead[0],
            fresh,
        )
        target = Patch(
            machine,
            job,
            job.target,
            target_at,
            lanes,
            self.store_run,
            False,
            target_safe,
            self.ahead[1],
        )
        read = source.reader(column for sources in tables[-1] for column in sources)
        fold = (_routed if isinstance(job, Route) else _separable)(source, read, tables)

        def result(at: Coordinates) -> State:
            if not all(table[step] for table, step in zip(tables, at, strict=True)):
                return job.nothing(machine, lanes)  # an input that no window holds
            starts = [window.start(step) for window, step in zip(job.windows, at, strict=True)]
            return job.leave(fold(at), target.positions(at), _label(job, starts))

        *rows, columns = map(range, self.patch)
        return target, {row: [result((*row, x)) for x in columns] for row in product(*rows)}

    def _fresh(self, tables: list[list[Sources]], sizes: list[int]) -> list[range]:
        """Of the source: what the patch to the left and the band above have not brought in."""
        recent = [axis for axis, window in enumerate(self.job.windows) if window.pooled][-2:]
        ends = [max(max(sources, default=0) for sources in table) + 1 for table in tables]
        return [
            range(end - size if axis in recent else -sys.maxsize, end)
            for axis, (end, size) in enumerate(zip(ends, sizes, strict=True))
        ]

    def first_period(self, axis: int, number: Number) -> Number:
        size = self._sizes()[axis]
        back = self.edges[axis].steps_back
        return minimum(number * size, self._totals()[axis] - size) if back else number * size

    def _owns(self, item: list[Number], row: Coordinates) -> Number:
        """A sum rounds by its place in the patch, so of two that overlap only one may store it."""
        conditions = []
        for axis, at in enumerate(row):
            if self.edges[axis].steps_back and isinstance(self.job, Linear):
                overlap = item[axis] * self.periods[axis] - self.first_period(axis, item[axis])
                conditions.append(overlap <= at * self.periods[axis] // self.patch[axis])
        return every(*conditions)

    def _sizes(self) -> list[int]:
        return [*self.periods[:-1], self.periods[-1] * self.lanes]

    def _totals(self) -> list[Number]:
        """Periods along each axis."""
        pairs = zip(self.job.target.extents, self.job.windows, strict=True)
        return [ceil_div(extent, steps(self.job, window)[1]) for extent, window in pairs]


def edges(job: Job, periods: Sequence[int], lanes: int, lanes_step_back: bool) -> tuple[Edge, ...]:
    """Finds the accesses that need no mask, in a way that seldom changes with the extents."""
    found = []
    for axis, (window, size) in enumerate(zip(job.windows, periods, strict=True)):
        last, (source_step, target_step) = axis == len(periods) - 1, steps(job, window)
        size *= lanes if last else 1
        total = ceil_div(job.target.extents[axis], target_step)
        back = 1 < size <= total and (lanes_step_back or not last)
        final = total - size if back else (total - 1) // size * size
        # What is safe for any extent, if the axis ends as it starts: with the same padding.
        beyond = window.reach - 2 * window.before - (1 if job.backward else window.stride)
        if job.backward:
            beyond = -max(ceil_div(beyond, window.stride), 0) * (window.period == 1)
        usual = size * source_step + beyond, (size - 1) * target_step + 1
        room = (
            job.source.extents[axis] - final * source_step,
            job.target.extents[axis] - final * target_step,
        )
        source_safe, target_safe = (
            next(n for n in (safe, safe - window.stride + 1, 0) if n <= max(left, 0))
            for safe, left in zip(usual, room, strict=True)
        )
        found.append(Edge(back, source_safe, target_safe))
    return tuple(found)


def sharing(job: Job) -> list[int]:
    """The axes before the last along which neighbouring windows have taps in common."""
    return [i for i, w in enumerate(job.windows[:-1]) if w.period == 1 and w.reach > w.stride]


def fitted(job: Job, axis: int, periods: int) -> int:
    """Fewer periods where the axis is too short to use them all."""
    count = job.windows[axis].count
    while periods > 1 and ceil_div(count, periods) * periods > 1.3 * count:
        periods //= 2
    return periods


def steps(job: Job, window: Window) -> tuple[int, int]:
    """How far one period of the window moves in the source and in the target."""
    return (window.period, window.stride) if job.backward else (window.stride, window.period)


def _sources(job: Job, window: Window, at: int) -> Sources:
    if not job.backward:
        return tuple(window.taps(at))
    nearest = (at + window.before) * window.period // window.stride
    nearby = range(nearest - window.reach // window.stride - 1, nearest + window.period + 1)
    return tuple(output for output in nearby if at in window.taps(output))


def _times(left: Sequence[Number], right: Sequence[Number]) -> list[Number]:
    return [a * b for a, b in zip(left, right, strict=True)]


def _label(job: Job, at: Sequence[int]) -> Number:
    """Grows with the taps of every window that holds them, so neighbours can share a fold."""
    taps = [step // window.dilation for step, window in zip(at, job.windows, strict=True)]
    return dot(taps, job.place_values)


def _separable(
    source: Patch, read: Callable[[Coordinates], State], tables: list[list[Sources]]
) -> Callable[[Coordinates], State]:
    """Folds one axis after the other, the last first; each partial fold is computed once."""
    job, splits = source.job, [_splits(table) for table in tables]

    @cache
    def across(outer: Coordinates, inner: Coordinates) -> State:
        """At source coordinates `outer`, the fold of the later axes for results `inner`."""
        if not inner:
            return job.enter(read(outer), source.positions(outer), _label(job, outer))
        sources, split = tables[len(outer)][inner[0]], splits[len(outer)][inner[0]]
        tail = prefix(outer, sources[split:], inner[1:])
        return job.combine(suffix(outer, sources[:split], inner[1:]), tail) if split else tail

    @cache
    def prefix(outer: Coordinates, sources: Sources, inner: Coordinates) -> State:
        if len(sources) == 1:
            return across((*outer, sources[0]), inner)
        return job.combine(prefix(outer, sources[:-1], inner), prefix(outer, sources[-1:], inner))

    @cache
    def suffix(outer: Coordinates, sources: Sources, inner: Coordinates) -> State:
        first = prefix(outer, sources[:1], inner)
        return job.combine(first, suffix(outer, sources[1:], inner)) if sources[1:] else first

    return lambda at: across((), at)


def _splits(table: list[Sources]) -> list[int]:
    """Where to cut each result's sources into a suffix and a prefix that its neighbours share.

    As in van Herk's algorithm, that takes three combinations per result for a window of any size.
    """
    splits, pivot = [], None
    for sources in reversed(table):
        pivot = pivot if pivot in sources[:-1] or not sources else sources[0]
        splits.append(sources.index(pivot) if pivot in sources else 0)
    return splits[::-1]


def _routed(
    source: Patch, read: Callable[[Coordinates], State], tables: list[list[Sources]]
) -> Callable[[Coordinates], State]:
    """Asks every window that holds an input whether that input won."""
    job = source.job
    assert isinstance(job, Route)

    def compute(at: Coordinates) -> State:
        total: State = ()
        for output in product(*(table[step] for table, step in zip(tables, at, strict=True))):
            taps = [i - w.start(o) for w, i, o in zip(job.windows, at, output, strict=True)]
            fields, label = read(output), _label(job, taps)
            total = job.credit(total, fields, label) if total else job.enter(fields, (), label)
        return total

    return compute
