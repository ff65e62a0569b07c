"""Spread: the backward of any window. Each input asks the windows that hold it for its share."""

from __future__ import annotations

from dataclasses import dataclass

from flashpool.kernels.jobs import Access, Job, JobKernel
from flashpool.trace import (
    Machine,
    Number,
    Variable,
    ceil_div,
    dot,
    every,
    is_one,
    where,
    within,
)


@dataclass(frozen=True)
class Spread(JobKernel):
    width: int  # inputs per thread, along the last axis
    covers: tuple[int, ...]  # the most windows that meet those inputs, along each axis

    def extents(self) -> list[Number]:
        *outer, last = self.job.target.extents
        return [*outer, ceil_div(last, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        job, width = self.job, self.width
        item[-1] = item[-1] * width
        inside = machine.inside(item[-1], width, job.target.extents[-1])
        total = Variable(job.nothing(machine, width))

        def visit(outputs: list[Number], taps: list[Number], wanted: Number, held: Number) -> None:
            axis = len(outputs)
            if axis == len(item):
                steps = [dot(outputs, job.source.strides)]
                if job.windows[-1].pooled:  # one output, of which some lanes get a share
                    access = Access(machine, steps, 1, wanted)
                else:
                    access = Access(machine, steps, width, every(wanted, inside))
                (share,) = job.enter(job.load(access), outputs, dot(taps, job.place_values))
                (before,) = total.get()
                total.set((where(held, before + share, before),))
                return
            window, position = job.windows[axis], item[axis]
            if not window.pooled:
                visit([*outputs, position], [*taps, 0], wanted, held)
                return
            lanes = width if axis == len(item) - 1 else 1
            first, last = window.first_cover(position), window.last_cover(position + (lanes - 1))
            for trip, covering in machine.upto(last + 1 - first, self.covers[axis]):
                output = first + trip
                tap = machine.ramp(position - window.start(output), lanes)
                holds = lanes == 1 or within(tap, window.stop(output) - window.start(output))
                if not is_one(window.dilation):
                    tap, between = divmod(where(holds, tap, 0), window.dilation)
                    holds = every(holds, between.equals(0))
                visit([*outputs, output], [*taps, tap], every(wanted, covering), every(held, holds))

        visit([], [], True, True)
        job.store(Access(machine, [dot(item, job.target.strides)], width, inside), total.get())
