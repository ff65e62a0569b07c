"""The small vector language that kernels are written in.

A kernel is ordinary Python, run once with `Value`s in place of numbers. Python's own loops, lists
and caches unroll; what is done to a `Value` is recorded by a `Machine`, as Triton for a GPU or as
LLVM IR for a CPU. Plain numbers mix freely with values, so the same window arithmetic serves the
planner and the kernels.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import torch

# A Python number while planning and a `Value` while tracing; most code serves both.
Number: TypeAlias = Any
State: TypeAlias = "tuple[Value, ...]"
Formula: TypeAlias = Callable[[Sequence[int]], int]  # from a kernel's run-time integers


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


def where(condition: Number, chosen: Number, other: Number) -> Number:
    if not isinstance(condition, Value):
        return chosen if condition else other
    machine = condition.machine
    chosen, other = machine.unify((chosen, other), condition.width)
    return machine.node("select", chosen.dtype, chosen.width, condition, chosen, other)


def every(*conditions: Number) -> Number:
    """The conjunction of conditions, of which those known while tracing cost nothing."""
    if any(condition is False for condition in conditions):
        return False
    traced = [condition for condition in conditions if condition is not True]
    return reduce(Value.__and__, traced) if traced else True


def ceil_div(dividend: Number, divisor: Number) -> Number:
    return (dividend + (divisor - 1)) // divisor


def ceil_power(number: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << (number - 1).bit_length()


def unravel(flat: Number, extents: Sequence[Number]) -> list[Number]:
    """Row-major coordinates. The first takes what is left, so it may pass its extent."""
    coordinates: list[Number] = [0] * len(extents)
    moving = [axis for axis, extent in enumerate(extents) if not is_one(extent)] or [0]
    for axis in reversed(moving[1:]):
        flat, coordinates[axis] = divmod(flat, extents[axis])
    coordinates[moving[0]] = flat
    return coordinates


def dot(coordinates: Sequence[Number], strides: Sequence[Number]) -> Number:
    pairs = zip(coordinates, strides, strict=True)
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

    def load(self, width: int, mask: Number = True, fill: float = 0) -> Value:
        machine, dtype = self.address.machine, self.address.dtype
        other = machine.constant(fill, dtype).broadcast(width)
        return other if mask is False else machine.load(self.address, mask, other)

    def store(self, value: Value, mask: Number = True) -> None:
        """A mask of more than one element must select a prefix."""
        self.address.machine.store(self.address, value.to(self.address.dtype), mask)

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


class Machine(ABC):
    """Records one kernel. Subclasses spell each operation; this class types and shares them."""

    COMPARISONS = frozenset({"lt", "le", "eq", "ne", "within", "outlasts"})

    index: torch.dtype  # of addresses and scalar positions
    member: Number = 0  # a thread's place in the group that shares its work item

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self.lane_index = torch.int64 if wide else torch.int32  # of vectors of positions
        self.parameters: list[Formula] = []
        self._formulas: dict[Value, Formula] = {}
        self._nodes: ChainMap[tuple[Any, ...], Value] = ChainMap()

    def node(self, op: str, dtype: torch.dtype, width: int, *operands: Any) -> Value:
        key = (op, dtype, width, *operands)
        if (known := self._nodes.get(key)) is None:
            known = Value(self, self.emit(op, dtype, width, *operands), dtype, width)
            self._nodes[key] = known
        return known

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A loop's body: what it computes is not shared with the code after it."""
        self._nodes = self._nodes.new_child()
        yield
        self._nodes = self._nodes.parents

    def constant(self, number: float, dtype: torch.dtype, width: int = 1) -> Value:
        number = float(number) if dtype.is_floating_point else int(number)
        return self.node("constant", dtype, 1, number).broadcast(width)

    def lift(self, number: Number, dtype: torch.dtype) -> Value:
        return number.to(dtype) if isinstance(number, Value) else self.constant(number, dtype)

    def unify(self, operands: Sequence[Number], width: int = 1) -> list[Value]:
        """As in torch, floats outrank integers, then vectors outrank scalars, then size counts."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        ranked = [((v.dtype.is_floating_point, v.width > 1, v.dtype.itemsize), v) for v in values]
        dtype = max(ranked, key=lambda pair: pair[0])[1].dtype if values else self.lane_index
        width = max([width, *(value.width for value in values)])
        return [self.lift(operand, dtype).broadcast(width) for operand in operands]

    def spread_out(self, *operands: Number) -> list[Value]:
        """Operands of one width, each in its own dtype; `True` stands for a full mask."""
        values = [self.constant(1, torch.bool) if each is True else each for each in operands]
        return [value.broadcast(max(value.width for value in values)) for value in values]

    def apply(self, op: str, *operands: Number) -> Value:
        if op in _ON_HOST and all(type(each) is int or each in self._formulas for each in operands):
            return self._derived(_ON_HOST[op], *operands)
        values = self.unify(operands)
        dtype = torch.bool if op in self.COMPARISONS else values[0].dtype
        return self.node(op, dtype, values[0].width, *values)

    def runtime(self, slot: int) -> Value:
        """The kernel's run-time integer number `slot`."""
        return self._parameter(operator.itemgetter(slot))

    def _parameter(self, formula: Formula) -> Value:
        self.parameters.append(formula)
        value = Value(self, self.emit_parameter(len(self.parameters) - 1), self.index)
        self._formulas[value] = formula
        return value

    def _derived(self, compute: Callable[..., int], *operands: Number) -> Value:
        """What follows from run-time integers alone is worked out once, on the host."""
        key, everywhere = (compute, *operands), self._nodes.maps[-1]
        if key not in everywhere:
            parts = [self._formulas.get(each, each) for each in operands]
            everywhere[key] = self._parameter(
                lambda integers: compute(*(p(integers) if callable(p) else p for p in parts))
            )
        return everywhere[key]

    def quotient(self, dividend: Value, divisor: Number) -> Value:
        """Division by a run-time integer is a multiply and a shift."""
        if self.wide or divisor not in self._formulas or dividend in self._formulas:
            return self.apply("floordiv", dividend, divisor)
        magic, shift = self._derived(_multiplier, divisor), self._derived(_shift, divisor)
        return self.node("mulshift", dividend.dtype, dividend.width, dividend, magic, shift)

    def ramp(self, first: Number, width: int, step: int = 1) -> Number:
        """The positions `first`, `first + step`, ... as a vector."""
        return first if width == 1 else self.node("iota", self.lane_index, width) * step + first

    def halves(self, value: Value) -> tuple[Value, Value]:
        """The elements in two sets of equal size, whichever is cheapest."""
        return value.phase(0, 2), value.phase(1, 2)

    def touch(self, base: Pointer, count: Number) -> None:
        """A hint that all of these elements will be needed, a few at a time."""
        raise NotImplementedError(f"{type(self).__name__} takes no such hint")

    def spans(self, base: Pointer, count: Number) -> None:  # noqa: B027
        """A promise that this many elements from the start of an operand may be read."""

    def guard(self, offset: Number, mask: Number) -> Number:
        """An offset for an access under this scalar mask, which may be far outside its tensor."""
        return offset

    def prefetch(self, first: Pointer, count: int) -> None:
        """A hint that these elements will be needed soon."""
        raise NotImplementedError(f"{type(self).__name__} takes no such hint")

    def exchange(self, value: Value, bit: int) -> Value:
        """The value held by the member of the group whose number differs in `bit`."""
        raise NotImplementedError(f"{type(self).__name__} has no groups of threads")

    @abstractmethod
    def grid(self, extents: Sequence[Number]) -> Iterator[list[Number]]:
        """The coordinates of each work item that falls to this thread."""

    @abstractmethod
    def range(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        """A loop that is not unrolled. All threads must agree on its bounds."""

    @abstractmethod
    def upto(self, count: Number, most: Number) -> Iterator[tuple[Number, Number]]:
        """A loop whose `count` differs by thread but is at most `most`, if that is not None.

        It yields each trip's number, and whether this thread wants it.
        """

    @abstractmethod
    def inside(self, first: Number, width: int, extent: Number) -> Number:
        """The mask that keeps an access of `width` elements from `first` within `[0, extent)`."""

    @abstractmethod
    def pointer(self, name: str, dtype: torch.dtype) -> Pointer:
        """The start of the tensor that is passed to the kernel under this name."""

    @abstractmethod
    def emit(self, op: str, dtype: torch.dtype, width: int, *operands: Any) -> Any: ...

    @abstractmethod
    def emit_parameter(self, number: int) -> Any: ...

    @abstractmethod
    def load(self, address: Value, mask: Number, other: Value) -> Value: ...

    @abstractmethod
    def store(self, address: Value, value: Value, mask: Number) -> None: ...

    @abstractmethod
    def gather(self, base: Pointer, offsets: Value, mask: Value) -> Value: ...

    @abstractmethod
    def scatter(self, base: Pointer, offsets: Value, value: Value, mask: Value) -> None: ...

    @abstractmethod
    def declare(self, initial: Value) -> Value: ...

    @abstractmethod
    def read(self, cell: Value) -> Value: ...

    @abstractmethod
    def write(self, cell: Value, value: Value) -> None: ...


def _shift(divisor: int) -> int:
    return (divisor - 1).bit_length()


def _multiplier(divisor: int) -> int:
    """`n // divisor == (2 * n * multiplier >> 32) >> shift` for `0 <= n < 2**31`."""
    return (1 << 31 + _shift(divisor)) // divisor + 1


_ON_HOST: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "shr": operator.rshift,
    "max": max,
    "min": min,
}


def evaluate(formulas: Sequence[Formula], integers: Sequence[int], bits: int) -> list[int]:
    """A kernel's parameters, wrapped as its own arithmetic would have wrapped them."""
    half = 1 << bits - 1
    return [(formula(integers) + half) % (2 * half) - half for formula in formulas]
