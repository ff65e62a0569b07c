"""Max unpooling of plain tensors: the kernels for one kind of call, chosen once and cached."""

from __future__ import annotations

from functools import cache, lru_cache, partial
from itertools import product
from math import prod

import torch
from torch import Tensor

from flashpool.arguments import extremes
from flashpool.backend import Backend
from flashpool.errors import PoolError
from flashpool.kernels.base import Runtime
from flashpool.kernels.unpool import Shortcut, Unpool
from flashpool.layout import dense_strides, strides_in_format
from flashpool.pool import LARGEST
from flashpool.repeats import cached
from flashpool.schedule import CACHED_SCHEDULES, dense
from flashpool.stages import NARROW
from flashpool.trace import ceil_div, dot
from flashpool.variants import FromIndices

Geometry = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # size, stride and padding

_MOVED_AS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_NEIGHBOURS = 27  # windows that overlap one, itself included; more cost as much as a table


class Unpooling:
    """Trusts its callers, as a `Schedule` does, but takes tensors of any strides."""

    def __init__(
        self,
        shape: tuple[int, ...],
        lengths: tuple[int, ...],
        geometry: Geometry,
        channels_last: bool,
        dtype: torch.dtype,
        index_dtype: torch.dtype,
        backend: Backend,
    ) -> None:
        self.shape, self.lengths, self.dtype, self.backend = shape, lengths, dtype, backend
        self.output_shape = shape[: -len(lengths)] + lengths
        self.strides = strides_in_format(shape, channels_last)
        self.output_strides = strides_in_format(self.output_shape, channels_last)
        inputs, outputs = prod(shape), prod(self.output_shape)
        if outputs > LARGEST:
            raise PoolError(f"an output of shape {self.output_shape} has more than 2**60 elements")
        inner = shape[1] if channels_last else 1
        slabs = prod(shape[: -len(lengths)]) // inner
        sizes = Runtime(slabs), Runtime(inputs // slabs), Runtime(outputs // slabs)
        channels = Runtime(inner) if inner > 1 else 1
        unpool = Unpool(*sizes, channels, _MOVED_AS[dtype.itemsize], index_dtype)
        shortcut = partial(_shortcut, self, geometry, index_dtype)
        self._rule = f"indices must be -1 or below {prod(lengths)}, the size of an output plane"
        self._kernels = backend.unpooler(unpool, max(inputs, outputs) >= NARROW, shortcut)

    def forward(self, input: Tensor, indices: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The output, and what backward needs: first of all, indices that give that output."""
        backend = self.backend
        output = backend.allocate(self.output_shape, self.output_strides, self.dtype)
        operands = dense(backend, input, self.strides), dense(backend, indices, self.strides)
        in_range, saved = self._kernels.forward(*operands, output)
        if input.is_cuda:
            torch._assert_async(in_range, self._rule)  # asking would wait for the device
        elif not in_range:
            flat = indices.long()
            raise PoolError(f"{self._rule}, got some from {flat.min()} to {flat.max()}")
        return output, saved

    def backward(self, gradient: Tensor, indices: Tensor, *saved: Tensor) -> Tensor:
        backend = self.backend
        result = backend.allocate(self.shape, self.strides, self.dtype)
        gradient = dense(backend, gradient, self.output_strides)
        self._kernels.backward(gradient, result, dense(backend, indices, self.strides), *saved)
        return result


unpooling_for = cached(lru_cache(CACHED_SCHEDULES)(Unpooling))


def _shortcut(call: Unpooling, geometry: Geometry, index_dtype: torch.dtype) -> Shortcut | None:
    """The backward of the max pool that fits these shapes, if its windows overlap little."""
    size, stride, padding = geometry
    spans = [ceil_div(taps, step) for taps, step in zip(size, stride, strict=True)]
    if prod(2 * span - 1 for span in spans) > _MOST_NEIGHBOURS:
        return None
    described = call.output_shape, call.output_strides, call.dtype, call.backend.device

    @cache
    def pooling(index_dtype: torch.dtype) -> FromIndices:
        pool = extremes("max", len(size), size, stride, padding)._replace(index_dtype=index_dtype)
        return FromIndices(pool, *described, True, True, reports_strays=True)

    def run(input: Tensor, indices: Tensor, output: Tensor, flag: int) -> None:
        schedule = pooling(indices.dtype)
        schedule.backward(input, schedule.offsets(indices, flag), None, output)

    try:
        schedule = pooling(index_dtype)
    except PoolError:
        return None
    if (schedule.output_shape, schedule.output_strides) != (call.shape, call.strides):
        return None
    steps = dense_strides(call.shape[-len(size) :])
    near = {dot(apart, steps) for apart in product(*(range(1 - span, span) for span in spans))}
    return Shortcut(run, tuple(sorted(distance for distance in near if distance > 0)))
