"""Max unpooling of plain tensors: the kernels for one kind of call, chosen once and cached."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from flashpool.backend import Backend
from flashpool.errors import PoolError
from flashpool.kernels.base import Runtime
from flashpool.kernels.unpool import Unpool
from flashpool.layout import strides_in_format
from flashpool.pool import LARGEST
from flashpool.repeats import cached
from flashpool.schedule import CACHED_SCHEDULES, dense
from flashpool.stages import NARROW

type Geometry = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # size, stride, padding

_MOVED_AS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class UnpoolCall(NamedTuple):
    shape: tuple[int, ...]
    lengths: tuple[int, ...]  # of an output plane
    geometry: Geometry
    channels_last: bool
    dtype: torch.dtype
    index_dtype: torch.dtype


class Unpooling(ABC):
    """Trusts its callers, as a `Schedule` does, but takes tensors of any strides."""

    def __init__(self, call: UnpoolCall, backend: Backend) -> None:
        self.call, self.backend, leading = call, backend, call.shape[: -len(call.lengths)]
        self.output_shape = leading + call.lengths
        self.strides = strides_in_format(call.shape, call.channels_last)
        self.output_strides = strides_in_format(self.output_shape, call.channels_last)
        inputs, outputs = prod(call.shape), prod(self.output_shape)
        if outputs > LARGEST:
            raise PoolError(f"an output of shape {self.output_shape} has more than 2**60 elements")
        inner = call.shape[1] if call.channels_last else 1
        slabs = prod(leading) // inner
        sizes = Runtime(slabs), Runtime(inputs // slabs), Runtime(outputs // slabs)
        channels = Runtime(inner) if inner > 1 else 1
        unpool = Unpool(*sizes, channels, _MOVED_AS[call.dtype.itemsize], call.index_dtype)
        self._prepare(unpool, max(inputs, outputs) >= NARROW)

    def forward(self, input: Tensor, indices: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The output, and what backward needs: first of all, indices that give that output."""
        backend = self.backend
        output = backend.allocate(self.output_shape, self.output_strides, self.call.dtype)
        operands = dense(backend, input, self.strides), dense(backend, indices, self.strides)
        return output, self._scatter(*operands, output)

    def backward(self, gradient: Tensor, indices: Tensor, *saved: Tensor) -> Tensor:
        backend = self.backend
        result = backend.allocate(self.call.shape, self.strides, self.call.dtype)
        gradient = dense(backend, gradient, self.output_strides)
        self._gather(gradient, result, dense(backend, indices, self.strides), *saved)
        return result

    @abstractmethod
    def _prepare(self, unpool: Unpool, wide: bool) -> None: ...

    @abstractmethod
    def _scatter(self, input: Tensor, indices: Tensor, output: Tensor) -> tuple[Tensor, ...]:
        """Fills the output from dense tensors, and returns what to save."""

    @abstractmethod
    def _gather(self, gradient: Tensor, result: Tensor, indices: Tensor, *saved: Tensor) -> None:
        """Fills the input's gradient from dense tensors."""


@cached
@lru_cache(CACHED_SCHEDULES)
def unpooling_for(call: UnpoolCall, backend: Backend) -> Unpooling:
    return backend.unpooling(call, backend)
