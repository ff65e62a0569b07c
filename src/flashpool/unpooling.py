"""Max unpooling of plain tensors: the kernels for one kind of call, cached."""

from __future__ import annotations

from functools import cache, lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from flashpool.arguments import extremes
from flashpool.backend import Backend
from flashpool.errors import PoolError
from flashpool.kernels.base import Runtime
from flashpool.kernels.unpool import Shortcut, Unpool, Unpooler
from flashpool.layout import dense_strides, strides_in_format
from flashpool.pool import LARGEST
from flashpool.repeats import cached
from flashpool.schedule import CACHED_SCHEDULES
from flashpool.stages import NARROW
from flashpool.trace import ceil_div, dot
from flashpool.variants import FromIndices

Geometry = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # size, stride and padding

_MOVED_AS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_NEIGHBOURS = 27  # windows that overlap one, itself included; more cost as much as a table


class Unpooling(NamedTuple):
    shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    geometry: Geometry
    channels_last: bool
    dtype: torch.dtype
    index_dtype: torch.dtype
    backend: Backend


@cached
@lru_cache(CACHED_SCHEDULES)
def unpooler_for(call: Unpooling) -> Unpooler:
    inputs, outputs = prod(call.shape), prod(call.output_shape)
    if outputs > LARGEST:
        raise PoolError(f"an output of shape {call.output_shape} has more than 2**60 elements")
    inner = call.shape[1] if call.channels_last else 1
    slabs = prod(call.shape[: -len(call.geometry[0])]) // inner
    sizes = Runtime(slabs), Runtime(inputs // slabs), Runtime(outputs // slabs)
    channels = Runtime(inner) if inner > 1 else 1
    unpool = Unpool(*sizes, channels, _MOVED_AS[call.dtype.itemsize], call.index_dtype)
    return call.backend.unpooler(unpool, max(inputs, outputs) >= NARROW, _shortcut(call))


def _shortcut(call: Unpooling) -> Shortcut | None:
    """The backward of the max pool that fits these shapes, if its windows overlap little."""
    size, stride, padding = call.geometry
    spans = [ceil_div(taps, step) for taps, step in zip(size, stride, strict=True)]
    if prod(2 * span - 1 for span in spans) > _MOST_NEIGHBOURS:
        return None
    strides = strides_in_format(call.output_shape, call.channels_last)

    @cache
    def pooling(index_dtype: torch.dtype) -> FromIndices:
        pool = extremes("max", len(size), size, stride, padding)._replace(index_dtype=index_dtype)
        described = call.output_shape, strides, call.dtype, call.backend.device
        return FromIndices(pool, *described, True, True, reports_strays=True)

    def run(input: Tensor, indices: Tensor, output: Tensor, flag: int) -> None:
        schedule = pooling(indices.dtype)
        schedule.backward(input, schedule.offsets(indices, flag), None, output)

    try:
        schedule = pooling(call.index_dtype)
    except PoolError:
        return None
    if (schedule.output_shape, schedule.channels_last) != (call.shape, call.channels_last):
        return None
    steps = dense_strides(call.shape[-len(size) :])
    near = {dot(apart, steps) for apart in product(*(range(1 - span, span) for span in spans))}
    return Shortcut(run, tuple(sorted(distance for distance in near if distance > 0)))
