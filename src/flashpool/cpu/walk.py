"""Walk: a reduction with a loop for each axis, which visits only the taps that are there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from flashpool.kernels.access import Access
from flashpool.kernels.reduce import ByWindow, tree
from flashpool.trace import Machine, Number, State, Value, dot, where

_PAD_LOADS = 64  # in a partial sum


@dataclass(frozen=True)
class Walk(ByWindow):
    """Each loop has its own partial result, which keeps long sums accurate."""

    blocks: tuple[int, ...]  # along each axis: if set, the taps for which an inner loop runs
    unroll: int  # taps of the last axis but one that are combined before the loop's result is

    def fold(self, machine: Machine, item: list[Number]) -> State:
        job, width = self.job, self.width

        def across(taps: list[Number], positions: list[Number], mask: Number) -> State:
            if (axis := len(taps)) == len(item):
                return self._enter(self._load(machine, positions, mask), taps)
            window, at, lanes = job.windows[axis], item[axis], width if axis == len(item) - 1 else 1
            if not window.pooled:
                mask = lanes == 1 or self.in_row(machine, at, lanes)
                return across([*taps, 0], [*positions, at], mask)
            first = 0 if window.before == 0 else window.taps_before(at, 0)
            start, stop = window.start(at), window.taps_before(at, window.length)
            unroll = self.unroll if axis == len(item) - 2 else 1

            def one(tap: Number, mask: Number = True) -> State:
                return across([*taps, tap], [*positions, start + tap * window.dilation], mask)

            def trip(tap: Number) -> State:
                return tree(job, [one(tap + each) for each in range(unroll)])

            def rest(tap: Number) -> State:
                return one(tap, lanes == 1 or machine.inside(tap, lanes, stop))

            def pad(end: Number, tap: Number) -> State:
                place = [*positions, window.source(start + tap * window.dilation)]
                if window.copies_edge and lanes == 1:
                    return across([*taps, tap], place, True)
                wanted = lanes == 1 or machine.inside(tap, lanes, end)
                return self._enter(
                    where(wanted, self._pads(machine, place), job.neutral), [*taps, tap]
                )

            def padding(state: State, begin: Number, end: Number) -> State:
                bounds, block = (begin, end, lanes), _PAD_LOADS * lanes
                return self.loop(machine, state, bounds, partial(pad, end), block)

            step, state = lanes * unroll, job.nothing(machine, width)
            if window.mode:
                state = padding(state, 0, first)
            end = stop - ((stop - first) & (step - 1)) if step > 1 else stop
            state = self.loop(machine, state, (first, end, step), trip, self.blocks[axis])
            if step > 1:
                state = self.loop(machine, state, (end, stop, lanes), rest)
            if window.mode:
                state = padding(state, stop, window.taps_before(at, window.length + window.after))
            return state

        return across([], [], True)

    def _enter(self, value: Value, taps: list[Number]) -> State:
        return self.job.enter((value,), (), dot(taps, self.job.place_values[: len(taps)]))

    def _load(self, machine: Machine, positions: list[Number], mask: Number) -> Value:
        job = self.job
        access = Access(machine, [dot(positions, job.strides)], self.width, mask, self.ahead[0])
        zeros = any(window.mode == "zeros" for window in job.windows)  # which fill any mask's gaps
        return where(not zeros or mask, job.load(access)[0], job.neutral)

    def _pads(self, machine: Machine, place: list[Number]) -> Value:
        """A vector of zeros, or of copies along the last axis that start with that of `place`."""
        job, window, width = self.job, self.job.windows[len(place) - 1], self.width
        if window.mode == "zeros":
            return machine.constant(0, job.dtype, width)
        if window.mode == "replicate":
            return job.load(Access(machine, [dot(place, job.strides)], 1, True))[0].broadcast(width)
        first = place[-1] - (width - 1)
        real = machine.inside(first, width, window.length)
        return self._load(machine, [*place[:-1], first], real).reversed()
