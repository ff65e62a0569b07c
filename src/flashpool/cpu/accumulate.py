"""Accumulate: one long window over many channels, read in the order of memory.

A walk down a few channels at a time keeps its results in registers, but jumps from row to row,
which the hardware's prefetcher does not follow. Here the results wait in the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from flashpool.cpu.buffer import Buffer
from flashpool.cpu.machine import LlvmMachine
from flashpool.kernels.access import Access
from flashpool.kernels.jobs import JobKernel
from flashpool.kernels.reduce import tree
from flashpool.trace import Machine, Number, State, ceil_div, dot, minimum

_CHANNELS = 2048  # in a work item


@dataclass(frozen=True)
class Accumulate(JobKernel):
    """Only the last axis but one is pooled, with no padding, and the last is `width` or longer."""

    width: int
    unroll: int  # taps that are combined before they meet the result

    def extents(self) -> list[Number]:
        *outer, channels = self.job.target.extents
        return [*outer, ceil_div(channels, _CHANNELS)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        assert isinstance(machine, LlvmMachine)
        job, width, (*_, window, channels) = self.job, self.width, self.job.windows
        first, nothing = item[-1] * _CHANNELS, job.nothing(machine, width)
        results = Buffer(machine, nothing, _CHANNELS)

        def vectors() -> Iterator[tuple[Number, Number]]:
            """The place of each among the results, and its first channel."""
            for at in machine.range(0, minimum(channels.length - first, _CHANNELS), width):
                yield at, minimum(first + at, channels.length - width)

        def enter(tap: Number, channel: Number) -> State:
            position = window.start(item[-2]) + tap * window.dilation
            steps = [dot([*item[:-2], position, 0], job.strides), channel]
            return job.enter(job.load(Access(machine, steps, width, True, self.ahead[0])), (), tap)

        for at, _ in vectors():
            results[at] = nothing
        taps = window.taps_before(item[-2], window.length)
        whole = taps // self.unroll * self.unroll
        for start, stop, step in ((0, whole, self.unroll), (whole, taps, 1)):
            for tap in machine.range(start, stop, step):
                for at, channel in vectors():
                    states = [enter(tap + each, channel) for each in range(step)]
                    # LLVM would make a masked store of a choice between the old and the new.
                    results[machine.opaque(at)] = job.combine(results[at], tree(job, states))
        for at, channel in vectors():
            place = Access(machine, [dot([*item[:-1], channel], job.target.strides)], width, True)
            job.store(place, job.leave(results[at], [*item[:-1], machine.ramp(channel, width)], 0))
