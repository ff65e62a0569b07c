"""Jobs: what a kernel computes, apart from the order in which it visits the taps.

A kernel loads fields, enters them as states, combines states in the order of their taps, lets the
result leave as fields, and stores those. A tap's label is its row-major number in the window, give
or take a constant that the kernel passes to `leave`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from typing import ClassVar

import torch

from flashpool.kernels.base import Kernel
from flashpool.kernels.powers import power
from flashpool.layout import dense_strides
from flashpool.trace import (
    Machine,
    Number,
    Pointer,
    State,
    Value,
    dot,
    every,
    is_one,
    maximum,
    minimum,
    where,
    within,
)
from flashpool.windows import Window


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype of registers for elements that are stored as `dtype`."""
    if dtype in (torch.float16, torch.bfloat16):
        return torch.float32
    return torch.uint8 if dtype == torch.bool else dtype


def neutral_of(dtype: torch.dtype, greatest: bool) -> float:
    """The value that never wins a max, or a min."""
    if dtype.is_floating_point:
        return -inf if greatest else inf
    if dtype == torch.bool:
        return int(not greatest)
    return torch.iinfo(dtype).min if greatest else torch.iinfo(dtype).max


@dataclass(frozen=True)
class View:
    extents: Sequence[Number]
    strides: Sequence[Number]


@dataclass(frozen=True)
class Access:
    """`width` elements in a row, at the same place in any operand of one shape."""

    machine: Machine
    steps: Sequence[Number]  # added one by one, so that neighbours share the first few additions
    width: int
    mask: Number
    ahead: Number = 0  # if set, the elements this much further on are prefetched
    # Given what was loaded and the operand's start, fills in the lanes that are copies of the edge.
    mend: Callable[[Value, Pointer], Value] | None = None

    def pointer(self, operand: str, dtype: torch.dtype) -> Pointer:
        pointer = sum(self.steps, _start(self.machine, operand, dtype))
        if self.ahead != 0:
            self.machine.prefetch(pointer + self.ahead, self.width)
        return pointer

    def load(self, operand: str, dtype: torch.dtype, fill: float = 0) -> Value:
        value = self.pointer(operand, dtype).load(self.width, self.mask, fill).to(widened(dtype))
        return self.mend(value, _start(self.machine, operand, dtype)) if self.mend else value

    def store(self, operand: str, dtype: torch.dtype, value: Value) -> None:
        self.pointer(operand, dtype).store(value, self.mask)


def _start(machine: Machine, operand: str, dtype: torch.dtype) -> Pointer:
    return machine.pointer(operand, torch.uint8 if dtype == torch.bool else dtype)


@dataclass(frozen=True)
class Job(ABC):
    """One pass over memory. A backward job's source is shaped like the windows' outputs."""

    backward: ClassVar[bool] = False

    windows: tuple[Window, ...]
    strides: tuple[int, ...]  # of the source; the target is dense
    reads: torch.dtype
    writes: torch.dtype
    saved: torch.dtype | None = None  # of what forward keeps for backward, one per output

    @property
    def source(self) -> View:
        return View([w.count if self.backward else w.length for w in self.windows], self.strides)

    @property
    def target(self) -> View:
        extents = [w.length if self.backward else w.count for w in self.windows]
        return View(extents, dense_strides(extents))

    @property
    def dtype(self) -> torch.dtype:
        return widened(self.reads)

    @property
    def neutral(self) -> float:
        """The value of a tap that is not there."""
        return 0

    @property
    def place_values(self) -> tuple[Number, ...]:
        """What one tap along each axis adds to a label."""
        return dense_strides([window.size for window in self.windows])

    def lead(self, axis: int) -> Number:
        """At stride 1: how far in front of a result its first tap lies."""
        window = self.windows[axis]
        return window.size - 1 - window.before if self.backward else window.before

    @abstractmethod
    def load(self, access: Access) -> State: ...

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        return fields

    def nothing(self, machine: Machine, width: int) -> State:
        """The state of a window before its first tap."""
        return (machine.constant(self.neutral, self.dtype, width),)

    def combine(self, earlier: State, later: State) -> State:
        return (earlier[0] + later[0],)

    def merge(self, one: State, other: State) -> State:
        """Like `combine`, for states whose taps are interleaved."""
        return self.combine(one, other)

    def relabel(self, state: State, shift: Number) -> State:
        return state

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        return state

    def narrowed(self, fields: State) -> State:
        """The fields in the dtypes that they are stored in, unless `store` still computes."""
        dtypes = (torch.uint8 if self.writes == torch.bool else self.writes, self.saved)
        return tuple(value.to(dtype) for value, dtype in zip(fields, dtypes, strict=False) if dtype)

    def store(self, access: Access, fields: State) -> None:
        access.store("target", self.writes, fields[0])
        if self.saved is not None and not self.backward:
            access.store("saved", self.saved, fields[1])


