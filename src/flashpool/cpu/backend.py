"""The rules that set up each kernel on a CPU. They come from sweeps on x86 processors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import isqrt, prod

import torch

from flashpool.backend import Backend, Launch, Request
from flashpool.cpu import launch
from flashpool.cpu.caches import (
    AHEAD_BYTES,
    elements_ahead,
    next_band,
    next_strip,
    streaming,
    swept,
)
from flashpool.cpu.host import Host
from flashpool.cpu.packed import Packed
from flashpool.cpu.slide import Slide
from flashpool.cpu.transposed import Transposed, most_planes, planes_in_scratch, planes_last
from flashpool.cpu.unpool import unpooler
from flashpool.cpu.walk import Walk
from flashpool.kernels.base import Kernel, Runtime
from flashpool.kernels.jobs import Job, JobKernel
from flashpool.kernels.reduce import Reduce
from flashpool.kernels.reductions import Extreme
from flashpool.kernels.specialise import with_fixed_windows, with_free_windows
from flashpool.kernels.spread import Spread
from flashpool.kernels.tile import Tile, edges, fitted, sharing, steps
from flashpool.trace import ceil_div, floor_power
from flashpool.windows import Window

_SHORT_TAPS = 12  # along a row; fewer leave most lanes idle if they share one window


class CpuBackend(Backend):
    device = torch.device("cpu")
    needs_dense_rows = True
    unpooler = unpooler
    tile_taps = 49
    route_taps = 25
    ahead_bytes = AHEAD_BYTES
    scratch_bytes = 4 << 20
    allocate = staticmethod(launch.allocate)

    def __init__(self, host: Host | None = None) -> None:
        self.host = host or Host.detect()

    def prepare(self, kernel: Kernel) -> Launch:
        return launch.prepare(kernel, self.host)

    def slide_sizes(self, along_rows: bool) -> range:
        """The scratch of a longer window would crowd a thread's stack."""
        return range(7 if along_rows else 12, 4097)

    def most_taps(self, outputs: int, along_rows: bool) -> int | None:
        if along_rows:
            return 1 << 14 if outputs < 64 else None
        return 128 if outputs < 1 << 16 else None

    def row_width(self, length: int, dtype: torch.dtype, registers: int = 1) -> int:
        """As many registers as the row fills, up to `registers`; part of one if that covers it."""
        full = self.host.vector_bytes // max(dtype.itemsize, 4)
        while (
            registers > 1 and ceil_div(length, full * registers) * full * registers > 1.3 * length
        ):
            registers //= 2
        return next((n for n in (full // 4, full // 2) if n >= max(length, 4)), full * registers)

    def takes_rows_apart(self, windows: Sequence[Window]) -> bool:
        """Short windows are transposed, which a row allows where a plane is too large."""
        pooled, lanes = [w for w in windows if w.pooled], self.row_width(1 << 10, torch.float32)
        planes = prod(window.count for window in windows if not window.pooled)
        whole = min(planes, planes_in_scratch(pooled, 4)) >= lanes
        by_row = planes_in_scratch(pooled[-1:], 4) >= lanes
        worth_a_pass = prod(window.count for window in windows) >= 1024
        return pooled[-1].size < _SHORT_TAPS and by_row and worth_a_pass and not whole

    def choose(self, request: Request) -> Kernel:
        job, square = request.job, self.row_width(1 << 10, request.job.dtype)
        if request.algorithm == "tile" and _packs(job, square, self.host):
            return self.packed(job, square)
        registers = min(_across_planes(request, square), most_planes(job) // square)
        if not registers:
            return swept(streaming(super().choose(request)), job)
        lanes = square * floor_power(registers)
        inner = super().choose(request._replace(job=planes_last(job, lanes)))
        assert isinstance(inner, JobKernel)
        inner = replace(inner, ahead=(0, 0))
        return swept(Transposed(with_free_windows(job), inner, lanes, square), job)

    def tile(self, job: Job, alignment: int) -> Kernel:
        last, periods = job.windows[-1], [1] * len(job.windows)
        sizes, lanes = self._row_patch(job) if last.pooled else self._channel_patch(job)
        for axis, size in sizes:
            periods[axis] = fitted(job, axis, size)
        patch = tuple(periods), lanes, *steps(job, last), edges(job, periods, lanes, True)
        return Tile(with_fixed_windows(job), *patch, ahead=next_band(job, periods))

    def packed(self, job: Job, lanes: int) -> Kernel:
        fixed = with_fixed_windows(job)
        fixed = replace(fixed, windows=(*fixed.windows[:-1], job.windows[-1]))
        return Packed(fixed, lanes, ahead=(elements_ahead(job.reads), elements_ahead(job.writes)))

    def _row_patch(self, job: Job) -> tuple[Iterable[tuple[int, int]], int]:
        """Periods for some axes, and the lanes."""
        shared, across = sharing(job)[::-1], ceil_div(job.windows[-1].count, job.windows[-1].period)
        lanes = self.row_width(across, job.dtype)
        if not shared:
            short = len(job.windows) > 1 and across <= lanes and job.windows[-2].stride <= 2
            return [(-2, 4)] * short, lanes  # several short rows share the loop's overhead
        if job.windows[shared[0]].stride == 1:
            return [(shared[0], 8 if job.windows[shared[0]].dilation == 1 else 16)], lanes
        sizes = [4] if len(shared) == 1 else [2] if job.backward else [2, 2]
        return zip(shared, sizes, strict=False), lanes

    def _channel_patch(self, job: Job) -> tuple[Iterable[tuple[int, int]], int]:
        shared, taps = sharing(job)[::-1], prod(window.size for window in job.windows)
        dense = bool(shared) and job.windows[shared[0]].stride == 1
        sizes = [4, 4 if isinstance(job, Extreme) and taps > 9 else 2] if dense else [2, 2]
        registers = 4 if not shared else 1 if len(shared) > 1 and (dense or taps > 9) else 2
        lanes = self.row_width(job.windows[-1].count, job.dtype, registers)
        return zip(shared, sizes, strict=False), lanes

    def reduce(self, job: Job, alignment: int) -> Kernel:
        *outer, last = job.windows
        if last.pooled:
            width, ahead = (
                self.row_width(last.size, job.dtype) if last.dilation == 1 else 1,
                elements_ahead(job.reads),
            )
        else:
            width = self.row_width(last.length, job.dtype, 4 if job.saved else 8)
            ahead = next_strip(job, width)
        loads = [*(window.size for window in outer), ceil_div(last.size, width)]
        total = prod(loads)
        long_rows = last.pooled and (loads[-1] >= 16 or total == loads[-1])
        if max(loads) <= 256 and not long_rows:
            return Walk(with_free_windows(job), width, ahead=(Runtime(ahead), 0))
        if last.pooled and isinstance(job, Extreme) and loads[-1] >= 12 and width > 1:
            # A max waits longer for the one before than a sum does, so it needs more side by side.
            width = self.row_width(last.size, job.dtype, 4)
            loads[-1] = ceil_div(last.size, width)
        block = Runtime(isqrt(total) // 4 * 4) if total > 256 else 0
        free = tuple(Runtime(n) if w.pooled else 1 for n, w in zip(loads, job.windows, strict=True))
        prefetch = Runtime(ahead), 0
        return Reduce(with_free_windows(job), width, free, 1, block, ahead=prefetch)

    def spread(self, job: Job, alignment: int) -> Kernel:
        last = job.windows[-1]
        registers = 4 if not last.pooled or last.size >= 32 else 2
        width, covers = self.row_width(last.length, job.dtype, registers), (0,) * len(job.windows)
        planes, first = 1, job.windows[0]
        if len(job.windows) > 1 and not first.pooled:
            most = min((16 if last.pooled else 8) * self.row_width(1 << 10, job.dtype) // width, 8)
            fitting = (
                n
                for n in (most, 4, 3, 2)
                if n <= min(most, first.count) and -first.count % n * 4 < first.count
            )
            planes = next(fitting, 1)
        ahead = 0, elements_ahead(job.writes)
        return Spread(with_free_windows(job), width, covers, planes=planes, ahead=ahead)

    def slide(self, job: Job, alignment: int) -> Kernel:
        axis, window = job.first_pooled()
        if job.windows[-1].pooled:
            lanes = self.row_width(window.count, job.dtype, 1 if job.saved else 2)
            stretch = max(1024, window.size // 16 * 32)
            ahead = elements_ahead(job.reads), elements_ahead(job.writes)
        else:
            registers = 4 if window.size <= 512 else 1
            lanes = self.row_width(job.windows[-1].length, job.dtype, registers)
            stretch = window.size * ceil_div(32, window.size)
            ahead = lanes, lanes
        return Slide(with_fixed_windows(job), axis, lanes, stretch, ahead=ahead)


def _packs(job: Job, lanes: int, host: Host) -> bool:
    """Whether the last axis is so short that each lane should hold whole rows."""
    if len(job.windows) < 2 or any(w.mode or w.period > 1 for w in job.windows):
        return False
    *outer, rows, last = job.windows
    run = max(last.length, last.count) * rows.stride  # elements from one lane to the next
    shuffled = run if job.backward else run * ceil_div(rows.reach, rows.stride)
    few = shuffled <= (12 if job.backward or last.pooled else 8)
    few &= host.has_mask_registers or run.bit_count() == 1  # AVX2 is poor at other shuffles
    small = run * prod(max(w.reach, w.stride) for w in outer) * rows.reach <= 256 * rows.stride
    dense = job.strides[-2] == job.source.extents[-1]
    return few and small and dense and rows.stride > 1 and rows.count >= lanes


def _across_planes(request: Request, lanes: int) -> int:
    """The registers to fill with planes, or 0 where lanes along a row do better."""
    algorithm, job, last = request.algorithm, request.job, request.job.windows[-1]
    if not last.pooled or prod(max(w.length, w.count) for w in job.windows[1:]) < lanes:
        return 0
    if algorithm == "tile":
        across = ceil_div(last.count, last.period)
        filled = across / (ceil_div(across, lanes) * lanes)
        return filled <= 0.5 or (filled < 0.7 and last.size >= 5) or last.stride > 10
    if algorithm == "slide":
        return 2 * (last.length < 8 * lanes)
    if algorithm == "reduce":
        # Instructions for each output: it ends with a fold of its lanes, or starts with shuffles.
        taps, inputs = (
            prod(w.size for w in job.windows),
            prod(w.length / w.count for w in job.windows),
        )
        along = (45 if job.saved else 15) + 6 * taps // last.size * ceil_div(last.size, lanes)
        return (11 * inputs + 4 * taps) / lanes < along
    # Spread finds each input's windows anew, and needs many planes to share that.
    return 4 * (algorithm == "spread" and last.length < 2 * lanes and last.size < _SHORT_TAPS)
