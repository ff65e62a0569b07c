"""Tile: small windows, fully unrolled. A thread computes a patch of results in its registers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product, repeat
from typing import ClassVar, NamedTuple

from flashpool.kernels.jobs import Job, JobKernel
from flashpool.kernels.patch import Coordinates, Patch
from flashpool.kernels.reductions import Linear
from flashpool.kernels.stencil import Sources, Stencil
from flashpool.trace import Machine, Number, State, ceil_div, every, stepping_back
from flashpool.windows import Window


class Edge(NamedTuple):
    """How patches meet the end of an axis."""

    steps_back: bool  # whether the last one overlaps its neighbour, so as to end with the axis
    source_safe: int  # see `Patch`
    target_safe: int
    source_lead: int = 0


@dataclass(frozen=True)
class Tile(JobKernel):
    source_patch: ClassVar[type[Patch]] = Patch

    periods: tuple[int, ...]  # the patch's size along each axis, in periods of the window
    lanes: int  # see `Patch`
    load_run: int
    store_run: int
    edges: tuple[Edge, ...]
    # Whether patches interleave, each with those rows of dilated windows that have taps in common.
    combs: bool = field(default=False, kw_only=True)

    @property
    def patch(self) -> list[int]:
        """Its extents in the target."""
        return _times(self.periods, [steps(self.job, window)[1] for window in self.job.windows])

    def extents(self) -> list[Number]:
        patches = [ceil_div(*pair) for pair in zip(self._totals(), self._sizes(), strict=True)]
        return _times(patches, self.gaps())

    def work(self, machine: Machine, item: list[Number]) -> None:
        target, results = self.compute(machine, item)
        for row, states in results.items():
            target.write(row, states, self._owns(item, row))

    def compute(
        self, machine: Machine, item: list[Number]
    ) -> tuple[Patch, dict[Coordinates, list[State]]]:
        """The patch's place in the target, and the fields for each of its rows."""
        job, lanes = self.job, self.lanes
        _, *safe, leads = zip(*self.edges, strict=True)
        # A comb's origin lies up to its last phase further on.
        source_safe, target_safe = (
            [n - (gap - 1) for n, gap in zip(side, self.gaps(), strict=True)] for side in safe
        )
        *rows, columns = map(range, repeat(0), self.patch, self.gaps())
        source_steps, target_steps = zip(*(steps(job, w) for w in job.windows), strict=True)
        first = [self.first_period(axis, number) for axis, number in enumerate(item)]
        source_at, target_at = _times(first, source_steps), _times(first, target_steps)
        target = Patch(machine, job, job.target, target_at, lanes, self.store_run)
        target = replace(target, safe=target_safe, ahead=self.ahead[1])
        stencil = Stencil(job, target, [*rows, columns])
        fresh = self._fresh(stencil.tables, _times(self.periods, source_steps))
        source = self.source_patch(
            machine, job, job.source, source_at, lanes, self.load_run, job.reads_padding
        )
        result = stencil.results(
            replace(source, safe=source_safe, lead=leads[-1], ahead=self.ahead[0], fresh=fresh)
        )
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
        size, total, gap = self._sizes()[axis], self._totals()[axis], self.gaps()[axis]
        number, phase = divmod(number, gap) if gap > 1 else (number, 0)
        back = self.edges[axis].steps_back
        return (stepping_back(number, size, total) if back else number * size) + phase

    def _owns(self, item: list[Number], row: Coordinates) -> Number:
        """A sum rounds by its place in the patch, so of two that overlap only one may store it."""
        conditions = []
        for axis, at in enumerate(row):
            if self.edges[axis].steps_back and isinstance(self.job, Linear):
                due = item[axis] // self.gaps()[axis] * self.periods[axis]
                overlap = due - self.first_period(axis, item[axis])
                conditions.append(overlap <= at * self.periods[axis] // self.patch[axis])
        return every(*conditions)

    def gaps(self) -> list[int]:
        """From one of a patch's results to the next, along each axis."""
        pairs = zip(self.job.windows[:-1], self.periods, strict=False)
        return [*(comb_gap(window) if self.combs and n > 1 else 1 for window, n in pairs), 1]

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
        # What is safe for any extent, if the padding is even or, as in causal pools, one-sided.
        pads = min(2 * window.before, max(window.reach - 1, window.before))
        beyond = window.reach - pads - (1 if job.backward else window.stride)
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
        if last and lanes_step_back and 0 < size * source_step - source_safe < window.stride:
            whole = size * source_step  # which spares the main load of each row its mask
            source_safe = whole if whole <= room[0] else source_safe
        found.append(Edge(back, source_safe, target_safe))
    return tuple(found)


def sharing(job: Job) -> list[int]:
    """The axes before the last along which neighbouring windows have taps in common."""
    return [i for i, w in enumerate(job.windows[:-1]) if w.period == 1 and w.reach > w.stride]


def comb_gap(window: Window) -> int:
    """How far apart the nearest windows lie that have taps in common, if a comb can take them."""
    return window.dilation if window.stride == window.period == 1 else 1


def fitted(job: Job, axis: int, periods: int, gap: int = 1) -> int:
    """Fewer periods where the axis is too short to use them all."""
    count = ceil_div(job.windows[axis].count, gap)
    while periods > 1 and ceil_div(count, periods) * periods > 1.3 * count:
        periods //= 2
    return periods


def steps(job: Job, window: Window) -> tuple[int, int]:
    """How far one period of the window moves in the source and in the target."""
    return (window.period, window.stride) if job.backward else (window.stride, window.period)


def _times(left: Sequence[Number], right: Sequence[Number]) -> list[Number]:
    return [a * b for a, b in zip(left, right, strict=True)]
