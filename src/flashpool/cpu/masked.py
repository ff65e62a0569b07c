"""Loads and stores that touch only the elements of a mask."""

from __future__ import annotations

from llvmlite import ir

from flashpool.cpu.instructions import I32, I64, Instructions
from flashpool.trace import Value

CACHE_LINE = 64


class MaskedMemory:
    """Where the host has no masked instruction, a plain one serves if it can, and else a call.

    Left to LLVM, each such access would become a branch per element, in line.
    """

    def __init__(self, instructions: Instructions) -> None:
        self.instructions, self.builder = instructions, instructions.builder

    def intrinsic(self, name: str, result: ir.Type, at: int, *arguments: ir.Value) -> ir.Value:
        """A masked intrinsic, with an alignment of one byte as argument number `at`."""
        aligned = (*arguments[:at], I32(1), *arguments[at:])
        return self.instructions.intrinsic(f"masked.{name}", result, *aligned)

    def load(
        self, address: ir.Value, mask: ir.Value, other: Value, readable: Value | None
    ) -> ir.Value:
        """`readable`: whether the whole vector lies in the tensor, if that is known."""
        builder, kind = self.builder, other.ref.type
        if other.width > 1 and self.instructions.host.masks_memory(other.dtype.itemsize):
            return self.intrinsic("load", kind, 1, address, mask, other.ref)
        condition = readable.ref if readable is not None else self._full(mask)
        with builder.if_else(condition, likely=True) as (whole, partial):
            with whole:
                loaded = builder.load(address, typ=kind, align=1)
                plain = builder.select(mask, loaded, other.ref), builder.block
            with partial:
                scalar = other.width == 1
                some = other.ref if scalar else self._call("load", kind, address, mask, other.ref)
                masked = some, builder.block
        result = builder.phi(kind)
        result.add_incoming(*plain)
        result.add_incoming(*masked)
        return result

    def store(self, address: ir.Value, mask: ir.Value, value: Value) -> None:
        builder, host, void = self.builder, self.instructions.host, ir.VoidType()
        uniform = not isinstance(mask.type, ir.VectorType)
        if host.has_mask_registers and not uniform:
            self.intrinsic("store", void, 2, value.ref, address, mask)
            return
        # AVX2's masked store is slow on AMD processors, so it too is kept for partial vectors.
        with builder.if_else(self._full(mask), likely=True) as (full, partial):
            with full:
                builder.store(value.ref, address, align=1)
            with partial:
                if not uniform and host.masks_memory(value.dtype.itemsize):
                    self.intrinsic("store", void, 2, value.ref, address, mask)
                elif not uniform:
                    self._call("store", void, value.ref, address, mask)

    def stream(self, address: ir.Value, mask: ir.Value, value: Value) -> None:
        """A store that does not first read what it replaces, if it is whole and aligned."""
        builder, size = self.builder, min(value.width * value.dtype.itemsize, CACHE_LINE)
        excess = builder.and_(builder.ptrtoint(address, I64), I64(size - 1))
        fits = builder.and_(builder.icmp_unsigned("==", excess, I64(0)), self._full(mask))
        with builder.if_else(fits, likely=True) as (whole, partial):
            with whole:
                store = builder.store(value.ref, address, align=size)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            with partial:
                self.store(address, mask, value)

    def _full(self, mask: ir.Value) -> ir.Value:
        if not isinstance(mask.type, ir.VectorType):
            return mask
        return self.instructions.intrinsic("vector.reduce.and", mask.type.element, mask)

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        module = self.builder.module
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        label = f"masked {name} {signature}"
        if label not in module.globals:
            function = ir.Function(module, signature, label)
            function.linkage = "private"
            function.attributes.add("noinline")
            builder = ir.IRBuilder(function.append_basic_block())
            body = MaskedMemory(Instructions(builder, self.instructions.host))
            loaded = body.intrinsic(name, result, 1 if name == "load" else 2, *function.args)
            builder.ret(loaded) if name == "load" else builder.ret_void()
        return self.builder.call(module.globals[label], arguments)
