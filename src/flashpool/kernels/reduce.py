"""Reduce: any window, with its bounds known only at run time. Threads and lanes share its taps."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

from flashpool.kernels.access import Access
from flashpool.kernels.jobs import Job, JobKernel
from flashpool.kernels.reductions import Linear
from flashpool.trace import (
    Machine,
    Number,
    State,
    Value,
    Variable,
    ceil_div,
    dot,
    every,
    maximum,
    minimum,
    unravel,
    where,
    within,
)
from flashpool.windows import Window

type Bounds = tuple[Number, Number, Number]  # of a loop: start, stop and step
type Body = Callable[[Number], State]


class Masks(NamedTuple):
    load: Number  # whether to load at all
    real: Number  # which lanes of that load are the window's
    valued: list[Number]  # the conditions for a lane to have a value, if only of the padding


@dataclass(frozen=True)
class ByWindow(JobKernel):
    """Lanes hold taps of one window if the last axis is pooled, else one tap of `width` windows."""

    width: int  # elements per load

    def extents(self) -> list[Number]:
        *outer, last = self.job.target.extents
        return [*outer, last if self.job.windows[-1].pooled else ceil_div(last, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        job, along_taps = self.job, self.job.windows[-1].pooled
        lanes = 1 if along_taps else self.width
        item[-1] = self.first_lane(item[-1], lanes)
        state = self.fold(machine, item)
        if along_taps:
            state = job.relabel(state, machine.ramp(0, self.width))
        if state[0].width > lanes or self.threads.group > 1:
            state = job.merge_all(state, partial(self._across, machine))
        first = within(machine.member, 1)
        mask = every(first, along_taps or self.in_row(machine, item[-1], lanes))
        access = Access(machine, [dot(item, job.target.strides)], lanes, mask)
        job.store(access, job.leave(state, [*item[:-1], machine.ramp(item[-1], lanes)], 0))

    def _across(self, machine: Machine, value: Value, op: Callable[[Value, Value], Value]) -> Value:
        while self.job.windows[-1].pooled and value.width > 1:
            value = op(*machine.halves(value))
        for bit in range(self.threads.group.bit_length() - 1):
            value = op(value, machine.exchange(value, bit))
        return value

    def loop(
        self, machine: Machine, state: State, bounds: Bounds, body: Body, block: Number = 0
    ) -> State:
        """The state combined with each trip's. A `block` of positions gets a partial result."""
        job, total, (start, stop, step) = self.job, Variable(state), bounds
        for at in machine.range(start, stop, step if block == 0 else block):
            if block == 0:
                part = body(at)
            else:
                nothing = job.nothing(machine, self.width)
                part = self.loop(machine, nothing, (at, minimum(at + block, stop), step), body)
            total.set(job.combine(total.get(), part))
        return total.get()

    @abstractmethod
    def fold(self, machine: Machine, item: list[Number]) -> State:
        """This thread's share of the loads, combined in order."""


