"""The rules that set up each kernel on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, isqrt, prod

import torch

from flashpool.backend import Backend
from flashpool.gpu.machine import ACCESS_BYTES
from flashpool.gpu.slide import Slide
from flashpool.kernels.base import Kernel, Runtime, Threads
from flashpool.kernels.jobs import Job
from flashpool.kernels.reduce import Reduce
from flashpool.kernels.specialise import with_fixed_windows, with_free_windows
from flashpool.kernels.spread import Spread
from flashpool.kernels.tile import Tile, edges, steps
from flashpool.trace import ceil_div, dot

BUSY_THREADS = 1 << 17  # about what it takes to saturate the memory of a large GPU


class GpuRules(Backend):
    needs_dense_rows = False

    def slide_sizes(self, along_rows: bool) -> range:
        return range(17, 8193)

    def most_taps(self, outputs: int, along_rows: bool) -> int | None:
        if along_rows:
            return 1 << 14 if outputs < 512 else None
        return 256 if outputs < 1 << 14 else None

    def row_width(self, length: int, dtype: torch.dtype) -> int:
        return gcd(length, _vector(dtype))

    def tile(self, job: Job, alignment: int) -> Kernel:
        loads, stores = _access_widths(job, alignment)
        last, periods = job.windows[-1], [1] * len(job.windows)
        pooled = [axis for axis, window in enumerate(job.windows[:-1]) if window.pooled]
        lanes = 1 if last.pooled else gcd(loads, stores)
        if last.pooled:
            source_step, target_step = steps(job, last)
            periods[-1] = stores // gcd(stores, target_step)
            if not job.backward:
                periods[-1] = min(periods[-1], loads // gcd(loads, source_step))
        for axis in pooled[-1:] if last.pooled else pooled[-2:]:
            window = job.windows[axis]
            if window.period == 1 and window.reach > window.stride:
                periods[axis] = 4 if window.stride == 1 and last.pooled else 2
        moved = lanes * prod(n * w.stride for n, w in zip(periods, job.windows, strict=True))
        depth = max(min(32 // (moved * job.reads.itemsize), 4), 1)
        return tile_of(job, alignment, periods, lanes, Threads(depth=depth))

    def reduce(self, job: Job, alignment: int) -> Kernel:
        *outer, last = job.windows
        width, realign, spacing = _source_width(job, alignment, _vector(job.reads)), False, 1
        if not last.pooled:
            width = gcd(width, last.length)
            spacing = min(_ceil_power(last.length // width), 8)
        elif last.dilation > 1 or last.size < 8:
            width = 1
        else:
            edges = (last.size, last.stride, last.before) if last.period == 1 else (1,)
            span = dot([window.length - 1 for window in job.windows], job.strides) + 1
            widest = gcd(_vector(job.reads), alignment // job.reads.itemsize, span)
            realign = job.strides[-1] == 1 and gcd(width, *edges) < widest
            width = widest if realign else gcd(width, *edges)
        loads = [*(w.size for w in outer), ceil_div(last.size + (width - 1) * realign, width)]
        total = prod(loads)
        if total <= 16 and width == 1:
            return Reduce(with_free_windows(job), width, tuple(loads), total)
        items = prod(job.target.extents) // (1 if last.pooled else width)
        if last.pooled:
            group = 2 if total <= 8 else 8 if total <= 64 else 32
            group = 256 if total >= 512 and items * group < BUSY_THREADS else group
        else:
            group = next((n for n in (1, 8) if items * n >= BUSY_THREADS or total < 4 * n), 32)
        trips = ceil_div(total, 4 * group)
        block = Runtime(isqrt(trips) * 4 * group) if trips > 64 else 0
        threads = Threads(max(128, group * spacing), 1, group, spacing)
        free = tuple(Runtime(n) if w.pooled else 1 for n, w in zip(loads, job.windows, strict=True))
        return Reduce(with_free_windows(job), width, free, 4, block, realign, threads=threads)

    def spread(self, job: Job, alignment: int) -> Kernel:
        *outer, last = job.windows
        width = self.row_width(last.length, job.writes)
        covers = [*(window.most_covers() for window in outer), last.most_covers(width)]
        if last.pooled and last.is_partition() and last.size % width == 0:
            covers[-1] = 1
        fixed = tuple(n if n <= 2 else Runtime(n) for n in covers)
        return Spread(with_free_windows(job), width, fixed, threads=Threads(depth=2))

    def slide(self, job: Job, alignment: int) -> Kernel:
        axis, window = next(pair for pair in enumerate(job.windows) if pair[1].pooled)
        loads, stores = _access_widths(job, alignment)
        span = min(8 if window.size <= 512 else 16 if window.size <= 2048 else 32, window.size)
        span = _ceil_power(span + 1) // 2
        group = _ceil_power(window.size // span)
        if job.windows[-1].pooled:
            lanes, runs, spacing = 1, (gcd(loads, span), gcd(stores, span)), 1
        else:
            lanes, runs = gcd(loads, stores, 32 // span), (1, 1)
            spacing = min(8, 512 // group)
        threads = Threads(max(128, group * spacing), 1, group, spacing)
        return Slide(with_fixed_windows(job), axis, span, lanes, *runs, threads=threads)


def tile_of(job: Job, alignment: int, periods: Sequence[int], lanes: int, threads: Threads) -> Tile:
    """A tile with this patch, and the widest accesses that suit it."""
    widths, moves = _access_widths(job, alignment), steps(job, job.windows[-1])
    load_run, store_run = (gcd(n, periods[-1] * step) for n, step in zip(widths, moves, strict=True))
    patch = tuple(periods), lanes, load_run, store_run, edges(job, periods, lanes, False)
    return Tile(with_fixed_windows(job), *patch, threads=threads)


def _vector(dtype: torch.dtype) -> int:
    return min(ACCESS_BYTES // dtype.itemsize, 8)


def _ceil_power(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _source_width(job: Job, alignment: int, widest: int) -> int:
    """The widest load that is aligned at the start of every row, and does not pass its end."""
    *outer, last = job.strides
    aligned = gcd(widest, alignment // job.reads.itemsize, job.source.extents[-1], *outer)
    return aligned if last == 1 else 1


def _access_widths(job: Job, alignment: int) -> tuple[int, int]:
    widest = min(_vector(job.reads), _vector(job.writes))
    return _source_width(job, alignment, widest), gcd(widest, job.target.extents[-1])
