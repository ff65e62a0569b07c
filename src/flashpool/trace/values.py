"""Values, pointers and variables, and the arithmetic that they share with plain numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from flashpool.trace.machine import Machine

# A Python number while planning and a `Value` while tracing; most code serves both.
type Number = Any
type State = tuple[Value, ...]
type Formula = Callable[[Sequence[int]], int]  # from a kernel's run-time integers


def _operator(op: str, neutral: int | None = None, swapped: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Number) -> Value:
        if neutral is not None and not isinstance(other, Value) and other == neutral:
            return self
        return self.machine.apply(op, *((other, self) if swapped else (self, other)))

    return apply


@dataclass(eq=False, slots=True)
class Value:
    """`width` numbers of one dtype in a thread's registers."""

    machine: Machine
    ref: Any
    dtype: torch.dtype
    width: int = 1

    __add__ = __radd__ = _operator("add", 0)
    __mul__ = __rmul__ = _operator("mul", 1)
    __sub__, __rsub__ = _operator("sub", 0), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("div", 1), _operator("div", swapped=True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shl", 0), _operator("shr", 0)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    equals = _operator("eq")
    differs = _operator("ne")

    def __floordiv__(self, divisor: Number) -> Value:
        """Division of a value that is not negative: machines truncate where Python floors."""
        if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
            return self >> divisor.bit_length() - 1
        return self.machine.quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Value:
        return self.machine.apply("floordiv", dividend, self)

    def __divmod__(self, divisor: Number) -> tuple[Value, Value]:
        quotient = self // divisor
        return quotient, self - quotient * divisor

    def __invert__(self) -> Value:
        return self.machine.apply("not", self)

    def __abs__(self) -> Value:
        return self.machine.apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value: use where()")

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.machine.node("cast", dtype, self.width, self)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits as another dtype."""
        return self.machine.node("view", dtype, self.width, self)

    def broadcast(self, width: int) -> Value:
        return self if width == self.width else self.machine.node("splat", self.dtype, width, self)

    def isnan(self) -> Value:
        return self.differs(self)

    def reversed(self) -> Value:
        picks = range(self.width)[::-1]
        return self.machine.node("shuffle", self.dtype, self.width, self, self, picks)

    def permuted(self, places: Value) -> Value:
        """In each lane, the element that this lane of `places` names."""
        if self.width == 1:
            return self
        return self.machine.node("permute", self.dtype, self.width, self, places.to(torch.int32))

    def phase(self, index: int, period: int) -> Value:
        """Elements `index`, `index + period`, and so on."""
        if period == 1:
            return self
        if period > 2 and period % 2 == 0:  # halving shares its shuffles between the phases
            return self.phase(index % 2, 2).phase(index // 2, period // 2)
        return self.machine.node("phase", self.dtype, self.width // period, self, index, period)


def weave(phases: Sequence[Value]) -> Value:
    """The inverse of `Value.phase`."""
    first = phases[0]
    if len(phases) == 1:
        return first
    if len(phases) > 2 and len(phases) % 2 == 0:
        return weave([weave(phases[::2]), weave(phases[1::2])])
    return first.machine.node("weave", first.dtype, first.width * len(phases), *phases)


def _either(op: str, plain: Callable[..., Number]) -> Callable[..., Number]:
    def apply(*operands: Number) -> Number:
        for operand in operands:
            if isinstance(operand, Value):
                return operand.machine.apply(op, *operands)
        return plain(*operands)

    return apply


maximum = _either("max", max)  # NaN wins
minimum = _either("min", min)
within = _either("within", lambda position, extent: 0 <= position < extent)


def where(condition: Number, one: Number, other: Number) -> Number:
    if not isinstance(condition, Value):
        return one if condition else other
    machine = condition.machine
    one, other = machine.unify((one, other), condition.width)
    return machine.node("select", one.dtype, one.width, condition, one, other)


def chosen(condition: Number, state: State, other: State) -> State:
    """`where`, for each field."""
    return tuple(where(condition, a, b) for a, b in zip(state, other, strict=True))


def every(*conditions: Number) -> Number:
    """The conjunction of conditions, of which those known while tracing cost nothing."""
    if any(condition is False for condition in conditions):
        return False
    traced = [condition for condition in conditions if condition is not True]
    return reduce(Value.__and__, traced) if traced else True


def ceil_div(dividend: Number, divisor: Number) -> Number:
    return (dividend + (divisor - 1)) // divisor


def stepping_back(number: Number, size: Number, total: Number) -> Number:
    """Where a piece of this size starts, if the last overlaps its neighbour to end with `total`."""
    return minimum(number * size, total - size)


def ceil_power(number: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << (number - 1).bit_length()


def floor_power(number: int) -> int:
    """The greatest power of two that is no larger."""
    return 1 << number.bit_length() - 1


def unravel(flat: Number, extents: Sequence[Number]) -> list[Number]:
    """Row-major coordinates. The first takes what is left, so it may pass its extent."""
    coordinates: list[Number] = [0] * len(extents)
    moving = [axis for axis, extent in enumerate(extents) if not is_one(extent)] or [0]
    for axis in reversed(moving[1:]):
        flat, coordinates[axis] = divmod(flat, extents[axis])
    coordinates[moving[0]] = flat
    return coordinates


def dot(coordinates: Sequence[Number], strides: Sequence[Number]) -> Number:
    """The last axes are added first, so that planes share their partial sums."""
    pairs = [*zip(coordinates, strides, strict=True)][::-1]
    return sum(at * stride for at, stride in pairs if isinstance(at, Value) or at)


def is_one(number: Number) -> bool:
    """Whether this is 1 in every run of the kernel."""
    return type(number) is int and number == 1


@dataclass(frozen=True)
class Pointer:
    """An element of a tensor or of scratch memory."""

    address: Value  # its dtype is that of the elements

    def __add__(self, offset: Number) -> Pointer:
        if not isinstance(offset, Value) and offset == 0:
            return self
        machine = self.address.machine
        offset = machine.lift(offset, machine.index)
        return Pointer(machine.node("offset", self.address.dtype, 1, self.address, offset))

    def load(self, width: int, mask: Number = True, fill: float | None = 0) -> Value:
        """`fill` is for the lanes outside the mask; None if any value will do."""
        machine, dtype = self.address.machine, self.address.dtype
        other = machine.constant(fill or 0, dtype).broadcast(width)
        load = machine.peek if fill is None else machine.load
        return other if mask is False else load(self.address, mask, other)

    def store(self, value: Value, mask: Number = True) -> None:
        """A mask of more than one element must select a prefix."""
        self.address.machine.store(self.address, value.to(self.address.dtype), mask)

    def load_unaligned(self, width: int, mask: Number) -> Value:
        """A mask may select any elements, and the address need not be a multiple of the width."""
        machine = self.address.machine
        return (
            self.gather(machine.ramp(0, width), mask)
            if machine.needs_alignment
            else self.load(width, mask)
        )

    def load_backwards(self, width: int, mask: Value) -> Value:
        """Like `load_unaligned`, for this element and those in front of it."""
        machine = self.address.machine
        if machine.needs_alignment or width == 1:
            return self.gather(machine.ramp(0, width, -1), mask)
        return (self + (1 - width)).load(width, mask.reversed()).reversed()

    def gather(self, offsets: Number, mask: Number = True) -> Value:
        machine = self.address.machine
        offsets = machine.lift(offsets, machine.index)
        if offsets.width == 1 and (mask is True or mask.width == 1):
            return (self + offsets).load(1, mask)
        return machine.gather(self, *machine.spread_out(offsets, mask))

    def scatter(self, offsets: Value, value: Value, mask: Number) -> None:
        machine = self.address.machine
        machine.scatter(self, *machine.spread_out(offsets, value.to(self.address.dtype), mask))


class Variable:
    """State that a traced loop carries from one trip to the next."""

    def __init__(self, initial: State) -> None:
        self.machine = initial[0].machine
        self.cells = [self.machine.declare(value) for value in initial]

    def get(self) -> State:
        return tuple(self.machine.read(cell) for cell in self.cells)

    def set(self, state: State) -> None:
        for cell, value in zip(self.cells, state, strict=True):
            self.machine.write(cell, value.to(cell.dtype).broadcast(cell.width))
