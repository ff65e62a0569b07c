"""Unpooling. Each output learns which input owns it, the last that names it, and then reads that.

An owner is an input's place in its slab, or -1. The table of owners costs more than the unpooling,
so where there is a shortcut it is filled only if that has failed. The host never asks whether it
has: the kernels look at a flag, and otherwise end at once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from flashpool.backend import Backend
from flashpool.gpu.machine import TritonMachine
from flashpool.kernels.base import Kernel, Runtime, Threads
from flashpool.kernels.unpool import (
    FindShortcut,
    Unpool,
    Unpooler,
    UnpoolKernel,
    blank_index,
    lower_flag,
)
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

# The saved operand holds two flags and then the table, at these elements of the owners' type.
_SHORTCUT_HOLDS, _IN_RANGE, _TABLE = 0, 1, 4
SHORTCUT_FROM = 1 << 20  # outputs; for fewer, its further launches cost more than the table
_THREADS = 1 << 18  # enough to fill a GPU, and few enough to start and end in microseconds


@dataclass(frozen=True)
class ByInput(UnpoolKernel):
    width: int

    def extents(self) -> list[Number]:
        return [self.unpool.slabs, self.unpool.inputs // self.width]

    def owners(self, machine: Machine, slab: Number) -> Pointer:
        return self.large(machine, "saved", slab, machine.index) + _TABLE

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
        lower_flag(machine.pointer("saved", machine.index) + _IN_RANGE, wrong)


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
    """The shortcut's flag is the first, and it zeroes only 32 bits of it."""
    return machine.pointer("saved", torch.int32).load(1).equals(0)


def unpooler(backend: Backend, unpool: Unpool, wide: bool, find_shortcut: FindShortcut) -> Unpooler:
    dtype, elements = torch.int64 if wide else torch.int32, unpool.slabs * unpool.outputs
    shortcut = find_shortcut() if elements >= SHORTCUT_FROM else None
    if rivals := tuple(Runtime(n * unpool.inner) for n in (shortcut.rivals if shortcut else ())):
        contest = backend.prepare(Contest(unpool, 1, rivals, wide=wide, threads=Threads(depth=2)))
        unpool = replace(unpool, index_dtype=dtype)
    few = backend.row_width(unpool.inputs, torch.int64)
    many = backend.row_width(unpool.outputs, dtype)
    kernels = Claim(unpool, few), Place(unpool, many), Clear(unpool, many)
    claim, place, *clear = (
        backend.prepare(replace(kernel, wide=wide))
        for kernel in (map(IfNeeded, kernels) if shortcut else kernels[:2])
    )
    reclaiming = Reclaim(unpool, few, bool(shortcut), wide=wide, threads=Threads(depth=2))
    reclaim = backend.prepare(reclaiming)

    def new_table(flag: Tensor | int = -1) -> Tensor:
        """Only a table that no kernel is to clear starts without owners."""
        table = backend.allocate((_TABLE + elements,), (1,), dtype)
        (table[:_TABLE] if shortcut else table).fill_(flag)
        return table

    def fill(table: Tensor, indices: Tensor) -> None:
        for launch in (*clear, claim):
            launch(0, 0, table.data_ptr(), indices.data_ptr())

    def forward(
        input: Tensor, indices: Tensor, output: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if rivals:
            given, indices = indices, backend.allocate(tuple(input.shape), input.stride(), dtype)
            contest(0, indices.data_ptr(), 0, given.data_ptr())
        table = new_table()
        if shortcut:
            shortcut.run(input, indices, output, table.data_ptr())
        fill(table, indices)
        place(input.data_ptr(), output.data_ptr(), table.data_ptr(), 0)
        saved = (indices, table[_SHORTCUT_HOLDS].clone()) if shortcut else (indices,)
        return table[_IN_RANGE], saved

    def backward(gradient: Tensor, result: Tensor, indices: Tensor, *flag: Tensor) -> None:
        table = new_table(*flag)
        fill(table, indices)
        reclaim(gradient.data_ptr(), result.data_ptr(), table.data_ptr(), indices.data_ptr())

    return Unpooler(forward, backward)
