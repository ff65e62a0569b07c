"""Walk: a reduction with a loop for each axis, which visits only the taps that are there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from flashpool.kernels.access import Access
from flashpool.kernels.reduce import ByWindow
from flashpool.trace import Machine, Number, State, Variable, dot, minimum


@dataclass(frozen=True)
class Walk(ByWindow):
    """Each loop has its own partial result, which keeps long sums accurate."""

    blocks: tuple[int, ...]  # along each axis: if set, the taps for which an inner loop runs

    def fold(self, machine: Machine, item: list[Number]) -> State:
        job, width = self.job, self.width

        def loop(start: Number, stop: Number, step: Number, body: Callable[..., State]) -> State:
            state = Variable(job.nothing(machine, width))
            for at in machine.range(start, stop, step):
                state.set(job.combine(state.get(), body(at)))
            return state.get()

        def across(taps: list[Number], positions: list[Number], mask: Number) -> State:
            if (axis := len(taps)) == len(item):
                access = Access(machine, [dot(positions, job.strides)], width, mask, self.ahead[0])
                return job.enter(job.load(access), (), dot(taps, job.place_values))
            window, at, lanes = job.windows[axis], item[axis], width if axis == len(item) - 1 else 1
            if not window.pooled:
                mask = lanes == 1 or self.in_row(machine, at, lanes)
                return across([*taps, 0], [*positions, at], mask)
            first = 0 if window.before == 0 else window.taps_before(at, 0)
            start, stop = window.start(at), window.taps_before(at, window.length)
            end, block = (
                stop - ((stop - first) & (lanes - 1)) if lanes > 1 else stop,
                self.blocks[axis],
            )

            def from_tap(tap: Number, mask: Number = True) -> State:
                return across([*taps, tap], [*positions, start + tap * window.dilation], mask)

            def run(tap: Number) -> State:
                return loop(tap, end if block == 0 else minimum(tap + block, end), lanes, from_tap)

            state = Variable(run(first) if block == 0 else loop(first, end, block, run))
            for tap in machine.range(end, stop, lanes) if lanes > 1 else ():  # at most once
                state.set(job.combine(state.get(), from_tap(tap, machine.inside(tap, lanes, stop))))
            return state.get()

        return across([], [], True)
