"""Small functions that copy part of a vector, for hosts with no good instruction to do it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from flashpool.cpu.instructions import I64, POINTER
from flashpool.trace import floor_power

_BYTE = ir.IntType(8)
_SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER, I64])  # target, source, how much
_CONVENTION = "preserve_allcc"  # so that a call costs its caller no spills


def copy_masked(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, mask: ir.Value, itemsize: int
) -> None:
    count, element = mask.type.count, ir.IntType(8 * itemsize)
    bits = builder.bitcast(mask, ir.IntType(count))
    for first in range(0, count, 64):
        ends = (builder.gep(end, [I64(first)], source_etype=element) for end in (target, source))
        wanted = builder.lshr(bits, bits.type(first))
        wanted = (builder.zext if count <= 64 else builder.trunc)(wanted, I64)
        _call(builder, f"copy each {element}", partial(_each_bit, element), *ends, wanted)


def copy_bytes(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value, limit: int
) -> None:
    """The size is below the limit. Most are over half, and need no call."""
    half = floor_power(limit - 1)
    with builder.if_else(builder.icmp_signed(">=", size, I64(half))) as (long, short):
        with long:
            _both_ends(builder, target, source, size, ir.VectorType(_BYTE, half), half)
        with short:
            _call(builder, f"copy under {half}", partial(_under, half), target, source, size)


def _call(builder: ir.IRBuilder, name: str, body: Callable[..., None], *values: ir.Value) -> None:
    if name not in builder.module.globals:
        function = ir.Function(builder.module, _SIGNATURE, name)
        function.linkage, function.calling_convention = "private", _CONVENTION
        function.attributes.add("noinline")
        # If it used a vector register, LLVM would clear the upper halves of all as it returns.
        function.attributes.add("noimplicitfloat")
        body(own := ir.IRBuilder(function.append_basic_block()), *function.args)
        own.ret_void()
    builder.call(builder.module.globals[name], values, cconv=_CONVENTION)


def _each_bit(
    element: ir.Type, builder: ir.IRBuilder, target: ir.Value, source: ir.Value, wanted: ir.Value
) -> None:
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_unsigned("!=", wanted, I64(0)), body, end)
    builder.position_at_end(body)
    bits = builder.phi(I64)
    _move(builder, target, source, element, builder.cttz(bits, ir.IntType(1)(1)), element)
    left = builder.and_(bits, builder.sub(bits, I64(1)))
    bits.add_incoming(wanted, entry)
    bits.add_incoming(left, body)
    builder.cbranch(builder.icmp_unsigned("!=", left, I64(0)), body, end)
    builder.position_at_end(end)


def _under(
    limit: int, builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value
) -> None:
    for part in (1 << bit for bit in reversed(range(limit.bit_length() - 1))):
        with builder.if_then(builder.icmp_signed(">=", size, I64(part))):
            _both_ends(builder, target, source, size, ir.IntType(8 * part), part)
            builder.ret_void()


def _both_ends(
    builder: ir.IRBuilder,
    target: ir.Value,
    source: ir.Value,
    size: ir.Value,
    kind: ir.Type,
    part: int,
) -> None:
    """Two moves of `part` bytes, which overlap, cover any size up to twice that."""
    for at in (I64(0), builder.sub(size, I64(part))):
        _move(builder, target, source, _BYTE, at, kind)


def _move(
    builder: ir.IRBuilder,
    target: ir.Value,
    source: ir.Value,
    unit: ir.Type,
    at: ir.Value,
    kind: ir.Type,
) -> None:
    into, out_of = (builder.gep(end, [at], source_etype=unit) for end in (target, source))
    builder.store(builder.load(out_of, typ=kind, align=1), into, align=1)