@dataclass(frozen=True)
class JobKernel(Kernel):
    job: Job
    # Whether to fetch a dense source at once: reads that trickle in among writes slow them all.
    preloads: bool = field(default=False, kw_only=True)
    ahead: tuple[int, int] = field(default=(0, 0), kw_only=True)  # for source and target `Access`

    @property
    def name(self) -> str:
        return f"{super().name}_{type(self.job).__name__.lower()}"

    def cost(self) -> int:
        windows = self.job.windows
        return prod(max(w.length, w.count * min(w.size, 4)) for w in windows)

    def begin(self, machine: Machine) -> None:
        job = self.job
        span = dot([extent - 1 for extent in job.source.extents], job.strides) + 1
        reads_saved = job.backward or isinstance(job, Runs)
        for operand, dtype in (
            ("source", job.reads),
            ("saved", job.saved if reads_saved else None),
        ):
            if dtype:
                start = _start(machine, operand, dtype)
                machine.spans(start, span)
                if self.preloads:
                    machine.touch(start, span)


@dataclass(frozen=True)
class Extreme(Job):
    """Max or min. With `saved`, also the label of the first winner, or of the last NaN."""

    greatest: bool = True
    absolute: bool = False

    @property
    def neutral(self) -> float:
        return neutral_of(self.reads, self.greatest)

    def load(self, access: Access) -> State:
        if not self.absolute:
            zeros = any(window.mode == "zeros" for window in self.windows)
            return (access.load("source", self.reads, 0 if zeros else self.neutral),)
        return (where(access.mask, abs(access.load("source", self.reads)), self.neutral),)

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        (value,) = fields
        if self.saved is None:
            return fields
        return value, value.machine.lift(label, self._label_dtype).broadcast(value.width)

    def nothing(self, machine: Machine, width: int) -> State:
        return self.enter(super().nothing(machine, width), (), 0)

    def combine(self, earlier: State, later: State) -> State:
        if self.saved is None:
            return ((maximum if self.greatest else minimum)(earlier[0], later[0]),)
        pair = (later[0], earlier[0]) if self.greatest else (earlier[0], later[0])
        stays = later[0].machine.apply("outlasts", *pair, later[0])
        return where(stays, earlier[0], later[0]), where(stays, earlier[1], later[1])

    def merge(self, one: State, other: State) -> State:
        if self.saved is None:
            return self.combine(one, other)
        in_order = one[1] < other[1]
        earlier = tuple(where(in_order, a, b) for a, b in zip(one, other, strict=True))
        later = tuple(where(in_order, b, a) for a, b in zip(one, other, strict=True))
        return self.combine(earlier, later)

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
        return state[0], label

    @property
    def _label_dtype(self) -> torch.dtype:
        return torch.int64 if self.saved == torch.int64 else torch.int32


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

    def load(self, access: Access) -> State:
        value = power(access.load("source", self.reads), self.exponent)
        return (where(access.mask, value, 0) if self.exponent < 0 else value,)

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        divisors = self.divisors(positions) + [self.divisor] * (not is_one(self.divisor))
        # A reciprocal's rounding error shows in 32 bits (49 * (1 / 49) is not 1) but not in 16.
        mean = self.divide(state[0], divisors, self.writes.itemsize > 2) * self.gain
        root = power(mean, 1 / self.degree)
        return (root,) if self.saved is None else (root, where(mean.equals(0), 0, root / mean))


