"""Walk: a reduction with a loop for each axis, which visits only the taps that are there."""

from __future__ import annotations

from dataclasses import dataclass

from flashpool.kernels.access import Access
from flashpool.kernels.reduce import ByWindow, tree
from flashpool.trace import Machine, Number, State, dot, where

_PADS = 64  # in a partial sum


@dataclass(frozen=True)
class Walk(ByWindow):
    """Each loop has its own partial result, which keeps long sums accurate."""

    blocks: tuple[int, ...]  # along each axis: if set, the taps for which an inner loop runs
    unroll: int  # taps of the last axis but one that are combined before the loop's result is

    def fold(self, machine: Machine, item: list[Number]) -> State:
        job, width = self.job, self.width
        zeros = any(
            window.mode == "zeros" for window in job.windows
        )  # which a load gives for any mask

        def across(taps: list[Number], positions: list[Number], mask: Number) -> State:
            if (axis := len(taps)) == len(item):
                access = Access(machine, [dot(positions, job.strides)], width, mask, self.ahead[0])
                (value,) = job.load(access)
                return job.enter(
                    (where(mask, value, job.neutral) if zeros else value,),
                    (),
                    dot(taps, job.place_values),
                )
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

            def pad(tap: Number) -> State:
                if zeros:
                    label = dot([*taps, tap], job.place_values[: axis + 1])
                    return job.enter((machine.constant(0, job.dtype, width),), (), label)
                source = window.source(start + tap * window.dilation)
                return across(
                    [*taps, tap], [*positions, source], lanes == 1 or machine.inside(0, lanes, 1)
                )

            step, state = lanes * unroll, job.nothing(machine, width)
            if window.mode:
                state = self.loop(machine, state, (0, first, 1), pad, _PADS)
            end = stop - ((stop - first) & (step - 1)) if step > 1 else stop
            state = self.loop(machine, state, (first, end, step), trip, self.blocks[axis])
            if step > 1:
                state = self.loop(machine, state, (end, stop, lanes), rest)
            if window.mode:
                end = window.taps_before(at, window.length + window.after)
                state = self.loop(machine, state, (stop, end, 1), pad, _PADS)
            return state

        return across([], [], True)