@dataclass(frozen=True)
class Reduce(ByWindow):
    """One loop over a window's loads, which the threads of a group take in turn."""

    loads: tuple[int, ...]  # per window, along each axis
    unroll: int  # loads in flight per thread
    block: int = 0  # if set, loads per partial sum, which keeps long sums accurate
    realign: bool = False  # load from aligned addresses and mask what is not the window's

    def fold(self, machine: Machine, item: list[Number]) -> State:
        job, group, total = self.job, self.threads.group, prod(self.loads)
        nothing = job.nothing(machine, self.width)

        def trip(first: Number) -> State:
            numbers = [first + machine.member + each * group for each in range(self.unroll)]
            numbers = [number for number in numbers if (number < total) is not False]
            return tree(job, [self._load(machine, item, number) for number in numbers])

        if not isinstance(total, Value) and total <= group * self.unroll:
            return job.combine(nothing, trip(0)) if job.saved else trip(0)
        return self.loop(machine, nothing, (0, total, group * self.unroll), trip, self.block)

    def _load(self, machine: Machine, item: list[Number], number: Number) -> State:
        job, width = self.job, self.width
        taps = unravel(number, self.loads)
        taps[-1] = taps[-1] * width
        starts = [window.start(at) for window, at in zip(job.windows, item, strict=True)]
        origin = dot(starts, job.source.strides)
        offset, padded = self._offset(starts, taps)
        if self.realign:
            lead = (origin + offset) & (width - 1)
            taps[-1], offset = taps[-1] - lead, offset - lead
        masks = self._masks(machine, item, taps, every(number < prod(self.loads), *padded))
        access = Access(machine, [origin, offset], width, masks.load)
        value = self._with_padding(access, masks, item[-1], starts[-1] + taps[-1])
        return job.enter((value,), (), dot(taps, job.place_values))

    def _moves(self, axis: int) -> bool:
        """Whether a load lies in the padding whole or not at all, and so can move to its source."""
        window, last = self.job.windows[axis], axis == len(self.job.windows) - 1
        return window.copies_edge and not (last and self.width > 1)

    def _offset(self, starts: list[Number], taps: list[Number]) -> tuple[Number, list[Number]]:
        """Of a load from its window's start; for each axis that moves it, whether it has values."""
        job, padded = self.job, []
        gaps = [w.dilation * step for w, step in zip(job.windows, job.strides, strict=True)]
        offset = dot(taps, gaps)
        for axis, window in enumerate(job.windows):
            if self._moves(axis):
                position = starts[axis] + taps[axis] * window.dilation
                offset += (window.source(position) - position) * job.strides[axis]
                padded.append(window.is_padded(position))
        return offset, padded

    def _masks(
        self, machine: Machine, item: list[Number], taps: list[Number], wanted: Number
    ) -> Masks:
        load, real, valued = [wanted], True, [wanted]
        for axis, (window, at) in enumerate(zip(self.job.windows, item, strict=True)):
            last = axis == len(item) - 1
            lanes = self.width if last else 1
            if not window.pooled:
                load.append(not last or machine.inside(at, lanes, window.length))
            elif not self._moves(axis):
                some, each = self._in_input(machine, window, at, taps[axis], lanes)
                load.append(some)
                real = each if lanes > 1 and self.realign else real
                valued.append(
                    _in_padded(machine, window, at, taps[axis], lanes) if window.mode else each
                )
        return Masks(every(*load), real, valued)

    def _with_padding(self, access: Access, masks: Masks, output: Number, first: Number) -> Value:
        """The taps from position `first` of the row, and the neutral value where there are none."""
        job, last, (value,) = self.job, self.job.windows[-1], self.job.load(access)
        if any(window.mode == "zeros" for window in job.windows):
            return where(every(*masks.valued), where(masks.real, value, 0), job.neutral)
        if not last.copies_edge or self._moves(len(job.windows) - 1):
            return where(masks.real, value, job.neutral)
        if last.holds_its_copies and isinstance(job, Linear):
            weights = last.times_held(output, access.machine.ramp(first, self.width))
            return where(masks.real, value * weights, job.neutral)
        real, valued = masks.real if self.realign else access.mask, every(*masks.valued)
        copies = self._copies(access, first, valued & ~real)
        return where(valued, where(real, value, copies), job.neutral)

    def _in_input(
        self, machine: Machine, window: Window, at: Number, tap: Number, lanes: int
    ) -> tuple[Number, Number]:
        """Whether any of the taps from `tap` on is real, and whether each is."""
        # Real taps are those from `low` up to the window's end or the input's.
        start = window.start(at)
        low = start if window.before == 0 else maximum(start, 0)
        room = maximum(minimum(window.stop(at), window.length) - low, 0)
        position = (start - low if window.before != 0 else 0) + tap * window.dilation
        if lanes > 1 and self.realign:
            each = within(machine.ramp(position, lanes), room)
            return within(position + (lanes - 1), room + (lanes - 1)), each
        return (machine.inside(position, lanes, room),) * 2

    def _copies(self, access: Access, first: Number, wanted: Value) -> Value:
        """What the padding holds in the lanes of an access from position `first` of its row."""
        job, window = self.job, self.job.windows[-1]
        row = access.pointer("source", job.reads) + (0 - first)
        sources = window.source(access.machine.ramp(first, self.width))
        return row.gather(sources, wanted).to(job.dtype)


def _in_padded(machine: Machine, window: Window, at: Number, tap: Number, lanes: int) -> Number:
    end = minimum(window.stop(at), window.length + window.after) - window.start(at)
    return within(machine.ramp(tap * window.dilation, lanes), end)


def tree(job: Job, states: Sequence[State]) -> State:
    half = len(states) // 2
    return job.combine(tree(job, states[:half]), tree(job, states[half:])) if half else states[0]
