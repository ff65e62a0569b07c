"""From passes to kernels: the job that each pass does, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch

from flashpool.adjoints import backward_jobs, names_originals
from flashpool.backend import ALIGNMENT, Backend, Request
from flashpool.kernels.access import widened
from flashpool.kernels.base import Kernel, Threads
from flashpool.kernels.edges import FEW_PADS
from flashpool.kernels.gradients import Renorm, Route, Runs, Share
from flashpool.kernels.jobs import Job
from flashpool.kernels.locate import Locate
from flashpool.kernels.reductions import Extreme, Indexed, Linear, Total
from flashpool.kernels.relabel import Relabel
from flashpool.kernels.specialise import free_trail, free_window
from flashpool.kernels.trail import Trail
from flashpool.layout import canonical, dense_strides
from flashpool.passes import Pass
from flashpool.pool import Pool
from flashpool.trace import ceil_div
from flashpool.windows import Window

NARROW = (1 << 31) - (1 << 20)  # positions below this fit in 32 bits, with room for a last vector
_FEW_CHANNELS = 7  # too few to fill a vector


class Stage(NamedTuple):
    kernel: Kernel
    dtype: torch.dtype  # of its target
    elements: int  # of its target
    saved_at: int = 0  # bytes into the saved buffer
    sparse: bool = False  # whether it needs a target of zeros
    request: Request | None = None


@dataclass(frozen=True)
class Stager:
    pool: Pool
    passes: Sequence[Pass]
    divisor: int
    dtype: torch.dtype
    saves: bool  # whether forward records what backward needs
    backend: Backend
    own_offsets: bool  # whether backward gets the offsets of this forward

    @property
    def saved_dtype(self) -> torch.dtype | None:
        taps = max(prod(window.size for window in step.windows) for step in self.passes)
        return saved_dtype(self.pool, self.dtype, taps) if self.saves else None

    @property
    def saved_starts(self) -> list[int]:
        """Where each pass's elements start in the saved buffer, and where they end."""
        counts = [prod(window.count for window in step.windows) for step in self.passes]
        earlier = [
            ceil_div(n, ALIGNMENT) * ALIGNMENT * bool(self.pool.extreme) for n in counts[:-1]
        ]
        return [0, *accumulate([*earlier, counts[-1]])]

    def trail(self, inner: int, plane: int) -> Trail:
        assert self.saved_dtype is not None and self.pool.index_dtype is not None
        *starts, last, _ = self.saved_starts
        pairs = zip(self.passes, starts, strict=False)
        earlier = tuple((_merged(step.windows), last - start) for step, start in pairs)
        return Trail(self.saved_dtype, self.pool.index_dtype, inner, plane, earlier[::-1])

    def forward(
        self, strides: Sequence[int], alignment: int, trail: Trail | None, keeps: bool
    ) -> list[Stage]:
        """With a trail, the last pass also writes the indices; see `Indexed`."""
        stages = []
        for number, step in enumerate(self.passes):
            if number:
                strides, alignment = _dense(step.windows), ALIGNMENT
            job = self._job(number, *canonical(step.windows, strides))
            if trail and number == len(self.passes) - 1:
                job = Indexed(**vars(job), trail=trail, keeps=keeps)
            stages.append(self.stage(number, step.algorithm, job, alignment))
        return stages

    def backward(self) -> list[Stage]:
        stages = []
        for number, step in reversed(list(enumerate(self.passes))):
            job = self._adjoint(self._job(number, _merged(step.windows), ()), number)
            for algorithm, each in backward_jobs(
                step.algorithm, job, self.backend, self.own_offsets
            ):
                stages.append(self.stage(number, algorithm, each, ALIGNMENT))
        return stages

    def locate(self, trail: Trail) -> Stage:
        windows = _merged(self.passes[-1].windows)
        width = self.backend.row_width(windows[-1].count, trail.indices)
        kernel = Locate(
            tuple(map(free_window, windows)),
            free_trail(trail),
            width,
            self.backend.ahead_bytes // trail.indices.itemsize,
            threads=_streaming(width),
            wide=_is_wide(windows, _dense(windows)) or _is_long(trail),
        )
        saved_at = self.saved_starts[-2] * trail.labels.itemsize
        return Stage(kernel, trail.indices, prod(window.count for window in windows), saved_at)

    def relabel(self, in_plane: Sequence[bool], reports_strays: bool) -> Stage:
        assert self.saved_dtype is not None and self.pool.index_dtype is not None
        ((_, windows, _),) = self.passes
        width = self.backend.row_width(windows[-1].count, torch.float32)
        kernel = Relabel(
            tuple(map(free_window, windows)),
            tuple(in_plane),
            self.pool.index_dtype,
            self.saved_dtype,
            width,
            self.backend.ahead_bytes // self.pool.index_dtype.itemsize,
            reports_strays,
            threads=_streaming(width),
            wide=_is_wide(windows, _dense(windows)),
        )
        return Stage(kernel, self.saved_dtype, self.saved_starts[-1])

    def _job(self, number: int, windows: tuple[Window, ...], strides: tuple[int, ...]) -> Job:
        pool, first, last = self.pool, number == 0, number == len(self.passes) - 1
        if pool.extreme:
            shared = windows, strides, self.dtype, self.dtype, self.saved_dtype
            absolute, renames = (
                first and pool.reduction == "lp",
                names_originals(self.passes[number]),
            )
            return Extreme(*shared, pool.extreme == "max", absolute, renames)
        reads, writes = (self.dtype if end else widened(self.dtype) for end in (first, last))
        job = Total(windows, strides, reads, writes, exponent=pool.power if first else 1)
        if not last:
            return job
        divisor, gain = self.divisor, prod(pool.size) if pool.reduction == "lp" else 1
        if divisor == gain:
            divisor = gain = 1
        return replace(job, saved=self.saved_dtype, divisor=divisor, gain=gain, degree=pool.power)

    def _adjoint(self, job: Job, number: int) -> Job:
        reads = self.dtype if number == len(self.passes) - 1 else widened(self.dtype)
        writes = widened(self.dtype) if number else self.dtype
        shared = job.windows, dense_strides(job.target.extents), reads, writes, job.saved
        if isinstance(job, Extreme):
            return Route(*shared, job.absolute)
        assert isinstance(job, Total)
        return (Renorm if self.pool.renorms else Share)(
            *shared, job.divisor, job.gain, job.exponent
        )

    def stage(self, number: int, algorithm: str, job: Job, alignment: int) -> Stage:
        sparse = isinstance(job, Runs) or algorithm == "sparse"
        elements = prod(job.lengths if isinstance(job, Runs) else job.target.extents)
        wide = _is_wide(job.windows, job.strides) or elements >= NARROW
        wide |= isinstance(job, Linear) and max(abs(job.divisor), job.gain) >= NARROW
        wide |= isinstance(job, Indexed) and _is_long(job.trail)
        request = Request(algorithm, _in_rows(job) if algorithm == "tile" else job, alignment)
        kernel = replace(self.backend.choose(request), wide=wide)
        saved_at = self.saved_starts[number] * job.saved.itemsize if job.saved else 0
        return Stage(kernel, job.writes, elements, saved_at, sparse, request)


