"""Fold: each input adds up the padded gradient at its own place and at those of its copies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from flashpool.kernels.access import Access
from flashpool.kernels.jobs import JobKernel
from flashpool.trace import Machine, Number, Variable, ceil_div, dot, every, maximum, minimum, where


@dataclass(frozen=True)
class FoldBorders(JobKernel):
    width: int

    def extents(self) -> list[Number]:
        *outer, last = self.job.target.extents
        return [*outer, ceil_div(last, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        job, width, last = self.job, self.width, self.job.windows[-1]
        item[-1] = item[-1] * width
        inside, columns = (
            machine.inside(item[-1], width, last.length),
            machine.ramp(item[-1], width),
        )
        total = Variable(job.nothing(machine, width))

        def add(value: Number, wanted: Number) -> None:
            total.set((where(wanted, total.get()[0] + value, total.get()[0]),))

        def visit(at: list[Number], wanted: Number) -> None:
            if len(at) < len(item) - 1:
                window, position = job.windows[len(at)], item[len(at)]
                visit([*at, position + window.before], wanted)
                for copy, there in self._copies(machine, len(at), position, 1):
                    visit([*at, copy + window.before], every(wanted, there))
                return
            steps = [dot([*at, last.before], job.strides)]
            row = Access(machine, steps, 1, True).pointer("source", job.reads)
            load = (row + item[-1]).load_unaligned if last.pooled else (row + item[-1]).load
            add(load(width, every(wanted, inside)), True)
            for copy, there in self._copies(machine, len(at), item[-1], width):
                add((row + copy).load(1, every(wanted, there)), last.source(copy).equals(columns))

        visit([], True)
        access = Access(machine, [dot(item, job.target.strides)], width, inside, self.ahead[1])
        job.store(access, total.get())

    def _copies(
        self, machine: Machine, axis: int, first: Number, count: int
    ) -> Iterator[tuple[Number, Number]]:
        """A loop over the places in the padding that copy any of `count` inputs from `first`."""
        window = self.job.windows[axis]
        if window.mode not in ("replicate", "reflect"):
            return
        # By distance from each end: the copies at 1 to `pad`, of the inputs from `near` to `far`.
        end = window.length - 1
        ranges = []
        for pad, near in ((window.before, first), (window.after, end - first - (count - 1))):
            if window.mode == "reflect":
                low = maximum(near, 1)
                ranges.append((low, maximum(minimum(near + count, pad + 1) - low, 0)))
            else:
                ranges.append((1, where(near <= 0, pad, 0)))
        (low, leading), (high, trailing) = ranges
        few = window.before + window.after <= 2
        for trip, there in machine.upto(
            leading + trailing, window.before + window.after if few else None
        ):
            yield where(trip < leading, 0 - (low + trip), end + high + (trip - leading)), there
