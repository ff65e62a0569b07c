"""Unpooling. Each output learns which input owns it, the last that names it, and then reads that.

An owner is one more than an input's place in its slab, so that a table of zeros has no owners.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from flashpool.backend import Backend
from flashpool.gpu.machine import TritonMachine
from flashpool.kernels.unpool import Unpool, Unpooler, UnpoolKernel
from flashpool.trace import Machine, Number, Pointer, Value, where


@dataclass(frozen=True)
class ByInput(UnpoolKernel):
    width: int

    def extents(self) -> list[Number]:
        return [self.unpool.slabs, self.unpool.inputs // self.width]

    def owners(self, machine: Machine, slab: Number) -> Pointer:
        return self.large(machine, "saved", slab, machine.index)

    def claims(self, machine: Machine, item: list[Number]) -> tuple[Value, ...]:
        """Each input as an owner, and then what `named` gives."""
        first, inner = item[1] * self.width, self.unpool.inner
        inputs = machine.ramp(first, self.width)
        channel = divmod(inputs, inner)[1] if inner != 1 else 0
        return inputs + 1, *self.named(machine, item[0], first, self.width, channel)


@dataclass(frozen=True)
class Claim(ByInput):
    """Fills the table of owners, and sets the target if an index is out of range."""

    def work(self, machine: Machine, item: list[Number]) -> None:
        assert isinstance(machine, TritonMachine)
        owner, place, exists, wrong = self.claims(machine, item)
        machine.scatter_max(self.owners(machine, item[0]), place, owner, exists)
        one = machine.constant(1, machine.index, self.width)
        machine.pointer("target", machine.index).scatter(one - 1, one, wrong)


@dataclass(frozen=True)
class Reclaim(ByInput):
    """The backward: an input gets the gradient of the output that it owns."""

    def work(self, machine: Machine, item: list[Number]) -> None:
        owner, place, exists, _ = self.claims(machine, item)
        owns = self.owners(machine, item[0]).gather(place, exists).equals(owner)
        gradient = self.large(machine, "source", item[0], self.unpool.dtype).gather(place, exists)
        target = self.small(machine, "target", item[0]) + item[1] * self.width
        target.store(where(owns, gradient, 0))


@dataclass(frozen=True)
class Place(ByInput):
    """Each output takes its owner's value."""

    def extents(self) -> list[Number]:
        return [self.unpool.slabs, self.unpool.outputs // self.width]

    def work(self, machine: Machine, item: list[Number]) -> None:
        slab, first = item[0], item[1] * self.width
        owner = (self.owners(machine, slab) + first).load(self.width)
        value = self.small(machine, "source", slab).gather(owner - 1, owner > 0)
        (self.large(machine, "target", slab, self.unpool.dtype) + first).store(value)


def unpooler(backend: Backend, unpool: Unpool, wide: bool) -> Unpooler:
    owner_dtype, elements = torch.int64 if wide else torch.int32, unpool.slabs * unpool.outputs
    few, many = (
        backend.row_width(unpool.inputs, torch.int64),
        backend.row_width(unpool.outputs, owner_dtype),
    )
    kernels = (
        Claim(unpool, few, wide=wide),
        Place(unpool, many, wide=wide),
        Reclaim(unpool, few, wide=wide),
    )
    claim, place, reclaim = map(backend.prepare, kernels)

    def forward(input: Tensor, indices: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        owners = backend.allocate((elements + 1,), (1,), owner_dtype).zero_()
        claim(0, owners[elements].data_ptr(), owners.data_ptr(), indices.data_ptr())
        place(input.data_ptr(), output.data_ptr(), owners.data_ptr(), 0)
        return owners[elements], owners

    def backward(gradient: Tensor, indices: Tensor, owners: Tensor | None, result: Tensor) -> None:
        assert owners is not None
        reclaim(gradient.data_ptr(), result.data_ptr(), owners.data_ptr(), indices.data_ptr())

    return Unpooler(forward, backward)
