"""The forward jobs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod

import torch

from flashpool.kernels.access import Access
from flashpool.kernels.jobs import Across, Job
from flashpool.kernels.powers import power
from flashpool.kernels.trail import Trail
from flashpool.trace import (
    Machine,
    Number,
    State,
    Value,
    chosen,
    dot,
    is_one,
    maximum,
    minimum,
    unravel,
    where,
)


def neutral_of(dtype: torch.dtype, greatest: bool) -> float:
    """The value that never wins a max, or a min."""
    if dtype.is_floating_point:
        return -inf if greatest else inf
    if dtype == torch.bool:
        return int(not greatest)
    return torch.iinfo(dtype).min if greatest else torch.iinfo(dtype).max


@dataclass(frozen=True)
class Extreme(Job):
    """Max or min. With `saved`, also the label of the first winner, or of the last NaN."""

    idempotent = True

    greatest: bool = True
    absolute: bool = False
    renames: bool = False  # whether a copy that wins is to get the label of its input
    paired: bool = False  # whether 16-bit floats are compared as they are stored, two at a time

    @property
    def neutral(self) -> float:
        return neutral_of(self.reads, self.greatest)

    def load(self, access: Access) -> State:
        if self.absolute:
            value = where(access.mask, abs(access.load("source", self.reads)), self.neutral)
        else:
            zeros = any(window.mode == "zeros" for window in self.windows)
            value = access.load("source", self.reads, 0 if zeros else self.neutral)
        return (self._comparable(value),)

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        (value,) = fields
        if self.saved is None:
            return fields
        return value, value.machine.lift(label, self._label_dtype).broadcast(value.width)

    def nothing(self, machine: Machine, width: int) -> State:
        return self.enter(super().nothing(machine, width), (), 0)

    def combine(self, earlier: State, later: State) -> State:
        old, new = self._comparable(earlier[0]), self._comparable(later[0])
        if self.saved is None:
            return ((maximum if self.greatest else minimum)(old, new),)
        best, stays = new.machine.contest(old, new, self.greatest)
        return best, where(stays, earlier[1], later[1])

    def merge(self, one: State, other: State) -> State:
        if self.saved is None:
            return self.combine(one, other)
        in_order = one[1] < other[1]
        return self.combine(chosen(in_order, one, other), chosen(in_order, other, one))

    def merge_all(self, state: State, across: Across) -> State:
        best = across(state[0], maximum if self.greatest else minimum)
        if self.saved is None:
            return (best,)
        value, label = state
        # NaNs rank below all numbers, the last one lowest.
        rank = where(value.equals(best), label, torch.iinfo(label.dtype).max)
        first = across(where(value.isnan(), -1 - label, rank), minimum)
        return best, maximum(first, -1 - first)

    def relabel(self, state: State, shift: Number) -> State:
        return state if self.saved is None else (state[0], state[1] + shift)

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        if self.saved is None:
            return state
        label = state[1] - first_label
        if any(window.before != 0 and not window.mode for window in self.windows):
            # Leading padding wins only where every tap is neutral: give it to the first real tap.
            pairs = zip(self.windows, positions, strict=True)
            padded = [0 if w.before == 0 else w.taps_before(at, 0) for w, at in pairs]
            label = maximum(label, dot(padded, self.place_values))
        if self.renames:
            taps = unravel(label, [window.size for window in self.windows])
            for axis, window in enumerate(self.windows):
                if window.holds_its_copies:
                    start = window.start(positions[axis])
                    taps[axis] = window.source(taps[axis] + start) - start
            label = dot(taps, self.place_values).to(label.dtype)
        return state[0], label

    def store(self, access: Access, fields: State) -> None:
        super().store(access, (access.machine.exactly(fields[0], self.writes), *fields[1:]))

    def _comparable(self, value: Value) -> Value:
        return value.to(self.reads) if self.paired else value

    @property
    def _label_dtype(self) -> torch.dtype:
        return torch.int64 if self.saved == torch.int64 else torch.int32


@dataclass(frozen=True, kw_only=True)
class Indexed(Extreme):
    """The last pass of a call that returns indices, which it works out from the labels at once."""

    trail: Trail
    keeps: bool  # whether the labels are saved too

    @property
    def index_dtype(self) -> torch.dtype:
        return self.trail.indices

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        value, label = super().leave(state, positions, first_label)
        return value, label, self.trail.index(self.windows, positions, label.broadcast(value.width))

    def store(self, access: Access, fields: State) -> None:
        access.store("target", self.writes, fields[0])
        if self.keeps and self.saved:
            access.store("saved", self.saved, fields[1])
        access.store("input", self.index_dtype, fields[2])


@dataclass(frozen=True)
class Linear(Job):
    """A sum times `gain / divisor`, over the divisors of the uneven windows."""

    divisor: int = 1
    gain: int = 1

    def divisors(self, positions: Sequence[Number]) -> list[Number]:
        pairs = zip(self.windows, positions, strict=True)
        return [window.divisor(at) for window, at in pairs if window.counted]

    def divide(self, total: Value, divisors: Sequence[Number], exactly: bool = False) -> Value:
        machine = total.machine
        for divisor in divisors:
            exactly &= len(divisors) > 1 or isinstance(divisor, Value) or divisor.bit_count() > 1
        factors = [machine.lift(each, self.dtype) for each in divisors if not is_one(each)]
        if not factors:
            return total
        if exactly or not self.dtype.is_floating_point:
            return total / prod(factors)
        return total * prod(machine.apply("reciprocal", factor) for factor in factors)


@dataclass(frozen=True)
class Total(Linear):
    """Sum, average or norm. With `saved`, also the derivative of the root."""

    exponent: float = 1  # of each tap
    degree: float = 1  # of the root
    operand: str = "source"

    def load(self, access: Access) -> State:
        value = power(access.load(self.operand, self.reads), self.exponent)
        return (where(access.mask, value, 0) if self.exponent < 0 else value,)

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        divisors = self.divisors(positions) + [self.divisor] * (not is_one(self.divisor))
        # A reciprocal's rounding error shows in 32 bits (49 * (1 / 49) is not 1) but not in 16.
        mean = self.divide(state[0], divisors, self.writes.itemsize > 2) * self.gain
        root = power(mean, 1 / self.degree)
        return (root,) if self.saved is None else (root, where(mean.equals(0), 0, root / mean))
