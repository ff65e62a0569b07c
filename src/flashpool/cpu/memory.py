"""Loads and stores on a CPU, each in the cheapest form that its mask and the host allow."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from flashpool.cpu.instructions import I32, POINTER, Instructions
from flashpool.cpu.masked import CACHE_LINE, MaskedMemory
from flashpool.trace import Machine, Number, Pointer, Value, every, maximum, where, within


class MemoryMachine(Machine):
    """Remembers what masks and addresses were made of, since scalars are cheaper to test."""

    def __init__(
        self, wide: bool, instructions: Instructions, allocate: Callable[..., ir.Value]
    ) -> None:
        super().__init__(wide)
        self._instructions, self._memory = instructions, MaskedMemory(instructions, allocate)
        self._builder, self._host = instructions.builder, instructions.host
        self._places: dict[Value, tuple[Number, ...]] = {}  # a tensor's span, and steps into it
        self._gates: dict[Value, tuple[Value, Number]] = {}  # a mask's scalar factor, and the rest
        self._ends: dict[Value, tuple[Number, Number]] = {}  # what `inside` made a mask of
        self._streamed: set[Value] = set()  # addresses whose stores bypass the caches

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

    def inside(self, first: Number, width: int, extent: Number) -> Number:
        mask = within(self.ramp(first, width), extent)
        self._ends.setdefault(mask, (first, extent))
        return mask

    def spans(self, base: Pointer, count: Number) -> None:
        self._places[base.address] = (count,)

    def bypass_caches(self, base: Pointer) -> None:
        self._streamed.add(base.address)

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
        if address in self._streamed and size.bit_count() == 1:
            wanted = self.constant(1, torch.bool) if mask is True else mask
            with self.scope():
                otherwise = partial(self._store, address, value, mask)
                self._memory.stream(address.ref, wanted.ref, value, otherwise)
        else:
            self._store(address, value, mask)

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
