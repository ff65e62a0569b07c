"""What the unpooling kernels share.

Tensors are dense `[slabs, positions, inner]`: `inner` is the channels if they are last, else 1.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from flashpool.kernels.base import Kernel
from flashpool.trace import Machine, Number, Pointer, Value, every, where, within


@dataclass(frozen=True)
class Unpool:
    slabs: int
    inputs: int  # elements in a slab
    outputs: int
    inner: int
    dtype: torch.dtype  # an integer type of the elements' size: they are only moved
    index_dtype: torch.dtype


@dataclass(frozen=True)
class UnpoolKernel(Kernel):
    """The operand "input" holds the indices."""

    unpool: Unpool

    def cost(self) -> int:
        return self.unpool.slabs * (self.unpool.inputs + self.unpool.outputs)

    def small(self, machine: Machine, operand: str, slab: Number) -> Pointer:
        return machine.pointer(operand, self.unpool.dtype) + slab * self.unpool.inputs

    def large(self, machine: Machine, operand: str, slab: Number, dtype: torch.dtype) -> Pointer:
        return machine.pointer(operand, dtype) + slab * self.unpool.outputs

    def named(
        self, machine: Machine, slab: Number, first: Number, width: int, channel: Number
    ) -> tuple[Value, Value, Value]:
        """For the inputs from `first` on: the output each names; is it there; is it wrong."""
        unpool, dtype = self.unpool, self.unpool.index_dtype
        inside = width == 1 or machine.inside(first, width, unpool.inputs)
        index = (machine.pointer("input", dtype) + (slab * unpool.inputs + first)).load(
            width, inside
        )
        index = index.to(torch.int64)
        meant = index.differs(blank_index(dtype))
        exists = every(meant, within(index, unpool.outputs // unpool.inner))
        place = where(exists, index, 0).to(machine.index) * unpool.inner + channel
        return place, every(inside, exists), every(inside, meant, ~exists)


def blank_index(dtype: torch.dtype) -> int:
    """The index of a window that has no tap."""
    return -1 if dtype.is_signed else torch.iinfo(dtype).max


def lower_flag(flag: Pointer, condition: Value) -> None:
    """Stores 0 if the condition holds in any lane."""
    machine = condition.machine
    while condition.width > 1:
        low, high = machine.halves(condition)
        condition = low | high
    flag.store(machine.constant(0, flag.address.dtype), condition)
