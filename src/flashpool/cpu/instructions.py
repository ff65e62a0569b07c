"""The LLVM instructions for each operation on values."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir

from flashpool.cpu import narrow
from flashpool.cpu.host import Host
from flashpool.trace import Value

I32, I64, POINTER = ir.IntType(32), ir.IntType(64), ir.PointerType()

# The builder's method for integers and for floats.
_ARITHMETIC = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "div": ("sdiv", "fdiv"),
    "floordiv": ("udiv", ""),
    "and": ("and_", ""),
    "or": ("or_", ""),
    "xor": ("xor", ""),
    "not": ("not_", ""),
    "shl": ("shl", ""),
    "shr": ("ashr", ""),
    "select": ("select", "select"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "within": "<"}
# By bytes in an element and lanes: the feature and the intrinsic that permute them at run time.
_PERMUTES = {
    (4, 8): ("avx2", "x86.avx2.permd"),
    (4, 16): ("avx512f", "x86.avx512.permvar.si.512"),
    (8, 8): ("avx512f", "x86.avx512.permvar.di.512"),
}
_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}


def type_of(dtype: torch.dtype, width: int = 1) -> ir.Type:
    """16-bit floats are held as integers, so that LLVM never computes in them."""
    element = _FLOATS.get(dtype) or ir.IntType(1 if dtype == torch.bool else dtype.itemsize * 8)
    return ir.VectorType(element, width) if width > 1 else element


class Instructions:
    def __init__(self, builder: ir.IRBuilder, host: Host) -> None:
        self.builder, self.host = builder, host

    def emit(self, op: str, dtype: torch.dtype, width: int, *operands: Any) -> ir.Value:
        if op in _ARITHMETIC:
            method = getattr(self.builder, _ARITHMETIC[op][dtype.is_floating_point])
            return method(*(operand.ref for operand in operands))
        if op in _COMPARISONS:
            return self._compare(op, *operands)
        if op in ("max", "min"):
            return self._extreme(op, *operands)
        if op in ("abs", "sqrt", "exp2", "log2"):
            name = "fabs" if op == "abs" else op
            return self.intrinsic(name, operands[0].ref.type, operands[0].ref)
        return getattr(self, f"_{op}")(dtype, width, *operands)

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """LLVM corrects the suffix that names an overload, so any unique one will do."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        suffix = "".join(filter(str.isalnum, str(signature)))
        function = self.builder.module.declare_intrinsic(f"llvm.{name}.{suffix}", fnty=signature)
        return self.builder.call(function, arguments)

    def shuffle(self, first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
        if len(picks) == 1:
            return self.builder.extract_element(first, I32(picks[0]))
        order = ir.VectorType(I32, len(picks))(list(picks))
        return self.builder.shuffle_vector(first, second, order)

    def _compare(self, op: str, left: Value, right: Value) -> ir.Value:
        builder = self.builder
        if left.dtype.is_floating_point:
            compare = builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered
        else:
            signed = left.dtype.is_signed and op != "within"
            compare = builder.icmp_signed if signed else builder.icmp_unsigned
        return compare(_COMPARISONS[op], left.ref, right.ref)

    def _extreme(self, op: str, left: Value, right: Value) -> ir.Value:
        if left.dtype.is_floating_point and not self.host.is_x86:
            return self.intrinsic(f"{op}imum", left.ref.type, left.ref, right.ref)
        best = self._picked(op, left, right)
        if not left.dtype.is_floating_point:
            return best
        if self.host.has_mask_registers:
            number = self.builder.fcmp_ordered("ord", left.ref, left.ref)
            return self.builder.select(number, best, left.ref)
        # Both orders agree unless one gives a NaN, whose bits survive an OR. A blend costs more.
        bits = type_of(torch.int32 if left.dtype == torch.float32 else torch.int64, left.width)
        both = (self.builder.bitcast(each, bits) for each in (best, self._picked(op, right, left)))
        return self._fenced(self.builder.bitcast(self.builder.or_(*both), best.type))

    def _picked(self, op: str, left: Value, right: Value) -> ir.Value:
        """x86's max or min, which gives `right` if either is NaN."""
        ahead = self._compare("lt", *((right, left) if op == "max" else (left, right)))
        return self.builder.select(ahead, left.ref, right.ref)

    def _outlasts(self, dtype: torch.dtype, width: int, a: Value, b: Value, new: Value) -> ir.Value:
        """Neither `a > b` nor is `new` NaN, in the form that is one masked comparison."""
        if not a.dtype.is_floating_point:
            return (a <= b).ref
        not_ahead = self.builder.fcmp_unordered("<=", a.ref, b.ref)
        return self.builder.and_(self.builder.fcmp_ordered("ord", new.ref, new.ref), not_ahead)

    def _constant(self, dtype: torch.dtype, width: int, number: float) -> ir.Value:
        if dtype == torch.float16:
            (number,) = struct.unpack("<h", struct.pack("<e", number))
        elif dtype == torch.bfloat16:
            (number,) = struct.unpack("<h", struct.pack("<f", number)[2:])
        return type_of(dtype)(number)

    def _iota(self, dtype: torch.dtype, width: int) -> ir.Value:
        return type_of(dtype, width)(list(range(width)))

    def _splat(self, dtype: torch.dtype, width: int, value: Value) -> ir.Value:
        if isinstance(value.ref, ir.Constant):
            return type_of(dtype, width)([value.ref] * width)
        one = self._as_vector(value)
        return self.shuffle(one, one, [0] * width)

    def _phase(self, dtype: torch.dtype, width: int, value: Value, *every: int) -> ir.Value:
        return self.shuffle(value.ref, value.ref, range(every[0], value.width, every[1]))

    def _slice(self, dtype: torch.dtype, width: int, value: Value, first: int) -> ir.Value:
        if isinstance(value.ref, ir.Constant) and width > 1:
            return type_of(dtype, width)(value.ref.constant[first : first + width])
        return self.shuffle(value.ref, value.ref, range(first, first + width))

    def _shuffle(self, dtype: torch.dtype, width: int, *operands: Any) -> ir.Value:
        *values, picks = operands
        return self._pick(values, picks)

    def _permute(self, dtype: torch.dtype, width: int, value: Value, places: Value) -> ir.Value:
        builder, (feature, name) = self.builder, _PERMUTES.get((dtype.itemsize, width), ("", ""))
        if feature in self.host.features:
            bits = torch.int32 if dtype.itemsize == 4 else torch.int64
            operands = value.view(bits).ref, places.to(bits).ref
            signature = ir.FunctionType(operands[0].type, [operands[0].type] * 2)
            function = builder.module.declare_intrinsic(f"llvm.{name}", fnty=signature)
            return builder.bitcast(builder.call(function, operands), value.ref.type)
        result = value.ref
        for lane in map(I32, range(width)):
            picked = builder.extract_element(value.ref, builder.extract_element(places.ref, lane))
            result = builder.insert_element(result, picked, lane)
        return result

    def _weave(self, dtype: torch.dtype, width: int, *phases: Value) -> ir.Value:
        lanes, period = phases[0].width, len(phases)
        return self._pick(phases, [i % period * lanes + i // period for i in range(width)])

    def _pick(self, values: Sequence[Value], picks: Sequence[int]) -> ir.Value:
        """Elements of the values, counted as if those stood in a row."""
        parts = [self._as_vector(value) for value in values]
        while len(parts) > 2:
            parts += parts[-1:] * (len(parts) % 2)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.shuffle(a, b, range(2 * a.type.count)) for a, b in pairs]
        return self.shuffle(parts[0], parts[1], picks)

    def _as_vector(self, value: Value) -> ir.Value:
        if value.width > 1:
            return value.ref
        empty = ir.VectorType(value.ref.type, 1)(ir.Undefined)
        return self.builder.insert_element(empty, value.ref, I32(0))

    def _offset(self, dtype: torch.dtype, width: int, address: Value, offset: Value) -> ir.Value:
        return self.builder.gep(address.ref, [offset.ref], source_etype=type_of(dtype))

    def _reciprocal(self, dtype: torch.dtype, width: int, value: Value) -> ir.Value:
        return (1 / value).ref

    def _mulshift(self, dtype: torch.dtype, width: int, value: Value, *magic: Value) -> ir.Value:
        multiplier, shift = magic
        product = (value.to(torch.int64) & 0xFFFFFFFF) * (multiplier & 0xFFFFFFFF)
        return (product >> shift + 31).to(dtype).ref

    def _view(self, dtype: torch.dtype, width: int, value: Value) -> ir.Value:
        return self.builder.bitcast(value.ref, type_of(dtype, width))

    def _cast(self, dtype: torch.dtype, width: int, value: Value) -> ir.Value:
        builder, old, result = self.builder, value.dtype, type_of(dtype, width)
        if torch.bfloat16 == old:
            return narrow.from_bfloat16(value.view(torch.int16)).to(dtype).ref
        if torch.bfloat16 == dtype:
            return narrow.to_bfloat16(value.to(torch.float32)).ref
        if torch.float16 in (old, dtype):
            return self._cast_half(dtype, width, value)
        if dtype.is_floating_point and not old.is_floating_point:
            return (builder.sitofp if old.is_signed else builder.uitofp)(value.ref, result)
        if dtype.is_floating_point:
            return (builder.fpext if dtype == torch.float64 else builder.fptrunc)(value.ref, result)
        if old.is_floating_point:
            return builder.fptosi(value.ref, result)
        if dtype.itemsize < old.itemsize:
            return builder.trunc(value.ref, result)
        wide = (builder.sext if old.is_signed else builder.zext)(value.ref, result)
        if self.host.has_mask_registers or width == 1 or dtype != torch.int32:
            return wide
        # LLVM would compare the narrow elements, and then widen each comparison's mask.
        floats = builder.bitcast(wide, type_of(torch.float32, width))
        return builder.bitcast(self._fenced(floats), result)

    def _cast_half(self, dtype: torch.dtype, width: int, value: Value) -> ir.Value:
        builder, widening = self.builder, dtype != torch.float16
        if not self.host.converts_half:
            bits = value.view(torch.int16) if widening else value
            return (narrow.from_float16 if widening else narrow.to_float16)(bits).ref
        half = ir.VectorType(ir.HalfType(), width) if width > 1 else ir.HalfType()
        if not widening:
            return builder.bitcast(builder.fptrunc(value.ref, half), type_of(dtype, width))
        wide = builder.fpext(builder.bitcast(value.ref, half), type_of(dtype, width))
        # The fence stops LLVM from narrowing a max back to half, which it would have to emulate.
        return self._fenced(wide)

    def _fenced(self, floats: ir.Value) -> ir.Value:
        """The same value, of whose origin LLVM knows nothing."""
        return self.intrinsic("arithmetic.fence", floats.type, floats)
