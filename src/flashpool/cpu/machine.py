"""Records a kernel as an LLVM function `void(begin, end, arguments)` over a range of work items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir

from flashpool.cpu import narrow
from flashpool.cpu.host import Host
from flashpool.cpu.instructions import I64, POINTER, Instructions, type_of
from flashpool.cpu.masked import CACHE_LINE
from flashpool.cpu.memory import MemoryMachine
from flashpool.kernels.base import OPERANDS
from flashpool.trace import Number, Pointer, Value, Variable, is_one, minimum, unravel, where


class LlvmMachine(MemoryMachine):
    """`arguments` points to the operands' addresses and then the parameters, 64 bits each."""

    index = torch.int64

    def __init__(self, host: Host, wide: bool) -> None:
        self.module = ir.Module()
        self.module.triple = host.triple
        signature = ir.FunctionType(ir.VoidType(), [I64, I64, POINTER])
        self._function = ir.Function(self.module, signature, "kernel")
        self._function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        builder = ir.IRBuilder(self._function.append_basic_block())
        super().__init__(wide, Instructions(builder, host), self._allocate)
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

    def added(self, total: Value, term: Number, condition: Number) -> Value:
        if self._host.has_mask_registers:
            return super().added(total, term, condition)
        return total + where(condition, term, 0)  # an AND, which costs less than a blend

    def exactly(self, value: Value, dtype: torch.dtype) -> Value:
        return narrow.cut_to_bfloat16(value).view(dtype) if dtype == torch.bfloat16 else value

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
                yield [*map(self.opaque, outer), self.opaque(column)]

    def loops(self, extents: Sequence[Number]) -> Iterator[list[Number]]:
        """Nested loops over a whole grid."""
        if not extents:
            yield []
            return
        for first in [0] if is_one(extents[0]) else self.range(0, extents[0]):
            hidden = self.opaque(first)
            yield from ([hidden, *rest] for rest in self.loops(extents[1:]))

    def opaque(self, counter: Number) -> Number:
        """Hidden from LLVM, whose strength reduction can spend a second on a tile's addresses."""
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

    def lanes(self, dtype: torch.dtype) -> int:
        return self._host.lanes(dtype)

    def halves(self, value: Value) -> tuple[Value, Value]:
        low, high = self._slices(value, value.width // 2)
        return low, high

    def declare(self, initial: Value) -> Value:
        cell = Value(self, self._allocate(initial.ref.type), initial.dtype, initial.width)
        self.write(cell, initial)
        return cell

    def read(self, cell: Value) -> Value:
        loaded = self._builder.load(cell.ref, typ=type_of(cell.dtype, cell.width), align=1)
        return Value(self, loaded, cell.dtype, cell.width)

    def write(self, cell: Value, value: Value) -> None:
        self.store(cell, value, True)

    def _argument(self, number: int, kind: ir.Type) -> ir.Value:
        address = self._entry.gep(self._function.args[2], [I64(number)], source_etype=I64)
        return self._entry.load(address, typ=kind)

    def _allocate(self, kind: ir.Type, count: int | None = None) -> ir.Value:
        memory = self._entry.alloca(kind, count)
        memory.align, memory.type = CACHE_LINE, POINTER
        return memory
