"""The rules that set up each kernel on a CPU."""

from __future__ import annotations

from math import isqrt, prod

import torch

from flashpool.backend import Backend, Launch
from flashpool.cpu import launch
from flashpool.cpu.host import Host
from flashpool.cpu.slide import Slide
from flashpool.kernels.base import Kernel, Runtime
from flashpool.kernels.jobs import Job
from flashpool.kernels.reduce import Reduce
from flashpool.kernels.specialise import with_fixed_windows, with_free_windows
from flashpool.kernels.spread import Spread
from flashpool.kernels.tile import Tile, edges
from flashpool.trace import ceil_div


class CpuBackend(Backend):
    device = torch.device("cpu")
    needs_dense_rows = claims_in_order = True
    allocate = staticmethod(launch.allocate)

    def __init__(self, host: Host | None = None) -> None:
        self.host = host or Host.detect()

    def prepare(self, kernel: Kernel) -> Launch:
        return launch.prepare(kernel, self.host)

    def slide_sizes(self, along_rows: bool) -> range:
        return range(12, 4097)  # the scratch of a longer window would crowd a thread's stack

    def most_taps(self, outputs: int, along_rows: bool) -> int | None:
        if along_rows:
            return 1 << 14 if outputs < 64 else None
        return 256 if outputs < 4096 else None

    def row_width(self, length: int, dtype: torch.dtype) -> int:
        """A register's worth, or a half or a quarter of that if it covers the row."""
        full = self.host.vector_bytes // max(dtype.itemsize, 4)
        return next((n for n in (full // 4, full // 2) if n >= max(length, 4)), full)

    def tile(self, job: Job, alignment: int) -> Kernel:
        last = job.windows[-1]
        lanes = self.row_width(ceil_div(last.count, last.period), job.dtype)
        periods = [1] * len(job.windows)
        sharing = [i for i, w in enumerate(job.windows[:-1]) if w.reach > w.stride and w.period == 1]
        if sharing:
            periods[sharing[-1]] = 4 if job.windows[sharing[-1]].stride == 1 else 2
        runs = (last.period, last.stride) if job.backward else (last.stride, last.period)
        return Tile(with_fixed_windows(job), tuple(periods), lanes, *runs, edges(job, periods, lanes, True))

    def reduce(self, job: Job, alignment: int) -> Kernel:
        *outer, last = job.windows
        if last.pooled:
            width = self.row_width(last.size, job.dtype) if last.dilation == 1 else 1
        else:
            width = self._wide_row(job)
        loads = [*(window.size for window in outer), ceil_div(last.size, width)]
        block = Runtime(isqrt(prod(loads)) // 4 * 4) if prod(loads) > 256 else 0
        unroll = 4 if last.pooled else 1
        free = tuple(n if n == 1 else Runtime(n) for n in loads)
        return Reduce(with_free_windows(job), width, free, unroll, block)

    def spread(self, job: Job, alignment: int) -> Kernel:
        last = job.windows[-1]
        width = self.row_width(last.length, job.dtype) if last.pooled else self._wide_row(job)
        return Spread(with_free_windows(job), width, (0,) * len(job.windows))

    def slide(self, job: Job, alignment: int) -> Kernel:
        axis, window = next(pair for pair in enumerate(job.windows) if pair[1].pooled)
        if job.windows[-1].pooled:
            lanes, stretch = self.row_width(1 << 10, job.dtype), max(1024, window.size // 8 * 16)
        else:
            lanes = self._wide_row(job) if window.size <= 256 else self.row_width(1 << 10, job.dtype)
            stretch = window.size * ceil_div(32, window.size)
        return Slide(with_fixed_windows(job), axis, lanes, stretch)

    def _wide_row(self, job: Job) -> int:
        """Several registers side by side, to use more of each stretch of memory that is visited."""
        length = job.windows[-1].length
        width = self.row_width(length, job.dtype)
        return 4 * width if length >= 4 * width else width
