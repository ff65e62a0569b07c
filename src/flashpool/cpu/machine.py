"""Records a kernel as an LLVM function `void(begin, end, arguments)` over a range of work items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from flashpool.cpu.host import Host
from flashpool.cpu.instructions import I32, I64, POINTER, Instructions, type_of
from flashpool.cpu.masked import CACHE_LINE, MaskedMemory
from flashpool.kernels.base import OPERANDS
from flashpool.trace import (
    Machine,
    Number,
    Pointer,
    Value,
    Variable,
    every,
    is_one,
    maximum,
    minimum,
    unravel,
    where,
    within,
)


class LlvmMachine(Machine):
    """`arguments` points to the operands' addresses and then the parameters, 64 bits each."""

    index = torch.int64

    def __init__(self, host: Host, wide: bool) -> None:
        super().__init__(wide)
        self._host, self.module = host, ir.Module()
        self.module.triple = host.triple
        signature = ir.FunctionType(ir.VoidType(), [I64, I64, POINTER])
        self._function = ir.Function(self.module, signature, "kernel")
        self._function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self._instructions = Instructions(self._builder, host)
        self._memory = MaskedMemory(self._instructions, self._allocate)
        self._places: dict[Value, tuple[Number, ...]] = {}  # a tensor's span, and steps into it
        self._gates: dict[Value, tuple[Value, Number]] = {}  # a mask's scalar factor, and the rest
        self._ends: dict[Value, tuple[Number, Number]] = {}  # what `inside` made a mask of
        self._streamed: set[Value] = set()  # addresses whose stores bypass the caches
        self._redirected: dict[str, Pointer] = {}
        self._operands = {name: self._argument(i, POINTER) for i, name in enumerate(OPERANDS)}

    def finish(self) -> str:
        self._entry.branch(self._function.blocks[1])
        if self._streamed:
            self._builder.fence("seq_cst")
        self._builder.ret_void()
        return str(self.module)

    def emit(self, op: str, dtype: torch.dtype, width: int, *operands: Any) -> ir.Value:
        if op == "pointer":
            return self._operands[operands[0]]
        return self._instructions.emit(op, dtype, width, *operands)

    def emit_parameter(self, number: int) -> ir.Value:
        return self._argument(len(OPERANDS) + number, I64)

    def pointer(self, name: str, dtype: torch.dtype) -> Pointer:
        return self._redirected.get(name) or Pointer(self.node("pointer", dtype, 1, name))

    @contextmanager
    def redirected(self, operands: dict[str, Pointer]) -> Iterator[None]:
        """What is traced within finds these operands elsewhere."""
        self._redirected = operands
        yield
        self._redirected = {}

    def node(self, op: str, dtype: torch.dtype, width: int, *operands: Any) -> Value:
        value = super().node(op, dtype, width, *operands)
        if op == "offset" and operands[0] in self._places:
            self._places[value] = *self._places[operands[0]], operands[1]
        if op == "offset" and operands[0] in self._streamed:
            self._streamed.add(value)
        return value

    def apply(self, op: str, *operands: Number) -> Value:
        value = super().apply(op, *operands)
        if op == "and" and value.dtype == torch.bool and operands[0].width < value.width:
            self._gates[value] = operands[0], operands[1]
        return value

    def added(self, total: Value, term: Number, condition: Number) -> Value:
        if self._host.has_mask_registers:
            return super().added(total, term, condition)
        return total + where(condition, term, 0)  # an AND, which costs less than a blend

    def bypass_caches(self, base: Pointer) -> None:
        self._streamed.add(base.address)

    def spans(self, base: Pointer, count: Number) -> None:
        self._places[base.address] = (count,)

    def scratch(self, dtype: torch.dtype, count: int) -> Pointer:
        """Memory on this thread's stack."""
        return Pointer(Value(self, self._allocate(type_of(dtype), count), dtype))

    def grid(self, extents: Sequence[Number]) -> Iterator[list[Number]]:
        begin, end = (Value(self, bound, self.index) for bound in self._function.args[:2])
        row = extents[-1]
        for number in self.range(begin // row, (end - 1) // row + 1):
            outer = unravel(number, extents[:-1]) if extents[:-1] else []
            first = number * row
            for column in self.range(begin - minimum(begin, first), minimum(end - first, row)):
                yield [*map(self._opaque, outer), self._opaque(column)]

    def loops(self, extents: Sequence[Number]) -> Iterator[list[Number]]:
        """Nested loops over a whole grid."""
        if not extents:
            yield []
            return
        for first in [0] if is_one(extents[0]) else self.range(0, extents[0]):
            hidden = self._opaque(first)
            yield from ([hidden, *rest] for rest in self.loops(extents[1:]))

    def _opaque(self, counter: Number) -> Number:
        """Hidden from LLVM's strength reduction, which can spend a second on a tile's addresses."""
        if not isinstance(counter, Value):
            return counter
        hidden = self._builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [counter.ref], False)
        hidden.attributes.add("readnone")
        return Value(self, hidden, self.index)

    def range(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        builder, counter = self._builder, Variable((self.lift(start, self.index),))
        test, body, after = (self._function.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        with self.scope():
            (trip,) = counter.get()
            builder.cbranch((trip < stop).ref, body, after)
            builder.position_at_end(body)
            yield trip
            counter.set((trip + step,))
        builder.branch(test)
        builder.position_at_end(after)

    def upto(self, count: Number, most: Number) -> Iterator[tuple[Number, Number]]:
        for trip in self.range(0, count):
            yield trip, True

    def inside(self, first: Number, width: int, extent: Number) -> Number:
        mask = within(self.ramp(first, width), extent)
        self._ends.setdefault(mask, (first, extent))
        return mask

    def halves(self, value: Value) -> tuple[Value, Value]:
        low, high = self._slices(value, value.width // 2)
        return low, high

    def load(self, address: Value, mask: Number, other: Value, fills: bool = True) -> Value:
        if mask is not True and (pieces := self._pieces(address, mask, other)):
            loaded = [self.load(at, wanted, part, fills) for at, wanted, part in pieces]
            return self.node("shuffle", other.dtype, other.width, *loaded, range(other.width))
        at, kind, width = address.ref, other.ref.type, other.width
        gate, lanes = self._factors(mask, width)
        plain = lanes is True or not self._host.masks_memory(other.dtype.itemsize)
        if plain and lanes is not True:
            at = self._memory.readable(at, mask.ref, other, self._is_whole(address, width))
        if gate is not True:
            at = self._memory.gated(at, gate.ref, other.ref)
        if not plain:
            loaded = self._memory.intrinsic("load", kind, 1, at, lanes.ref, other.ref)
            return Value(self, loaded, other.dtype, width)
        value = Value(self, self._builder.load(at, typ=kind, align=1), other.dtype, width)
        return where(lanes, value, other) if fills else value

    def peek(self, address: Value, mask: Number, other: Value) -> Value:
        return self.load(address, mask, other, fills=False)

    def store(self, address: Value, value: Value, mask: Number) -> None:
        size = value.width * value.dtype.itemsize
        if address in self._streamed and size >= CACHE_LINE // 2 and size.bit_count() == 1:
            wanted = self.constant(1, torch.bool) if mask is True else mask
            with self.scope():
                otherwise = partial(self._store, address, value, mask)
                self._memory.stream(address.ref, wanted.ref, value, otherwise)
        else:
            self._store(address, value, mask)

    def _store(self, address: Value, value: Value, mask: Number) -> None:
        if mask is True:
            self._builder.store(value.ref, address.ref, align=1)
        elif mask.width > 1 and not self._host.has_mask_registers:
            gate, lanes = self._factors(mask, value.width)
            first, extent = self._ends[lanes]
            count = where(gate, self.lift(extent - first, self.index), 0)
            self._store_first(address, value, count)
        elif pieces := self._pieces(address, mask, value):
            for at, wanted, part in pieces:
                self.store(at, part, wanted)
        else:
            self._memory.store(address.ref, mask.ref, value)

    def _store_first(self, address: Value, value: Value, count: Value) -> None:
        width = min(value.width & -value.width, self._host.vector_bytes // value.dtype.itemsize)
        for number, part in enumerate(self._slices(value, width)):
            at = (Pointer(address) + number * width).address
            self._memory.store_first(at.ref, count - number * width, part)

    def guard(self, offset: Number, mask: Number) -> Number:
        # A masked access to an unmapped page does not fault, but takes hundreds of cycles.
        return offset if mask is True else where(mask, self.lift(offset, self.index), 0)

    def prefetch(self, first: Pointer, count: int) -> None:
        for_reading, locality, data = I32(0), I32(3), I32(1)
        for step in range(0, count, CACHE_LINE // first.address.dtype.itemsize):
            arguments = (first + step).address.ref, for_reading, locality, data
            self._instructions.intrinsic("prefetch", ir.VoidType(), *arguments)

    def gather(self, base: Pointer, offsets: Value, mask: Value) -> Value:
        other = self.constant(0, base.address.dtype, offsets.width)
        arguments = self._addresses(base, offsets), mask.ref, other.ref
        loaded = self._memory.intrinsic("gather", other.ref.type, 1, *arguments)
        return Value(self, loaded, other.dtype, other.width)

    def scatter(self, base: Pointer, offsets: Value, value: Value, mask: Value) -> None:
        arguments = value.ref, self._addresses(base, offsets), mask.ref
        # It takes as long with an empty mask, which most are.
        with self._builder.if_then(
            self._instructions.intrinsic("vector.reduce.or", mask.ref.type.element, mask.ref)
        ):
            self._memory.intrinsic("scatter", ir.VoidType(), 2, *arguments)

    def declare(self, initial: Value) -> Value:
        cell = Value(self, self._allocate(initial.ref.type), initial.dtype, initial.width)
        self.write(cell, initial)
        return cell

    def read(self, cell: Value) -> Value:
        loaded = self._builder.load(cell.ref, typ=type_of(cell.dtype, cell.width), align=1)
        return Value(self, loaded, cell.dtype, cell.width)

    def write(self, cell: Value, value: Value) -> None:
        self.store(cell, value, True)

    def _slices(self, value: Value, width: int) -> list[Value]:
        firsts = range(0, value.width, width)
        return [self.node("slice", value.dtype, width, value, first) for first in firsts]

    def _pieces(self, address: Value, mask: Value, value: Value) -> list[tuple[Value, ...]]:
        """An access in powers of two, if it is not one: LLVM would pad its mask bit by bit."""
        if (width := value.width & -value.width) == value.width:
            return []
        firsts = range(0, value.width, width)
        addresses = [(Pointer(address) + at).address for at in firsts]
        gate, lanes = self._factors(mask, value.width)
        if mask.width == 1:
            masks = [mask] * len(addresses)
        elif self._host.has_mask_registers or lanes not in self._ends:
            masks = self._slices(mask, width)
        else:
            first, extent = self._ends[lanes]
            masks = [every(gate, self.inside(first + at, width, extent)) for at in firsts]
        return [*zip(addresses, masks, self._slices(value, width), strict=True)]

    def _factors(self, mask: Number, width: int) -> tuple[Number, Number]:
        """A load's mask as a gate for its address and a mask of its lanes; either may be `True`.

        Without mask registers, a mask for each row of a tile would crowd out its values.
        """
        if mask is True:
            return True, True
        if width == 1 or not self._host.has_mask_registers:
            return (mask, True) if mask.width == 1 else self._gates.get(mask, (True, mask))
        if mask.width == 1:  # no broadcast: LLVM 22 sets too many bits in that, below 16 bytes
            return True, self.node("iota", torch.int32, width) < where(mask, width, 0)
        return True, mask

    def _is_whole(self, address: Value, width: int) -> Value | None:
        if address not in self._places:
            return None
        span, *steps = self._places[address]
        return within(self.lift(sum(steps), self.index), maximum(span - (width - 1), 0))

    def _addresses(self, base: Pointer, offsets: Value) -> ir.Value:
        addresses = self._instructions.emit("offset", base.address.dtype, 1, base.address, offsets)
        addresses.type = ir.VectorType(POINTER, offsets.width)  # llvmlite assumes a scalar
        return addresses

    def _argument(self, number: int, kind: ir.Type) -> ir.Value:
        address = self._entry.gep(self._function.args[2], [I64(number)], source_etype=I64)
        return self._entry.load(address, typ=kind)

    def _allocate(self, kind: ir.Type, count: int | None = None) -> ir.Value:
        memory = self._entry.alloca(kind, count)
        memory.align, memory.type = CACHE_LINE, POINTER
        return memory
