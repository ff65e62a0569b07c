"""Loads and stores that touch only the elements of a mask."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from flashpool.cpu.copies import copy_bytes, copy_masked
from flashpool.cpu.instructions import I32, I64, POINTER, Instructions
from flashpool.trace import Value

CACHE_LINE = 64


class MaskedMemory:
    """Where the host has no masked instruction, a plain one serves if it can, and else a call.

    Left to LLVM, each such access would become a branch per element, in line.
    """

    def __init__(self, instructions: Instructions, allocate: Callable[..., ir.Value]) -> None:
        self.instructions, self.builder = instructions, instructions.builder
        self._allocate = allocate
        self._buffers: dict[str, ir.Value] = {}

    def intrinsic(self, name: str, result: ir.Type, at: int, *arguments: ir.Value) -> ir.Value:
        """A masked intrinsic, with an alignment of one byte as argument number `at`."""
        aligned = (*arguments[:at], I32(1), *arguments[at:])
        return self.instructions.intrinsic(f"masked.{name}", result, *aligned)

    def readable(
        self, address: ir.Value, mask: ir.Value, like: Value, whole: Value | None
    ) -> ir.Value:
        """The address if a plain load may use it, and else that of a copy of the masked elements.

        `whole`: whether the vector lies in its tensor, if that is known.
        """
        builder, buffer, itemsize = self.builder, self._buffer(like.ref.type), like.dtype.itemsize
        outside = builder.not_(self._full(mask) if whole is None else whole.ref)
        before = builder.block
        with builder.if_then(outside, likely=False):
            copy_masked(builder, buffer, address, mask, itemsize)
            copied = builder.block
        result = builder.phi(POINTER)
        result.add_incoming(address, before)
        result.add_incoming(buffer, copied)
        return result

    def gated(self, address: ir.Value, gate: ir.Value, other: ir.Constant) -> ir.Value:
        """The address if the gate is open, and else that of the constant."""
        module, label = self.builder.module, f"constant {other}"
        if label not in module.globals:
            memory = ir.GlobalVariable(module, other.type, label)
            memory.initializer, memory.linkage, memory.global_constant = other, "private", True
            memory.align, memory.type = CACHE_LINE, POINTER
        return self.builder.select(gate, address, module.globals[label])

    def store(self, address: ir.Value, mask: ir.Value, value: Value) -> None:
        """A mask of lanes needs mask registers."""
        if isinstance(mask.type, ir.VectorType):
            self.intrinsic("store", ir.VoidType(), 2, value.ref, address, mask)
            return
        with self.builder.if_then(mask, likely=True):
            self.builder.store(value.ref, address, align=1)

    def store_first(self, address: ir.Value, count: Value, value: Value) -> None:
        """Part of one register. AVX2's masked store would take longer on AMD processors."""
        builder, itemsize = self.builder, value.dtype.itemsize
        whole, some, size = (count >= value.width).ref, (count > 0).ref, (count * itemsize).ref
        with builder.if_else(whole, likely=True) as (full, partial):
            with full:
                builder.store(value.ref, address, align=1)
            with partial, builder.if_then(some):
                builder.store(value.ref, buffer := self._buffer(value.ref.type), align=1)
                copy_bytes(builder, address, buffer, size, value.width * itemsize)

    def stream(
        self, address: ir.Value, mask: ir.Value, value: Value, otherwise: Callable[[], None]
    ) -> None:
        """A store that does not first read what it replaces, if it is whole and aligned."""
        builder, size = self.builder, min(value.width * value.dtype.itemsize, CACHE_LINE)
        excess = builder.and_(builder.ptrtoint(address, I64), I64(size - 1))
        fits = builder.and_(builder.icmp_unsigned("==", excess, I64(0)), self._full(mask))
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                store = builder.store(value.ref, address, align=size)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            with partial:
                otherwise()

    def _full(self, mask: ir.Value) -> ir.Value:
        if not isinstance(mask.type, ir.VectorType):
            return mask
        return self.instructions.intrinsic("vector.reduce.and", mask.type.element, mask)

    def _buffer(self, kind: ir.Type) -> ir.Value:
        if str(kind) not in self._buffers:
            self._buffers[str(kind)] = self._allocate(kind)
        return self._buffers[str(kind)]
