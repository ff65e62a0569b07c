"""Slide: a long window at stride 1 along one axis, at a cost that does not grow with its size.

A group of threads computes about a window's length of outputs, `span` each. Every window is the
end of the group's first stretch of inputs and the start of the next, as in van Herk's algorithm.
Each thread scans its own part of both stretches, and the group trades only their totals.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

from flashpool.kernels.access import widened
from flashpool.kernels.jobs import JobKernel
from flashpool.kernels.patch import Coordinates, Patch
from flashpool.trace import Machine, Number, State, ceil_div, chosen, where


@dataclass(frozen=True)
class Slide(JobKernel):
    axis: int
    span: int  # outputs per thread along the axis
    lanes: int  # see `Patch`
    load_run: int
    store_run: int

    @property
    def stretch(self) -> int:
        return self.job.windows[self.axis].size // self.span * self.span

    def extents(self) -> list[Number]:
        extents = list(self.job.target.extents)
        extents[self.axis] = ceil_div(extents[self.axis], self.stretch)
        extents[-1] = ceil_div(extents[-1], self.lanes)
        return extents

    def work(self, machine: Machine, item: list[Number]) -> None:
        job, axis, span = self.job, self.axis, self.span
        window, lead, mine = job.windows[axis], job.lead(axis), machine.member * span
        item[-1] = item[-1] * self.lanes
        # The group's size is a power of two: its spare members work beyond the end, on nothing.
        beyond = ceil_div(window.length + window.count + lead, span) * span
        item[axis] = where(mine < self.stretch, item[axis] * self.stretch + mine, beyond)
        source = Patch(machine, job, job.source, item, self.lanes, self.load_run, job.reads_padding)
        target = Patch(machine, job, job.target, item, self.lanes, self.store_run)

        def along(step: int) -> Coordinates:
            return tuple(step * (each == axis) for each in range(len(item)))

        head, tail = range(span), range(self.stretch, window.size + span)
        read = source.reader(along(tap - lead)[-1] for tap in (*head, *tail))

        def enter(tap: int) -> State:
            at = along(tap - lead)
            return job.enter(read(at), source.positions(at), tap)

        suffixes = [*accumulate(map(enter, head[::-1]), lambda b, a: job.combine(a, b))][::-1]
        prefixes = [*accumulate(map(enter, tail), job.combine)]
        totals = [suffixes[0], prefixes[span - 1]]
        if window.mode:  # then there are values beyond the end
            nothing = job.nothing(machine, self.lanes)
            totals = [chosen(mine < self.stretch, total, nothing) for total in totals]
        heads, tails = (job.relabel(total, mine) for total in totals)
        later_heads, earlier_tails = (
            self._others(machine, heads, True),
            self._others(machine, tails, False),
        )
        middle = job.relabel(job.combine(later_heads, earlier_tails), 0 - mine)
        results = []
        for step, state in enumerate(suffixes):
            state = job.combine(state, middle)
            if taps := window.size + step - self.stretch:
                state = job.combine(state, prefixes[taps - 1])
            results.append(job.leave(state, target.positions(along(step)), step))
        if axis == len(item) - 1:
            target.write(along(0)[:-1], results)
        else:
            for step, result in enumerate(results):
                target.write(along(step)[:-1], [result])

    def _others(self, machine: Machine, total: State, later: bool) -> State:
        """The fold of the totals of all later members, or of all earlier ones."""
        job = self.job
        others = job.nothing(machine, self.lanes)
        for bit in range(self.threads.group.bit_length() - 1):
            theirs = tuple(machine.exchange(value.to(widened(value.dtype)), bit) for value in total)
            first = (machine.member & 1 << bit).equals(0)
            if later:
                others = chosen(first, job.combine(others, theirs), others)
            else:
                others = chosen(first, others, job.combine(theirs, others))
            total = job.merge(total, theirs)
        return others
