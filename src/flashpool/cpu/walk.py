"""Walk: a reduction with a loop for each axis, which visits only the taps that are there."""

from __future__ import annotations

from dataclasses import dataclass

from flashpool.kernels.access import Access
from flashpool.kernels.reduce import ByWindow
from flashpool.trace import Machine, Number, State, Variable, dot


@dataclass(frozen=True)
class Walk(ByWindow):
    """Each loop has its own partial result, so sums stay accurate while no axis is long."""

    def fold(self, machine: Machine, item: list[Number]) -> State:
        job, width = self.job, self.width

        def across(taps: list[Number], positions: list[Number], mask: Number) -> State:
            if (axis := len(taps)) == len(item):
                access = Access(machine, [dot(positions, job.strides)], width, mask, self.ahead[0])
                return job.enter(job.load(access), (), dot(taps, job.place_values))
            window, at, lanes = job.windows[axis], item[axis], width if axis == len(item) - 1 else 1
            if not window.pooled:
                mask = lanes == 1 or machine.inside(at, lanes, window.length)
                return across([*taps, 0], [*positions, at], mask)
            first = 0 if window.before == 0 else window.taps_before(at, 0)
            start, stop = window.start(at), window.taps_before(at, window.length)
            state = Variable(job.nothing(machine, width))
            for tap in machine.range(first, stop, lanes):
                mask = lanes == 1 or machine.inside(tap, lanes, stop)
                part = across([*taps, tap], [*positions, start + tap * window.dilation], mask)
                state.set(job.combine(state.get(), part))
            return state.get()

        return across([], [], True)