def saved_dtype(pool: Pool, dtype: torch.dtype, taps: int = 1) -> torch.dtype | None:
    """Of what a forward keeps for each output. Offsets have room for a label that means no tap."""
    if not pool.extreme:
        return widened(dtype) if pool.reduction == "lp" and not pool.renorms else None
    kinds = (torch.uint8, torch.int16, torch.int32, torch.int64)
    return next(kind for kind in kinds if taps <= torch.iinfo(kind).max)


def _dense(windows: Sequence[Window]) -> tuple[int, ...]:
    """The strides of their input, if it is dense."""
    return dense_strides([window.length for window in windows])


def _merged(windows: Sequence[Window]) -> tuple[Window, ...]:
    """Over as few axes as a dense input allows."""
    return canonical(windows, _dense(windows))[0]


def _streaming(width: int) -> Threads:
    """With enough bytes in flight, for a kernel that makes one load and one store."""
    return Threads(depth=4 if width == 1 else 2)


def _in_rows(job: Job) -> Job:
    """A few channels become part of the row, if the windows along it are at stride 1."""
    *outer, channels = job.windows
    if not outer or channels.pooled or channels.length > _FEW_CHANNELS:
        return job
    row, (*strides, row_stride, stride) = outer.pop(), job.strides
    plain = row.pooled and row.stride == row.period == 1
    if not plain or row_stride != channels.length * stride or max(w.size for w in job.windows) > 16:
        return job
    if row.copies_edge and row.before + row.after > min(FEW_PADS, row.length // 16):
        return job  # too much of the row would be spent on its ends
    windows = *outer, row.interleaved(channels.length)
    return replace(job, windows=windows, strides=(*strides, stride))


def _is_long(trail: Trail) -> bool:
    return any(_is_wide(each, _dense(each)) or away >= NARROW for each, away in trail.earlier)


def _is_wide(windows: Sequence[Window], strides: Sequence[int]) -> bool:
    """Whether any position, label or offset that a kernel computes may need 64 bits."""
    ends = [
        max(w.length, w.count) + (w.before + w.after + w.reach + w.stride) * w.pooled
        for w in windows
    ]
    largest = [
        sum((end - 1) * stride for end, stride in zip(ends, strides, strict=True)),
        prod(ends),
        *(end * window.period for end, window in zip(ends, windows, strict=True)),
        *(window.count * window.stride + window.reach + window.period for window in windows),
    ]
    return max(largest) >= NARROW
