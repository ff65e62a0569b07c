"""Unpooling. One thread takes all inputs that might name the same output, so order settles ties."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from flashpool.backend import Backend, Launch
from flashpool.kernels.unpool import FindShortcut, Unpool, Unpooler, UnpoolKernel, lower_flag
from flashpool.trace import Machine, Number, Value, ceil_div, minimum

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
        source = self.large(machine, "source", item[0], self.unpool.dtype)
        marks = self.large(machine, "saved", item[0], torch.uint8)
        for at, place, exists, _ in self.inputs(machine, item, backwards=True):
            machine.prefetch(source + (place - _AHEAD), 1)
            # In arithmetic, as LLVM would make a branch of a choice, and none can be predicted.
            wanted = (marks + place).load(1, exists, fill=1).to(self.unpool.dtype) - 1
            (marks + place).store(machine.constant(1, torch.uint8), exists)
            gradient = (source + place).load(1) & wanted
            (self.small(machine, "target", item[0]) + at).store(gradient)


def unpooler(backend: Backend, unpool: Unpool, wide: bool, find_shortcut: FindShortcut) -> Unpooler:
    @cache
    def launch(kind: type[InOrder]) -> Launch:
        return backend.prepare(kind(unpool, wide=wide))

    def forward(
        input: Tensor, indices: Tensor, output: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        in_range = backend.allocate((), (), torch.int32).fill_(1)
        operands = input, output.zero_(), in_range, indices
        launch(Deposit)(*map(Tensor.data_ptr, operands))
        return in_range, (indices,)

    def backward(gradient: Tensor, result: Tensor, indices: Tensor) -> None:
        marks = backend.allocate((unpool.slabs * unpool.outputs,), (1,), torch.uint8).zero_()
        launch(Withdraw)(*map(Tensor.data_ptr, (gradient, result, marks, indices)))

    return Unpooler(forward, backward)
