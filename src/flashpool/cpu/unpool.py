"""Unpooling. One thread takes all inputs that might name the same output, so order settles ties."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from math import prod

import torch
from torch import Tensor

from flashpool.errors import PoolError
from flashpool.kernels.unpool import Unpool, UnpoolKernel, lower_flag
from flashpool.trace import Machine, Number, Value, ceil_div, minimum
from flashpool.unpooling import Unpooling

_CHANNELS = 64  # side by side in one thread, which keeps threads off each other's cache lines
_AHEAD = 1024  # outputs; the processor does not foresee a walk that goes backwards and jumps about


@dataclass(frozen=True)
class InOrder(UnpoolKernel):
    def extents(self) -> list[Number]:
        return [self.unpool.slabs, ceil_div(self.unpool.inner, _CHANNELS)]

    def inputs(
        self, machine: Machine, item: list[Number], backwards: bool
    ) -> Iterator[tuple[Value, ...]]:
        """Each input's place in the slab, and then what `named` gives."""
        inner, low = self.unpool.inner, item[1] * _CHANNELS
        high = minimum(low + _CHANNELS, inner)
        for row in machine.range(0, self.unpool.inputs, inner):
            for channel in [0] if inner == 1 else machine.range(low, high):
                at = row + channel
                if backwards:
                    at, channel = self.unpool.inputs - 1 - at, inner - 1 - channel
                yield at, *self.named(machine, item[0], at, 1, channel)


@dataclass(frozen=True)
class Deposit(InOrder):
    """Writes into zeros, and zeroes the saved operand if an index is out of range."""

    def work(self, machine: Machine, item: list[Number]) -> None:
        target = self.large(machine, "target", item[0], self.unpool.dtype)
        for at, place, exists, wrong in self.inputs(machine, item, backwards=False):
            (target + place).store((self.small(machine, "source", item[0]) + at).load(1), exists)
            lower_flag(machine.pointer("saved", torch.int32), wrong)


@dataclass(frozen=True)
class Withdraw(InOrder):
    """The backward: from the end, the first to name an output marks it and takes its gradient."""

    def work(self, machine: Machine, item: list[Number]) -> None:
        item[0] = self.unpool.slabs - 1 - item[0]  # so that each slab prefetches for the next
        source = self.large(machine, "source", item[0], self.unpool.dtype)
        marks = self.large(machine, "saved", item[0], torch.uint8)
        for at, place, exists, _ in self.inputs(machine, item, backwards=True):
            machine.prefetch(source + (place - _AHEAD), 1)
            # In arithmetic, as LLVM would make a branch of a choice, and none can be predicted.
            wanted = (marks + place).load(1, exists, fill=1).to(self.unpool.dtype) - 1
            (marks + place).store(machine.constant(1, torch.uint8), exists)
            gradient = (source + place).load(1) & wanted
            (self.small(machine, "target", item[0]) + at).store(gradient)


class CpuUnpooling(Unpooling):
    def _prepare(self, unpool: Unpool, wide: bool) -> None:
        self._deposit = self.backend.prepare(Deposit(unpool, wide=wide))
        self._withdraw = cache(partial(self.backend.prepare, Withdraw(unpool, wide=wide)))

    def _scatter(self, input: Tensor, indices: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        in_range = self.backend.allocate((), (), torch.int32).fill_(1)
        self._deposit(*map(Tensor.data_ptr, (input, output.zero_(), in_range, indices)))
        if not in_range:
            raise PoolError(
                f"indices must be -1 or below {prod(self.call.lengths)}, the size of an output "
                f"plane, got some from {indices.long().min()} to {indices.long().max()}"
            )
        return (indices,)

    def _gather(self, gradient: Tensor, result: Tensor, indices: Tensor, *saved: Tensor) -> None:
        marks = self.backend.allocate((gradient.numel(),), (1,), torch.uint8).zero_()
        self._withdraw()(*map(Tensor.data_ptr, (gradient, result, marks, indices)))