@dataclass(frozen=True)
class Share(Linear):
    """The backward of `Total`: each input adds up the gradients of the windows that hold it."""

    backward = True

    exponent: float = 1

    def load(self, access: Access) -> State:
        gradient = access.load("source", self.reads)
        return (gradient if self.saved is None else gradient * access.load("saved", self.saved),)

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        return (self.divide(fields[0], [*self.divisors(positions), self.divisor]) * self.gain,)

    def narrowed(self, fields: State) -> State:
        return super().narrowed(fields) if self.exponent == 1 else fields

    def store(self, access: Access, fields: State) -> None:
        (total,) = fields
        if self.exponent != 1:
            slope = power(access.load("input", self.writes), self.exponent - 1)
            total = where(total.equals(0), 0, total * slope)
        super().store(access, (total,))


@dataclass(frozen=True)
class Route(Job):
    """The backward of `Extreme`: each input adds up the gradients of the windows that it won."""

    backward = True

    absolute: bool = False

    def load(self, access: Access) -> State:
        assert self.saved is not None
        winner = access.load("saved", self.saved)
        dtype = torch.promote_types(self.saved, torch.int32)
        return access.load("source", self.reads), winner.to(dtype)

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        gradient, winner = fields
        return (where(winner.equals(label), gradient, 0),)

    def credit(self, total: State, fields: State, label: Number, held: Number = True) -> State:
        """`enter` and `combine` at once, which is one predicated addition."""
        gradient, winner = fields
        return (where(every(winner.equals(label), held), total[0] + gradient, total[0]),)

    def narrowed(self, fields: State) -> State:
        return fields if self.absolute else super().narrowed(fields)

    def store(self, access: Access, fields: State) -> None:
        (total,) = fields
        if self.absolute:
            sign = access.load("input", self.writes)
            total = where(sign > 0, total, where(sign < 0, 0 - total, 0))
        super().store(access, (total,))


@dataclass(frozen=True)
class Fold(Job):
    """The backward of padding: `windows` are borders."""

    backward = True

    def load(self, access: Access) -> State:
        return (access.load("source", self.reads),)


@dataclass(frozen=True)
class Runs(Job):
    """The backward of `Extreme` along one axis at stride 1, at a cost that is free of the size.

    The winner's position never moves back as the window advances, so the outputs that one input
    won form a run, no longer than the window. `windows` trail each output, and fold to the sum of
    the latest run in them; where a run ends, that sum is the winner's gradient. Inputs that won
    nothing are not written.
    """

    axis: int = 0
    before: int = 0  # the padding of the forward window
    lengths: tuple[int, ...] = ()  # of the forward input

    def load(self, access: Access) -> State:
        assert self.saved is not None
        offset = access.load("saved", self.saved).to(access.machine.lane_index)
        return access.load("source", self.reads), where(access.mask, offset, -(1 << 30))

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        gradient, offset = fields
        return gradient, (offset + positions[self.axis]).to(offset.dtype)

    def nothing(self, machine: Machine, width: int) -> State:
        return *super().nothing(machine, width), machine.constant(-1, machine.lane_index, width)

    def combine(self, earlier: State, later: State) -> State:
        winner = maximum(earlier[1], later[1])
        return sum(where(at.equals(winner), g, 0) for g, at in (earlier, later)), winner

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        assert self.saved is not None
        (total, winner), axis, machine = state, self.axis, state[0].machine
        real = every(*map(within, positions, self.source.extents))
        following = positions[axis] + 1
        more = every(real, within(following, self.windows[axis].count))
        at = dot(positions, self.strides) + self.strides[axis]
        offset = machine.pointer("saved", self.saved).gather(at, more).to(machine.lane_index)
        ends = every(real, ~(more & winner.equals(offset + following)))
        inputs = [*positions[:axis], winner - self.before, *positions[axis + 1 :]]
        target = machine.pointer("target", self.writes)
        target.scatter(dot(inputs, dense_strides(self.lengths)), total, ends)
        return ()

    def store(self, access: Access, fields: State) -> None:
        """`leave` has scattered the result."""
