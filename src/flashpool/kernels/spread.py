"""Spread: the backward of any window. Each input asks the windows that hold it for its share."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from flashpool.kernels.access import Access
from flashpool.kernels.gradients import Route
from flashpool.kernels.jobs import JobKernel
from flashpool.trace import (
    Machine,
    Number,
    State,
    Variable,
    ceil_div,
    dot,
    every,
    is_one,
    maximum,
    minimum,
    stepping_back,
    unravel,
    where,
    within,
)
from flashpool.windows import Window, follow


@dataclass(frozen=True)
class Spread(JobKernel):
    width: int  # inputs per thread, along the last axis
    covers: tuple[int, ...]  # the most windows that meet those inputs, along each axis
    # If set, they may run on into the next row, so as to be aligned. The grid is then flat within
    # slabs of this many planes, which are a whole number of vectors.
    slab: int = 0
    planes: int = 1  # in a work item, which share its loops; the last item steps back

    def extents(self) -> list[Number]:
        extents = list(self.job.target.extents)
        if self.slab != 0:
            return [ceil_div(extents[0], self.slab), self.slab * prod(extents[1:]) // self.width]
        extents[0] = ceil_div(extents[0], self.planes)
        return [*extents[:-1], ceil_div(extents[-1], self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        job, width, (extents, strides) = self.job, self.width, self.job.target
        item[-1] = self.first_lane(item[-1], width)
        if self.planes > 1:
            item[0] = stepping_back(item[0], self.planes, extents[0])
        totals = [Variable(job.nothing(machine, width)) for _ in range(self.planes)]
        if self.slab == 0:
            first, inside = dot(item, strides), self.in_row(machine, item[-1], width)
            self.collect(machine, item, totals, True)
        else:
            here, below = (unravel(item[1] + lane, extents) for lane in (0, width - 1))
            here[0], below[0] = (at[0] + item[0] * self.slab for at in (here, below))
            below[-1] -= width - 1
            first, inside = item[0] * self.slab * strides[0] + item[1], here[0] < extents[0]
            self.collect(machine, here, totals, inside)
            self.collect(machine, below, totals, inside & (below[-1] < 0))
        for plane, total in enumerate(totals):
            steps = [first, dot([plane], strides[:1])]
            job.store(Access(machine, steps, width, inside, self.ahead[1]), total.get())

    def collect(
        self, machine: Machine, at: list[Number], totals: list[Variable], wanted: Number
    ) -> None:
        """Adds what the inputs from `at` on get from each window that holds them."""
        job, width = self.job, self.width

        def visit(outputs: list[Number], taps: list[Number], wanted: Number, held: Number) -> None:
            axis = len(outputs)
            if axis == len(at):
                lanes = 1 if job.windows[-1].pooled else width  # one output, or one for each
                mask = every(wanted, lanes == 1 or self.in_row(machine, at[-1], lanes))
                for plane, total in enumerate(totals):
                    steps = [dot(outputs, job.strides), dot([plane], job.strides[:1])]
                    fields = job.load(Access(machine, steps, lanes, mask))
                    total.set(self._add(total.get(), fields, at, outputs, taps, held))
                return
            window, position = job.windows[axis], at[axis]
            if not window.pooled:
                visit([*outputs, position], [*taps, 0], wanted, held)
                return
            lanes = width if axis == len(at) - 1 else 1
            first, last = window.first_cover(position), window.last_cover(position + (lanes - 1))
            for trip, covering in machine.upto(last + 1 - first, self.covers[axis]):
                output = first + trip
                tap, holds = machine.ramp(position - window.start(output), lanes), True
                if lanes > 1:
                    holds = self._holds(machine, window, output, position)
                if not is_one(window.dilation):
                    tap, between = divmod(where(holds, tap, 0), window.dilation)
                    holds = every(holds, between.equals(0))
                visit([*outputs, output], [*taps, tap], every(wanted, covering), every(held, holds))

        visit([], [], wanted, True)

    def _holds(self, machine: Machine, window: Window, output: Number, position: Number) -> Number:
        start, stop = window.start(output), window.stop(output)
        if self.slab != 0:  # lanes beyond the row's ends belong to other rows
            start, stop = maximum(start, 0), minimum(stop, window.length)
        return within(machine.ramp(position - start, self.width), stop - start)

    def _add(
        self,
        total: State,
        fields: State,
        at: list[Number],
        outputs: list[Number],
        taps: list[Number],
        held: Number,
    ) -> State:
        job = self.job
        if isinstance(job, Route):
            return job.credit(total, fields, dot(taps, job.place_values), held)
        (share,), machine = job.enter(fields, outputs, 0), total[0].machine
        for axis, window in enumerate(job.windows):
            if window.copies_edge:
                inputs = machine.ramp(at[axis], self.width if axis == len(at) - 1 else 1)
                share *= window.times_held(outputs[axis], inputs)
        return (machine.added(total[0], share, held),)


@dataclass(frozen=True)
class Sparse(Spread):
    """Routes to a target of zeros: only the inputs that won a window ask for their share."""

    def cost(self) -> int:
        return 64 * prod(self.job.source.extents)

    def extents(self) -> list[Number]:
        return list(self.job.source.extents)

    def work(self, machine: Machine, item: list[Number]) -> None:
        job = self.job
        _, label = job.load(Access(machine, [dot(item, job.strides)], 1, True))
        winner, real = follow(job.windows, item, label.to(machine.index))
        winner = [where(real, position, 0) for position in winner]
        total = Variable(job.nothing(machine, 1))
        self.collect(machine, winner, [total], real)
        job.store(Access(machine, [dot(winner, job.target.strides)], 1, real), total.get())
