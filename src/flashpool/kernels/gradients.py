"""The backward jobs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from flashpool.kernels.access import Access
from flashpool.kernels.jobs import Job
from flashpool.kernels.powers import power
from flashpool.kernels.reductions import Linear, Total
from flashpool.layout import dense_strides
from flashpool.trace import (
    Machine,
    Number,
    State,
    Value,
    dot,
    every,
    maximum,
    where,
    within,
)


@dataclass(frozen=True)
class Share(Linear):
    """The backward of `Total`: each input adds up the gradients of the windows that hold it."""

    backward = reads_saved = True

    exponent: float = 1

    @property
    def reads_input(self) -> bool:
        return self.exponent != 1

    def load(self, access: Access) -> State:
        gradient = access.load("source", self.reads)
        return (gradient if self.saved is None else gradient * access.load("saved", self.saved),)

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        return (self.divide(fields[0], [*self.divisors(positions), self.divisor]) * self.gain,)

    def store(self, access: Access, fields: State) -> None:
        (total,) = fields
        if self.exponent != 1:
            slope = power(access.load("input", self.writes), self.exponent - 1)
            total = where(total.equals(0), 0, total * slope)
        super().store(access, (total,))


@dataclass(frozen=True)
class Renorm(Share):
    """For a norm that saved nothing. Only a tile can do it, as its patch holds whole windows."""

    @property
    def reads_input(self) -> bool:
        return True

    def norm(self) -> Total:
        """The forward job, on the forward's input."""
        shared = self.windows, tuple(self.target.strides), self.writes, self.reads, self.dtype
        return Total(*shared, self.divisor, self.gain, self.exponent, self.exponent, "input")


@dataclass(frozen=True)
class ShareAtEnds(Share):
    """Along one axis at stride 1, whose padding copies the edge and is shorter than the axis."""

    def at_end(self, positions: Sequence[Number]) -> Number:
        axis, window = self.first_pooled()
        return positions[axis].equals(0) | positions[axis].equals(window.length - 1)


@dataclass(frozen=True)
class Reflected(ShareAtEnds):
    """A centred window is its own adjoint, but that the two ends, having no copy, weigh half."""

    reads_padding = True

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        (gradient,) = super().enter(fields, positions, label)
        return (self._weighted(gradient, positions, 2),)

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        return (self._weighted(state[0], positions, 0.5),)

    def _weighted(self, value: Value, positions: Sequence[Number], at_ends: float) -> Value:
        return value * where(self.at_end(positions), value.machine.lift(at_ends, self.dtype), 1)


@dataclass(frozen=True)
class Replicated(ShareAtEnds):
    """The ends get a second sum, which counts a gradient once more for each pad in its window."""

    def nothing(self, machine: Machine, width: int) -> State:
        return super().nothing(machine, width) * 2

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        (gradient,), (axis, window) = super().enter(fields, positions, label), self.first_pooled()
        output = positions[axis]
        pads = maximum(window.before - output, output - (window.count - 1 - window.after))
        return gradient, gradient * (maximum(pads, 0) + 1)

    def combine(self, earlier: State, later: State) -> State:
        return earlier[0] + later[0], earlier[1] + later[1]

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        return (where(self.at_end(positions), state[1], state[0]),)


@dataclass(frozen=True)
class Route(Job):
    """The backward of `Extreme`: each input adds up the gradients of the windows that it won."""

    backward = reads_saved = True

    absolute: bool = False

    @property
    def reads_input(self) -> bool:
        return self.absolute

    def load(self, access: Access) -> State:
        assert self.saved is not None
        winner = access.load("saved", self.saved, None)  # where it is not there, nor is a gradient
        dtype = torch.promote_types(self.saved, torch.int32)
        return access.load("source", self.reads), winner.to(dtype)

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        gradient, winner = fields
        return (where(winner.equals(label), gradient, 0),)

    def credit(self, total: State, fields: State, label: Number, held: Number = True) -> State:
        """`enter` and `combine` at once."""
        gradient, winner = fields
        return (winner.machine.added(total[0], gradient, every(winner.equals(label), held)),)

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

    reads_saved = True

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
        one, other = (where(at.equals(winner), total, 0) for total, at in (earlier, later))
        return one + other, winner

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        assert self.saved is not None
        (total, winner), axis, machine = state, self.axis, state[0].machine
        real = every(*map(within, positions, self.source.extents))
        following = positions[axis] + 1
        more = every(real, within(following, self.windows[axis].count))
        first = [
            *positions[:-1],
            positions[-1].phase(0, total.width) if total.width > 1 else positions[-1],
        ]
        saved = machine.pointer("saved", self.saved) + (
            dot(first, self.strides) + self.strides[axis]
        )
        offset = saved.load_unaligned(total.width, more).to(machine.lane_index)
        ends = every(real, ~(more & winner.equals(offset + following)))
        inputs = [*positions[:axis], winner - self.before, *positions[axis + 1 :]]
        ends &= within(inputs[axis], self.lengths[axis])  # zeros in the padding may win
        target = machine.pointer("target", self.writes)
        target.scatter(dot(inputs, dense_strides(self.lengths)), total, ends)
        return ()

    def store(self, access: Access, fields: State) -> None:
        """`leave` has scattered the result."""
