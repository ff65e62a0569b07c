"""Slide: a long window at stride 1 along one axis, at a cost that barely grows with its size."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from flashpool.cpu.buffer import Buffer
from flashpool.kernels.access import Access
from flashpool.kernels.edges import mended
from flashpool.kernels.jobs import JobKernel
from flashpool.trace import (
    Machine,
    Number,
    Pointer,
    State,
    Value,
    Variable,
    ceil_div,
    dot,
    every,
    minimum,
    within,
)

RADIX = 4


@dataclass(frozen=True)
class Slide(JobKernel):
    """A work item is `stretch` outputs along the axis, one vector wide."""

    axis: int
    lanes: int
    stretch: int

    def extents(self) -> list[Number]:
        extents = list(self.job.target.extents)
        if self.axis < len(extents) - 1:
            extents[-1] = ceil_div(extents[-1], self.lanes)
        extents[self.axis] = ceil_div(extents[self.axis], self.stretch)
        return extents

    def work(self, machine: Machine, item: list[Number]) -> None:
        item[self.axis] = item[self.axis] * self.stretch
        count = minimum(self.job.target.extents[self.axis] - item[self.axis], self.stretch)
        if self.axis == len(item) - 1:
            self._along_row(machine, item, count)
        else:
            item[-1] = item[-1] * self.lanes
            self._down_columns(machine, item, count)

    def _down_columns(self, machine: Machine, item: list[Number], count: Number) -> None:
        """Van Herk: each window is a suffix of one block of its length and a prefix of the next."""
        job, lanes, size = self.job, self.lanes, self.job.windows[self.axis].size
        nothing = job.nothing(machine, lanes)
        suffixes = Buffer(machine, nothing, size * lanes)
        for block in machine.range(0, count, size):
            suffix = Variable(nothing)
            for back in machine.range(1, size + 1):
                tap = size - back
                suffix.set(job.combine(self._enter(machine, item, block + tap), suffix.get()))
                suffixes[tap * lanes] = suffix.get()
            prefix = Variable(nothing)
            for step in machine.range(0, minimum(count - block, size)):
                state = job.combine(suffixes[step * lanes], prefix.get())
                self._leave(machine, item, block + step, state)
                prefix.set(
                    job.combine(prefix.get(), self._enter(machine, item, block + size + step))
                )

    def _along_row(self, machine: Machine, item: list[Number], count: Number) -> None:
        """Folds windows of 1, 4, 16, ... taps; the size's digits say how many of each make one."""
        job, lanes, size = self.job, self.lanes, self.job.windows[self.axis].size
        nothing = job.nothing(machine, lanes)
        levels: dict[int, Buffer] = {}
        taps = 1
        while taps == 1 or taps * 2 <= size:
            levels[taps] = level = Buffer(machine, nothing, self.stretch + size + 2 * lanes)
            for at in machine.range(0, count + (size - taps), lanes):
                if taps == 1:
                    level[at] = job.relabel(self._enter(machine, item, at), machine.ramp(0, lanes))
                else:
                    parts = [levels[taps // RADIX][at + i * taps // RADIX] for i in range(RADIX)]
                    level[at] = reduce(job.combine, parts)
            taps *= RADIX
        for at in machine.range(0, count, lanes):
            parts, covered = [], 0
            for taps, level in reversed(levels.items()):
                while covered + taps <= size:
                    parts.append(level[at + covered])
                    covered += taps
                if job.idempotent and covered < size:
                    parts.append(level[at + (size - taps)])
                    break
            state = job.relabel(reduce(job.combine, parts), 0 - machine.ramp(0, lanes))
            self._leave(machine, item, at, state)

    def _enter(self, machine: Machine, item: list[Number], tap: Number) -> State:
        job = self.job
        access, positions = self._at(machine, item, tap - job.lead(self.axis), False)
        return job.enter(job.load(access), positions, tap)

    def _leave(self, machine: Machine, item: list[Number], step: Number, state: State) -> None:
        access, positions = self._at(machine, item, step, True)
        self.job.store(access, self.job.leave(state, positions, step))

    def _at(
        self, machine: Machine, item: list[Number], step: Number, target: bool
    ) -> tuple[Access, list[Number]]:
        job, axis, at, mend = self.job, self.axis, list(item), None
        view, window = job.target if target else job.source, job.windows[axis]
        at[axis] = at[axis] + step
        positions, along_row = [*at[:-1], machine.ramp(at[-1], self.lanes)], axis == len(at) - 1
        real = along_row or within(at[axis], view.extents[axis])
        if window.copies_edge and job.reads_padding and not target:
            if along_row:
                mend = partial(self._mend, dot([*at[:-1], 0], view.strides), at[-1])
            else:
                at[axis], real = window.source(at[axis]), True
        mask = every(real, machine.inside(at[-1], self.lanes, view.extents[-1]))
        offset = machine.guard(dot(at, view.strides), real)
        return Access(machine, [offset], self.lanes, mask, self.ahead[target], mend), positions

    def _mend(self, to_row: Number, first: Number, value: Value, start: Pointer) -> Value:
        return mended(self.job.windows[-1], start + to_row, first, value, True, (True, True))
