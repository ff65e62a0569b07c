"""Unpooling. Each output learns which input owns it, the last that names it, and then reads that.

Tensors are dense `[slabs, positions, inner]`: `inner` is the channels if they are last, else 1.
An owner is one more than an input's place in its slab, so that a table of zeros has no owners.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from flashpool.kernels.base import Kernel
from flashpool.trace import Machine, Number, Pointer, Value, ceil_div, every, where, within


@dataclass(frozen=True)
class UnpoolKernel(Kernel):
    slabs: int
    inputs: int  # elements in a slab
    outputs: int
    inner: int
    width: int
    dtype: torch.dtype  # an integer type of the elements' size: they are only moved
    index_dtype: torch.dtype

    def cost(self) -> int:
        return self.slabs * (self.inputs + self.outputs)

    def extents(self) -> list[Number]:
        return [self.slabs, ceil_div(self.inputs, self.width)]

    def owners(self, machine: Machine, slab: Number) -> Pointer:
        return machine.pointer("saved", machine.lane_index) + slab * self.outputs

    def named(self, machine: Machine, slab: Number, first: Number) -> tuple[Value, Value, Value]:
        """For the inputs from `first` on: the output each names, whether it exists, and the index."""
        width, inside = self.width, machine.inside(first, self.width, self.inputs)
        indices = machine.pointer("input", self.index_dtype) + (slab * self.inputs + first)
        index = indices.load(width, inside)
        blank = -1 if self.index_dtype.is_signed else torch.iinfo(self.index_dtype).max
        index = index.to(torch.int64)
        index = where(every(inside, index.differs(blank)), index, -1)
        channel = divmod(machine.ramp(first, width), self.inner)[1] if self.inner != 1 else 0
        place = index.to(machine.lane_index) * self.inner + channel
        return place, within(index, self.outputs // self.inner), index


@dataclass(frozen=True)
class Claim(UnpoolKernel):
    """Fills the table of owners, and sets the target if an index is out of range."""

    in_order: bool = False  # one thread takes a whole slab, where that is how claims are ordered

    def extents(self) -> list[Number]:
        return [self.slabs] if self.in_order else super().extents()

    def work(self, machine: Machine, item: list[Number]) -> None:
        slab, width = item[0], self.width
        for first in machine.range(0, self.inputs, width) if self.in_order else [item[1] * width]:
            place, exists, index = self.named(machine, slab, first)
            claims = (machine.ramp(first, width) + 1).to(machine.lane_index)
            machine.claim(self.owners(machine, slab), *machine.spread_out(place, claims, exists))
            wrong = ~exists & index.differs(-1)
            while wrong.width > 1:
                low, high = machine.halves(wrong)
                wrong = low | high
            machine.pointer("target", torch.int32).store(machine.constant(1, torch.int32), wrong)


@dataclass(frozen=True)
class Place(UnpoolKernel):
    """Each output takes its owner's value."""

    def extents(self) -> list[Number]:
        return [self.slabs, ceil_div(self.outputs, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        slab, first = item[0], item[1] * self.width
        inside = machine.inside(first, self.width, self.outputs)
        owner = (self.owners(machine, slab) + first).load(self.width, inside)
        source = machine.pointer("source", self.dtype) + slab * self.inputs
        target = machine.pointer("target", self.dtype) + (slab * self.outputs + first)
        target.store(source.gather(owner - 1, owner > 0), inside)


@dataclass(frozen=True)
class Reclaim(UnpoolKernel):
    """The backward: an input gets the gradient of the output that it owns."""

    def work(self, machine: Machine, item: list[Number]) -> None:
        slab, first = item[0], item[1] * self.width
        place, exists, _ = self.named(machine, slab, first)
        owns = self.owners(machine, slab).gather(place, exists).equals(machine.ramp(first, self.width) + 1)
        source = machine.pointer("source", self.dtype) + slab * self.outputs
        target = machine.pointer("target", self.dtype) + (slab * self.inputs + first)
        gradient = where(owns, source.gather(place, exists), 0)
        target.store(gradient, machine.inside(first, self.width, self.inputs))
