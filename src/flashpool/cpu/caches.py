"""How kernels meet the caches: what they fetch ahead, and what they write past them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import torch

from flashpool.cpu.host import Host
from flashpool.cpu.masked import CACHE_LINE
from flashpool.cpu.transposed import Transposed
from flashpool.cpu.walk import Walk
from flashpool.kernels.base import Kernel, Runtime
from flashpool.kernels.jobs import Job, JobKernel
from flashpool.kernels.spread import Spread
from flashpool.kernels.tile import Tile, steps
from flashpool.layout import dense_strides
from flashpool.trace import Machine, Number, ceil_div, dot

# How far ahead kernels prefetch. Several short rows at once defeat the hardware's prefetcher.
AHEAD_BYTES = 4096
_PREFETCHED_WINDOW = 1 << 17  # bytes; the most that is fetched in order while another is read
# Targets that would push their own source out of the last cache. For larger ones malloc maps fresh
# pages, which the system clears through the cache just before they are written.
_STREAMED_BYTES = range(20 << 20, 32 << 20)
_SWEPT_BYTES = 32 << 20  # a larger source comes from memory, which is fastest read in order
_SWEPT_LEAD = 320 << 10  # bytes; what is fetched must stay in L2 until its turn
_LONG_ROW_BYTES = 32 << 10
_BAND_VECTORS = 4096  # a larger band would leave L2 before its turn; L2 grows with the registers
_NEAR_BYTES = 512  # enough within the long rows of such a band
_FRACTION = 16  # bits


@dataclass(frozen=True)
class Swept(JobKernel):
    """Before each work item, fetches the item's share of the source in the order of memory."""

    inner: JobKernel
    lines: int  # for each work item, with `_FRACTION` bits after the point
    lead: int  # bytes

    @property
    def name(self) -> str:
        return self.inner.name

    def settings(self) -> str:
        return self.inner.settings()

    def extents(self) -> list[Number]:
        return self.inner.extents()

    def begin(self, machine: Machine) -> None:
        self.inner.begin(machine)

    def work(self, machine: Machine, item: list[Number]) -> None:
        first = dot(item, dense_strides(self.extents())) * self.lines
        ahead = machine.pointer("source", torch.uint8) + self.lead
        for line in machine.range(first >> _FRACTION, first + self.lines >> _FRACTION):
            machine.prefetch(ahead + line * CACHE_LINE, 1)
        self.inner.work(machine, item)


def swept(kernel: Kernel, job: Job) -> Kernel:
    """The kernel, fetching in order, if it reads all of a large source a few rows at a time."""
    extents, size = job.source.extents, prod(job.source.extents) * job.reads.itemsize
    pooled = [axis for axis, window in enumerate(job.windows) if window.pooled]
    if size <= _SWEPT_BYTES or not pooled or job.strides != dense_strides(extents):
        return kernel
    axis, window = pooled[0], job.windows[pooled[0]]
    if isinstance(kernel, Transposed):
        lead = kernel.lanes * job.strides[0]
    elif isinstance(kernel, Tile) or (isinstance(kernel, Walk) and job.windows[-1].pooled):
        periods = kernel.periods[axis] if isinstance(kernel, Tile) else 1
        rows = ((periods - 1) * window.stride + window.reach) // window.period
        lead = rows * job.strides[axis]
    else:
        return kernel
    lead, items = lead * job.reads.itemsize + AHEAD_BYTES, prod(kernel.extents())
    skips = any(each.size * each.period < each.stride for each in job.windows)
    if skips or lead > _SWEPT_LEAD or size < 4 * CACHE_LINE * items:
        return kernel
    lines = (size // CACHE_LINE << _FRACTION) // items
    inner = replace(kernel, ahead=(0, kernel.ahead[1]))
    return Swept(kernel.job, inner, Runtime(lines), Runtime(lead))


def streaming(kernel: Kernel, host: Host) -> Kernel:
    """The kernel with stores that bypass the caches, if it fills a large target line by line."""
    # On Zen 3, such stores to several places in turn take up to four times as long as plain ones.
    in_order = host.vector_bytes < CACHE_LINE
    streamed: JobKernel
    if isinstance(kernel, Tile) and not (in_order and prod(kernel.patch[:-1]) > 1):
        width, streamed = kernel.lanes * kernel.store_run, kernel
    elif type(kernel) is Spread and not in_order:
        width, streamed = kernel.width, kernel
    elif type(kernel) is Spread and (kernel.planes == 1 or kernel.extents()[-1] >= 4):
        width, streamed = kernel.width, replace(kernel, planes=1)  # a long row shares enough
    else:
        return kernel
    job = kernel.job
    extents, itemsize = job.target.extents, job.writes.itemsize
    whole_lines = width * itemsize >= CACHE_LINE and extents[-1] * itemsize % CACHE_LINE == 0
    # An input that is read beside the target needs the target's prefetch.
    if prod(extents) * itemsize not in _STREAMED_BYTES or not whole_lines or job.reads_input:
        return kernel
    return replace(streamed, streams=True, ahead=(kernel.ahead[0], 0))


def elements_ahead(dtype: torch.dtype) -> int:
    return AHEAD_BYTES // dtype.itemsize


def _whole_steps_ahead(step: int, dtype: torch.dtype) -> int:
    return Runtime(step * ceil_div(elements_ahead(dtype), step))


def along_window(job: Job) -> int:
    """For a thread that reads a window's rows. The hardware follows a long one better alone."""
    long = job.windows[-1].size * job.reads.itemsize >= _LONG_ROW_BYTES
    return 0 if long else elements_ahead(job.reads)


def next_strip(job: Job, width: int) -> int:
    """For a thread that walks down `width` columns of a window: what it will read next but one."""
    *outer, last = job.windows
    window = outer[-1].size * job.strides[-2] if outer else 0
    if (
        sum(each.pooled for each in outer) == 1
        and window * job.reads.itemsize <= _PREFETCHED_WINDOW
    ):
        return max(window, elements_ahead(job.reads))
    return (
        width
        if last.length > 2 * width or not outer
        else max(4 * job.strides[-2], elements_ahead(job.reads))
    )


def next_rows(job: Job, rows: int) -> int:
    """For a thread that reads this many rows side by side: whole such groups, and far enough."""
    return _whole_steps_ahead(max(rows * job.strides[-2], 1), job.reads)


def next_band(job: Job, periods: Sequence[int], host: Host) -> tuple[int, int]:
    """In the source and the target: a whole number of bands of patches ahead, and far enough."""
    rows = [axis for axis, window in enumerate(job.windows[:-1]) if window.pooled][-1:]

    def distance(side: int, strides: Sequence[int], dtype: torch.dtype) -> int:
        band = prod(periods[i] * steps(job, job.windows[i])[side] * strides[i] for i in rows) or 1
        if band * dtype.itemsize > _BAND_VECTORS * host.vector_bytes:
            return Runtime(_NEAR_BYTES // dtype.itemsize)
        return _whole_steps_ahead(band, dtype)

    return distance(0, job.strides, job.reads), distance(1, job.target.strides, job.writes)
