"""The kernels for one call on one kind of input, chosen once and cached."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from flashpool import backend as backends
from flashpool.backend import ALIGNMENT, Backend
from flashpool.errors import PoolError
from flashpool.kernels.trail import Trail
from flashpool.layout import (
    canonical,
    is_channels_last,
    memory_order,
    strides_in_format,
)
from flashpool.passes import Pass, single_pass, split
from flashpool.pool import LARGEST, Pool
from flashpool.program import Program, Slabs
from flashpool.stages import Stage, Stager
from flashpool.trace import ceil_div
from flashpool.windows import Window

CACHED_SCHEDULES = 4096

type OneStep = Callable[[Tensor, Tensor | None], Tensor]  # from a source and what is saved


class Schedule:
    """Trusts its callers: tensors must be of the shape, strides and dtype that it was built for."""

    one_offset = False  # whether each output must have one offset, not one for each pass

    def __init__(
        self,
        pool: Pool,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        aligned: bool,
        trains: bool,
        algorithm: str | None = None,
    ) -> None:
        self.pool, self.shape, self.strides, self.dtype = pool, tuple(shape), strides, dtype
        self.aligned = aligned
        self.output_shape = pool.output_shape(self.shape, dtype)
        if prod(self.output_shape) > LARGEST:
            raise PoolError(f"an output of shape {self.output_shape} has more than 2**60 elements")
        self.backend = backends.backend_for(device)
        self.channels_last = is_channels_last(shape, strides, pool.rank)
        self.output_strides = strides_in_format(self.output_shape, self.channels_last)
        self.gradient_strides = strides_in_format(shape, self.channels_last)
        self._trains, self._indexed = trains, False  # whether the last pass writes the indices
        self.keeps_input = trains and pool.reduction == "lp"
        self.saved_bytes = 0
        self.stager: Stager | None = None  # stays None if there is nothing to compute
        self.copies = False
        self._slabs, self._plane_stride, self._slab_saved = Slabs(), 0, 0
        self._allocate = self.backend.allocate
        self._order = memory_order(len(shape), self.channels_last)
        if prod(self.output_shape):
            self._choose_passes(trains or pool.index_dtype is not None, algorithm)
        plane = prod(self.output_shape) // self._slabs.total
        self._forward = self._program(self.forward_stages, self._plane_stride * dtype.itemsize)
        self._backward = self._program(self.backward_stages, plane * dtype.itemsize)
        self._locate = self._program(self.locate_stages, 0)
        self.pooled: Callable[..., Any] = self.forward  # of an input and what to save

    def _program(self, stages: Callable[[], list[Stage]], source_step: int) -> Program:
        return Program(stages, self.backend, self._slabs, source_step, self._slab_saved)

    def _choose_passes(self, saves: bool, algorithm: str | None) -> None:
        pool, shape = self.pool, self.shape
        pooled, divisor = pool.windows(shape[-pool.rank :])
        # A tap's copy changes no maximum, only which tap wins. All axes or none may do without
        # their copies, as a row that is not there has none to give.
        if pool.extreme and not saves and all(w.holds_its_copies for w in pooled if w.mode):
            pooled = [w.without_mode().clipped() if w.mode else w for w in pooled]
        windows = self._in_memory_order(pooled)
        # An integer average is truncated once, so its divisors cannot be shared among passes.
        divisible = self.dtype.is_floating_point or pool.reduction != "avg"
        offsets = saves and bool(pool.extreme)
        if offsets and self.one_offset:
            passes = [single_pass(windows, self.backend)]
        else:
            passes = split(windows, self.backend, offsets, divisible, algorithm)
        _, strides = canonical(passes[0].windows, [self.strides[i] for i in self._order])
        self.copies = self.backend.needs_dense_rows and strides[-1] != 1
        if len(passes) > 1 and pool.reduction != "lp" and (slab := self._slab(passes[0])):
            passes = [step._replace(windows=(*slab, *step.windows[len(slab) :])) for step in passes]
        parts = pool, passes, divisor, self.dtype, saves, self.backend
        self.stager = stager = Stager(*parts, own_offsets=not self.one_offset)
        # Slabs would each need their own part of the indices.
        self._indexed = bool(pool.index_dtype) and self._slabs.total == 1 and not self.one_offset
        if stager.saved_dtype and (self._trains or not self._indexed or len(passes) > 1):
            self._slab_saved = stager.saved_starts[-1] * stager.saved_dtype.itemsize
            self.saved_bytes = self._slab_saved * len(self._slabs.starts())

    def _slab(self, first: Pass) -> list[Window]:
        """The leading axes of as many planes or samples as the scratch should hold, if not all."""
        leading = 1 if self.channels_last else len(self.shape) - self.pool.rank
        total, scratch = prod(self.shape[:leading]), prod(w.count for w in first.windows) * 4
        if not self.backend.scratch_bytes or scratch <= self.backend.scratch_bytes or total == 1:
            return []
        slabs = ceil_div(total, max(self.backend.scratch_bytes * total // scratch, 1))
        self._slabs = Slabs(total, ceil_div(total, slabs))
        planes, _ = canonical(first.windows[:leading], self.strides[:leading])
        self.copies |= len(planes) > 1
        strides = self.gradient_strides if self.copies else self.strides
        (self._plane_stride,) = canonical(first.windows[:leading], strides[:leading])[1]
        return [*[Window.identity(1)] * (leading - 1), Window.identity(self._slabs.size)]

    def _in_memory_order(self, pooled: list[Window]) -> list[Window]:
        by_axis = [*map(Window.identity, self.shape[: -self.pool.rank]), *pooled]
        return [by_axis[axis] for axis in self._order]

    def forward_stages(self) -> list[Stage]:
        if self.stager is None:
            return []
        strides = self.gradient_strides if self.copies else self.strides
        alignment = ALIGNMENT if self.aligned or self.copies else self.dtype.itemsize
        in_order = [strides[axis] for axis in self._order]
        if self._slabs.total > 1:
            in_order[0 if self.channels_last else -self.pool.rank - 1] = self._plane_stride
        trail = self._trail(self.stager) if self._indexed else None
        return self.stager.forward(in_order, alignment, trail, self._trains)

    def backward_stages(self) -> list[Stage]:
        return self.stager.backward() if self.stager else []

    def locate_stages(self) -> list[Stage]:
        return [self.stager.locate(self._trail(self.stager))] if self.stager else []

    def _trail(self, stager: Stager) -> Trail:
        inner = self.shape[1] if self.channels_last else 1
        return stager.trail(inner, prod(self.shape[-self.pool.rank :]))

    def new_saved(self) -> Tensor | None:
        return self._allocate((self.saved_bytes,), (1,), torch.uint8) if self.saved_bytes else None

    def forward(
        self,
        input: Tensor,
        saved: Tensor | None = None,
        output: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Any:
        """The output, with the indices if the call returns them."""
        if output is None:
            output = self._allocate(self.output_shape, self.output_strides, self.dtype)
        if self.pool.index_dtype is None:
            self._fill(input, output, saved, None)
            return output
        if indices is None:
            indices = self._allocate(self.output_shape, self.output_strides, self.pool.index_dtype)
        saved = self.new_saved() if saved is None else saved
        self._fill(input, output, saved, indices)
        return output, indices if self._indexed else self.indices(saved, indices)

    def _fill(
        self, input: Tensor, output: Tensor, saved: Tensor | None, indices: Tensor | None
    ) -> None:
        if self.copies:
            input = dense(self.backend, input, self.gradient_strides)
        self._forward(input, output, _address(saved), _address(indices))

    def streamline(self) -> None:
        """Makes `pooled` take as few steps of Python as it can, which compiles the forward."""
        if self.pooled == self.forward and not (self.copies or self.pool.index_dtype):
            self.pooled = (
                self._in_one_step(self._forward, self.output_shape, self.output_strides)
                or self.forward
            )

    def backward_in_one_step(self) -> OneStep | None:
        """The backward of a gradient that `is_ready`, if that is one kernel and needs no input."""
        if self.keeps_input:
            return None
        return self._in_one_step(self._backward, self.shape, self.gradient_strides)

    def _in_one_step(
        self, program: Program, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> OneStep | None:
        if not (launch := program.only_launch()):
            return None
        allocate, dtype = self._allocate, self.dtype

        def run(source: Tensor, saved: Tensor | None = None) -> Tensor:
            target = allocate(shape, strides, dtype)
            launch(
                source.data_ptr(), target.data_ptr(), 0 if saved is None else saved.data_ptr(), 0
            )
            return target

        return run

    def indices(self, saved: Tensor | None, into: Tensor | None = None) -> Tensor:
        assert self.pool.index_dtype is not None
        if into is None:
            into = self._allocate(self.output_shape, self.output_strides, self.pool.index_dtype)
        if saved is not None:
            self._locate(saved, into, saved.data_ptr())
        return into

    def backward(
        self,
        gradient: Tensor,
        saved: Tensor | None,
        input: Tensor | None = None,
        into: Tensor | None = None,
    ) -> Tensor:
        if into is None:
            into = self._allocate(self.shape, self.gradient_strides, self.dtype)
        if self.stager is None:
            return into.zero_()
        gradient = dense(self.backend, gradient, self.output_strides)
        if input is not None:
            input = dense(self.backend, input, self.gradient_strides)
        self._backward(gradient, into, _address(saved), _address(input))
        return into


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dense(backend: Backend, tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The tensor, or a copy of it, with these strides and aligned."""
    if is_ready(tensor, strides):
        return tensor
    return backend.allocate(tuple(tensor.shape), strides, tensor.dtype).copy_(tensor.detach())


def is_ready(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether kernels can take the tensor in place of a fresh one with these strides."""
    own = tensor.stride()
    same = own == strides or all(
        size == 1 or a == b for size, a, b in zip(tensor.shape, own, strides, strict=True)
    )
    return same and tensor.data_ptr() % ALIGNMENT == 0 and not tensor.is_neg()


cached_schedule = lru_cache(CACHED_SCHEDULES)(Schedule)


def schedule_for(pool: Pool, input: Tensor, trains: bool) -> Schedule:
    aligned = input.data_ptr() % ALIGNMENT == 0
    return cached_schedule(
        pool, input.shape, input.stride(), input.dtype, input.device, aligned, trains
    )
