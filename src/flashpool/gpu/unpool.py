"""Unpooling kernels. Each output learns which input owns it, the last to name it, and reads that.

An owner is an input's place in its slab, or -1. The table of owners costs more than the unpooling,
so where there is a shortcut it is filled only if that has failed. The host never asks whether it
has: the kernels look at a flag, and otherwise end at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import torch

from flashpool.gpu.machine import TritonMachine
from flashpool.kernels.base import Kernel
from flashpool.kernels.unpool import UnpoolKernel, blank_index
from flashpool.trace import (
    Machine,
    Number,
    Pointer,
    Value,
    ceil_div,
    every,
    minimum,
    unravel,
    where,
    within,
)

TABLE = 4  # the saved operand holds the shortcut's flag, and the owners from this element on
_THREADS = 1 << 18  # enough to fill a GPU, and few enough to start and end in microseconds


@dataclass(frozen=True)
class ByInput(UnpoolKernel):
    width: int

    def extents(self) -> list[Number]:
        return [self.unpool.slabs, self.unpool.inputs // self.width]

    def owners(self, machine: Machine, slab: Number) -> Pointer:
        return self.large(machine, "saved", slab, machine.index) + TABLE

    def claims(self, machine: Machine, item: list[Number]) -> tuple[Value, ...]:
        """Each input as an owner, and then what `named` gives."""
        first, inner = item[1] * self.width, self.unpool.inner
        inputs = machine.ramp(first, self.width)
        channel = divmod(inputs, inner)[1] if inner != 1 else 0
        return inputs, *self.named(machine, item[0], first, self.width, channel)


@dataclass(frozen=True)
class ByOutput(ByInput):
    def extents(self) -> list[Number]:
        return [self.unpool.slabs, self.unpool.outputs // self.width]


@dataclass(frozen=True)
class Contest(ByInput):
    """Copies the indices, but blanks those that a later input of an overlapping window repeats."""

    rivals: tuple[int, ...]  # how far they lie in the slab

    def work(self, machine: Machine, item: list[Number]) -> None:
        unpool, (slab, at) = self.unpool, item
        indices = machine.pointer("input", unpool.index_dtype) + (slab * unpool.inputs + at)
        index = indices.load(1)
        lost = index.equals(blank_index(unpool.index_dtype))
        for distance in self.rivals:
            there = at + distance < unpool.inputs
            lost |= there & (indices + distance).load(1, there).equals(index)
        # One that is out of range must not come into range by being narrowed.
        narrow = where(within(index.to(torch.int64), unpool.outputs), index.to(machine.index), -2)
        target = machine.pointer("target", machine.index) + (slab * unpool.inputs + at)
        target.store(where(lost, -1, narrow))


@dataclass(frozen=True)
class Clear(ByOutput):
    def work(self, machine: Machine, item: list[Number]) -> None:
        nobody = machine.constant(-1, machine.index, self.width)
        (self.owners(machine, item[0]) + item[1] * self.width).store(nobody)


@dataclass(frozen=True)
class Claim(ByInput):
    def work(self, machine: Machine, item: list[Number]) -> None:
        assert isinstance(machine, TritonMachine)
        owner, place, exists, wrong = self.claims(machine, item)
        machine.scatter_max(self.owners(machine, item[0]), place, owner, exists)
        machine.require(~wrong, "max_unpool: indices must be -1 or below the size of a plane")


@dataclass(frozen=True)
class Place(ByOutput):
    """Each output takes its owner's value."""

    def work(self, machine: Machine, item: list[Number]) -> None:
        slab, first = item[0], item[1] * self.width
        owner = (self.owners(machine, slab) + first).load(self.width)
        value = self.small(machine, "source", slab).gather(owner, owner >= 0)
        (self.large(machine, "target", slab, self.unpool.dtype) + first).store(value)


@dataclass(frozen=True)
class Reclaim(ByInput):
    """The backward: an input gets the gradient of the output that it owns."""

    after_shortcut: bool

    def work(self, machine: Machine, item: list[Number]) -> None:
        owner, place, exists, _ = self.claims(machine, item)
        rivals = not self.after_shortcut or _table_is_needed(machine)
        rival = self.owners(machine, item[0]).gather(place, every(exists, rivals))
        gradient = self.large(machine, "source", item[0], self.unpool.dtype).gather(place, exists)
        target = self.small(machine, "target", item[0]) + item[1] * self.width
        target.store(where(every(rivals, rival.differs(owner)), 0, gradient))


@dataclass(frozen=True)
class BySlab(UnpoolKernel):
    """A program takes a slab through all steps, which spares a tiny call two launches."""

    steps: tuple[ByInput, ...]

    def extents(self) -> list[Number]:
        return [self.unpool.slabs]

    def work(self, machine: Machine, item: list[Number]) -> None:
        assert isinstance(machine, TritonMachine)
        for step in self.steps:
            count = step.extents()[1]
            for first in machine.range(0, count, self.threads.group):
                step.work(machine, [item[0], minimum(first + machine.member, count - 1)])
            machine.barrier()


@dataclass(frozen=True)
class IfNeeded(Kernel):
    """Does another kernel's work items if the table is needed. Some may be done twice."""

    kernel: Kernel

    def cost(self) -> int:
        return self.kernel.cost()

    def extents(self) -> list[Number]:
        return [minimum(prod(self.kernel.extents()), _THREADS)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        extents = self.kernel.extents()
        trips = where(_table_is_needed(machine), ceil_div(prod(extents), _THREADS), 0)
        for trip, _ in machine.upto(trips, None):
            number = minimum(trip * _THREADS + item[0], prod(extents) - 1)
            self.kernel.work(machine, unravel(number, extents))


def _table_is_needed(machine: Machine) -> Value:
    """The shortcut zeroes only 32 bits of its flag."""
    return machine.pointer("saved", torch.int32).load(1).equals(0)
