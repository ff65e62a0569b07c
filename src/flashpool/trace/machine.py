"""What every back end's recorder does alike, and what each must spell for itself."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from flashpool.trace.values import Formula, Number, Pointer, Value, where


class Machine(ABC):
    """Records one kernel. Subclasses spell each operation; this class types and shares them."""

    COMPARISONS = frozenset({"lt", "le", "eq", "ne", "within", "outlasts"})

    index: torch.dtype  # of addresses and scalar positions
    needs_alignment = False  # of a vector's address, to its width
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

    def lanes(self, dtype: torch.dtype) -> int:
        """Elements in one register."""
        return 1

    def halves(self, value: Value) -> tuple[Value, Value]:
        """The elements in two sets of equal size, whichever is cheapest."""
        return value.phase(0, 2), value.phase(1, 2)

    def added(self, total: Value, term: Number, condition: Number) -> Value:
        """The total, plus the term where the condition holds: one predicated addition."""
        return where(condition, total + term, total)

    def contest(self, old: Value, new: Value, greatest: bool) -> tuple[Value, Value]:
        """The greater or the lesser, and whether that is `old`. It takes ties; a NaN takes all."""
        stays = self.apply("outlasts", *((new, old) if greatest else (old, new)), new)
        return where(stays, old, new), stays

    def exactly(self, value: Value, dtype: torch.dtype) -> Value:
        """What to store as `dtype` for a value that needs no rounding."""
        return value

    def peek(self, address: Value, mask: Number, other: Value) -> Value:
        """A load that may leave anything in the lanes outside the mask."""
        return self.load(address, mask, other)

    def touch(self, base: Pointer, count: Number) -> None:
        """A hint that all of these elements will be needed, a few at a time."""
        raise NotImplementedError(f"{type(self).__name__} takes no such hint")

    def bypass_caches(self, base: Pointer) -> None:
        """A hint that this operand is written in whole cache lines, and is too large to keep."""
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
