"""Which unpooling kernels run on a GPU, and the shortcut that spares most calls their work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod

import torch
from torch import Tensor

from flashpool.arguments import extremes
from flashpool.backend import Launch
from flashpool.errors import PoolError
from flashpool.gpu.unpool import (
    TABLE,
    ByInput,
    BySlab,
    Claim,
    Clear,
    Contest,
    IfNeeded,
    Place,
    Reclaim,
)
from flashpool.kernels.base import Kernel, Runtime, Threads
from flashpool.kernels.unpool import Unpool
from flashpool.layout import dense_strides
from flashpool.trace import ceil_div, dot
from flashpool.unpooling import Unpooling
from flashpool.variants import FromIndices

SHORTCUT_FROM = 1 << 20  # outputs; for fewer, its further launches cost more than the table
TINY_SLABS = 1024  # as many programs as a GPU runs at once
_TINY_OUTPUTS = 4096  # of a slab; a program is through them before another launch is ready
_MOST_NEIGHBOURS = 27  # windows that overlap one, itself included; more cost as much as a table


class GpuUnpooling(Unpooling):
    """The shortcut is a max pool's backward: right if the indices differ and fit their windows."""

    def _prepare(self, unpool: Unpool, wide: bool) -> None:
        backend, (size, stride, _) = self.backend, self.call.geometry
        self._owner, self._outputs = torch.int64 if wide else torch.int32, prod(self.output_shape)
        self._shortcut, self._contest, spans = None, None, [*map(ceil_div, size, stride)]
        if self._outputs >= SHORTCUT_FROM and prod(2 * n - 1 for n in spans) <= _MOST_NEIGHBOURS:
            self._shortcut = self._pooling(self._owner if max(spans) > 1 else unpool.index_dtype)
        deep = Threads(depth=2)
        if self._shortcut and max(spans) > 1:
            rivals = tuple(Runtime(n * unpool.inner) for n in self._rivals(spans))
            self._contest = backend.prepare(Contest(unpool, 1, rivals, wide=wide, threads=deep))
            unpool = replace(unpool, index_dtype=self._owner)
        few = backend.row_width(unpool.inputs, torch.int64)
        many = backend.row_width(unpool.outputs, self._owner)
        fill = Clear(unpool, many), Claim(unpool, few)
        self._forward = self._launches(unpool, (*fill, Place(unpool, many)), wide)
        self._backward = self._launches(unpool, fill, wide)
        reclaim = Reclaim(unpool, few, bool(self._shortcut), wide=wide, threads=deep)
        self._backward.append(backend.prepare(reclaim))

    def _launches(self, unpool: Unpool, steps: tuple[ByInput, ...], wide: bool) -> list[Launch]:
        kernels: Sequence[Kernel] = steps
        if self._shortcut:
            kernels = [IfNeeded(step) for step in steps]
        elif unpool.slabs <= TINY_SLABS and unpool.outputs <= _TINY_OUTPUTS:
            kernels = [BySlab(unpool, steps, threads=Threads(256, group=256))]
        return [self.backend.prepare(replace(kernel, wide=wide)) for kernel in kernels]

    def _pooling(self, index_dtype: torch.dtype) -> FromIndices | None:
        """The max pool from the output's shape to the input's, if there is one."""
        call = self.call
        described = self.output_shape, self.output_strides, call.dtype, self.backend.device
        try:
            pool = extremes("max", len(call.lengths), *call.geometry)
            pool = pool._replace(index_dtype=index_dtype)
            pooling = FromIndices(pool, *described, True, True, reports_strays=True)
        except PoolError:
            return None
        fits = (pooling.output_shape, pooling.output_strides) == (call.shape, self.strides)
        return pooling if fits else None

    def _rivals(self, spans: list[int]) -> list[int]:
        """How many positions later the windows are that overlap an input's."""
        steps = dense_strides(self.call.shape[-len(spans) :])
        near = {dot(apart, steps) for apart in product(*(range(1 - n, n) for n in spans))}
        return sorted(distance for distance in near if distance > 0)

    def _scatter(self, input: Tensor, indices: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        table = self._new_table()
        if self._contest:
            given = indices
            indices = self.backend.allocate(self.call.shape, self.strides, self._owner)
            self._contest(0, indices.data_ptr(), 0, given.data_ptr())
        if self._shortcut:
            offsets = self._shortcut.offsets(indices, table[0].fill_(1).data_ptr())
            self._shortcut.backward(input, offsets, None, output)
        for launch in self._forward:
            launch(input.data_ptr(), output.data_ptr(), table.data_ptr(), indices.data_ptr())
        return (indices, table[0].clone()) if self._shortcut else (indices,)

    def _gather(self, gradient: Tensor, result: Tensor, indices: Tensor, *saved: Tensor) -> None:
        table = self._new_table()
        if self._shortcut:
            table[0].copy_(saved[0])
        for launch in self._backward:
            launch(gradient.data_ptr(), result.data_ptr(), table.data_ptr(), indices.data_ptr())

    def _new_table(self) -> Tensor:
        return self.backend.allocate((TABLE + self._outputs,), (1,), self._owner)
