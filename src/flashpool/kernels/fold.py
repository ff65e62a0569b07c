"""Fold: each input adds up the padded gradient at its own place and at those of its copies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from flashpool.kernels.access import Access
from flashpool.kernels.jobs import JobKernel
from flashpool.trace import Machine, Number, Pointer, Variable, ceil_div, dot, every, where, within
from flashpool.windows import Window


@dataclass(frozen=True)
class FoldBorders(JobKernel):
    width: int

    def extents(self) -> list[Number]:
        *outer, last = self.job.target.extents
        return [*outer, ceil_div(last, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        job, width, last = self.job, self.width, self.job.windows[-1]
        item[-1] = first = item[-1] * width
        inside, columns = machine.inside(first, width, last.length), machine.ramp(first, width)
        total = Variable(job.nothing(machine, width))

        def add(value: Number, wanted: Number = True) -> None:
            total.set((machine.added(total.get()[0], value, wanted),))

        def add_row(row: Pointer, wanted: Number) -> None:
            load = (row + first).load_unaligned if last.pooled else (row + first).load
            add(load(width, every(wanted, inside)))
            if last.mode == "reflect":
                for mirror, shown in _mirrors(last, columns):
                    copied = every(wanted, inside, shown)
                    add((row + (2 * mirror - first)).load_backwards(width, copied))
            else:
                for copy, there in _copies(machine, last, first, width):
                    add(
                        (row + copy).load(1, every(wanted, there)),
                        last.source(copy).equals(columns),
                    )

        def visit(at: list[Number], wanted: Number) -> None:
            if len(at) == len(item) - 1:
                steps = [dot([*at, last.before], job.strides)]
                add_row(Access(machine, steps, 1, True).pointer("source", job.reads), wanted)
                return
            window, position = job.windows[len(at)], item[len(at)]
            visit([*at, position + window.before], wanted)
            for copy, there in _copies(machine, window, position, 1):
                visit([*at, copy + window.before], every(wanted, there))

        visit([], True)
        access = Access(machine, [dot(item, job.target.strides)], width, inside, self.ahead[1])
        job.store(access, total.get())


def _mirrors(window: Window, position: Number) -> list[tuple[Number, Number]]:
    """Each end of the axis, and whether the padding beyond it reflects this input."""
    end = window.length - 1
    return [
        (0, within(position - 1, window.before)),
        (end, within(end - position - 1, window.after)),
    ]


def _copies(
    machine: Machine, window: Window, first: Number, count: int
) -> Iterator[tuple[Number, Number]]:
    """A loop over the places in the padding that copy any of `count` inputs from `first`."""
    if window.mode == "reflect":  # of one input
        for mirror, shown in _mirrors(window, first):
            for _, there in machine.upto(where(shown, 1, 0), 1):
                yield 2 * mirror - first, there
    elif window.mode == "replicate":
        leading = where(first <= 0, window.before, 0)
        trailing = where(first + count >= window.length, window.after, 0)
        pads = window.before + window.after
        for trip, there in machine.upto(leading + trailing, pads if pads <= 2 else None):
            yield where(trip < leading, -1 - trip, window.length + (trip - leading)), there
