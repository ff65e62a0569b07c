"""The rules that set up each kernel on a GPU. They come from sweeps on Hopper cards."""

from __future__ import annotations

from dataclasses import replace
from math import gcd, isqrt, prod

import torch

from flashpool.backend import Backend
from flashpool.gpu.machine import WARP
from flashpool.gpu.patches import best_tile, stores_poorly, unrolled_job
from flashpool.gpu.realigned import RealignedTile
from flashpool.gpu.slide import Slide
from flashpool.gpu.unpooling import GpuUnpooling
from flashpool.gpu.widths import access_widths, realigned_width, source_width, vector_of
from flashpool.kernels.base import Kernel, Runtime, Threads
from flashpool.kernels.gradients import Renorm, Share
from flashpool.kernels.jobs import Job
from flashpool.kernels.reduce import Reduce
from flashpool.kernels.specialise import with_free_windows
from flashpool.kernels.spread import Spread
from flashpool.kernels.tile import Tile, sharing
from flashpool.trace import ceil_div, ceil_power, floor_power
from flashpool.windows import TILE_TAPS

BUSY_THREADS = 1 << 17  # with several loads each in flight, enough to saturate a large GPU


class GpuRules(Backend):
    needs_dense_rows = False
    unpooling = GpuUnpooling
    tile_taps = 128
    route_taps = TILE_TAPS

    def slide_sizes(self, along_rows: bool) -> range:
        return range(17, 8193)

    def most_taps(self, outputs: int, along_rows: bool) -> int | None:
        if along_rows:
            return 1 << 14 if outputs < 512 else None
        return 256 if outputs < 1 << 14 else None

    def row_width(self, length: int, dtype: torch.dtype) -> int:
        return gcd(length, vector_of(dtype))

    def tile(self, job: Job, alignment: int) -> Kernel:
        tile, (loads, stores) = best_tile(job, alignment), access_widths(job, alignment)
        if _gains_nothing_from_a_patch(job, loads, stores) and type(tile) is not RealignedTile:
            return (self.spread if job.backward else self.reduce)(job, alignment)
        unstaged = job.windows[-1].pooled and stores_poorly(job, stores) and type(tile) is Tile
        spreads = job.backward and not (isinstance(job, Renorm) or any(w.mode for w in job.windows))
        if unstaged and spreads and tile.patch[-1] > 3 * tile.store_run:
            return self.spread(job, alignment)
        return replace(tile, preloads=_preloads(job))

    def reduce(self, job: Job, alignment: int) -> Kernel:
        *outer, last = job.windows
        width, realign = _reduce_loads(job, alignment)
        items = prod(job.target.extents) // (1 if last.pooled else width)
        if _fits_one_thread(job, items):
            sizes = tuple(window.size for window in job.windows)
            most = 4 if prod(sizes) <= 4 else 2 if prod(sizes) <= 16 else 1
            threads = Threads(stack=_stack(job, most if width == 1 else 1, items))
            unroll = 2 if job.saved and last.pooled and prod(sizes) > 8 else prod(sizes)
            return Reduce(with_free_windows(job), width, sizes, unroll, threads=threads)
        loads = [*(w.size for w in outer), ceil_div(last.size + (width - 1) * realign, width)]
        total = prod(loads)
        group = _group(job, total, items)
        spacing = 1 if last.pooled or group == 1 else min(8, ceil_power(last.length // width))
        several_axes = sum(window.pooled for window in job.windows) > 1
        unroll = 2 if total <= 16 or several_axes else 4 if last.pooled else 8
        if job.saved and several_axes and not last.pooled and total > 256:
            unroll = 4
        trips = ceil_div(total, unroll * group)
        block = Runtime(isqrt(trips) * unroll * group) if trips > 128 else 0
        threads = Threads(max(128, group * spacing), 1, group, spacing)
        free = tuple(Runtime(n) if w.pooled else 1 for n, w in zip(loads, job.windows, strict=True))
        return Reduce(with_free_windows(job), width, free, unroll, block, realign, threads=threads)

    def spread(self, job: Job, alignment: int) -> Kernel:
        *outer, last = job.windows
        elements, width = prod(job.target.extents), self.row_width(last.length, job.writes)
        widest = self.row_width(elements, job.writes)
        # Narrow stores will do where windows are short, or where planes share the way to them.
        narrow = last.size < 8 or (_stack(job, 4, elements) == 4 and (width > 1 or last.size < 16))
        wraps = last.pooled and 4 * width <= widest <= last.length and not narrow
        width = widest if wraps else width
        covers = [*(window.most_covers() for window in outer), last.most_covers(width)]
        if not last.pooled or (last.is_partition() and last.size % width == 0 and not wraps):
            covers[-1] = 1
        visits, unrolled = prod(covers) * (1 + wraps), prod(covers) <= 10
        most = 16 // width if width <= 2 else 4 if visits > 2 else 1
        stack = _stack(job, most if unrolled else 1, elements // width, width if wraps else 1)
        if outer and outer[0].pooled and visits == covers[-1] == 2:  # then rows share the way
            stack = _affordable(4, elements // width)
        fixed = tuple(n if n <= 2 or unrolled else Runtime(n) for n in covers)
        slab = 0 if not wraps else width if stack > 1 else Runtime(job.target.extents[0])
        threads = Threads(depth=2 if visits <= 2 and stack == 1 else 1, stack=stack)
        free = with_free_windows(job)
        return Spread(free, width, fixed, slab, threads=threads, preloads=_preloads(job))

    def slide(self, job: Job, alignment: int) -> Kernel:
        axis, window = job.first_pooled()
        loads, stores = access_widths(job, alignment)
        along_rows = job.windows[-1].pooled
        span = min(vector_of(job.reads), vector_of(job.writes)) if along_rows else 8
        span = max(span, ceil_power(ceil_div(window.size, 256 if along_rows else 32)))
        span = min(span, 32 if window.size > 2048 else 16, floor_power(window.size))
        group = ceil_power(window.size // span)
        if along_rows:
            lanes, runs, spacing = 1, (gcd(loads, span), gcd(stores, span)), 1
        else:
            # With labels, more lanes are no faster.
            lanes, runs = gcd(loads, stores, 2 if job.saved else 8, max(32 // span, 1)), (1, 1)
            spacing = min(
                max(256 // group, 16 if job.saved else 8), 512 // group, WARP // min(lanes, 2)
            )
        threads = Threads(max(128, group * spacing), 1, group, spacing)
        return Slide(unrolled_job(job), axis, span, lanes, *runs, threads=threads)


def _preloads(job: Job) -> bool:
    """Whether the source is a small part of the traffic, and fits in L2 with room to spare."""
    source, target = prod(job.source.extents), prod(job.target.extents)
    return (
        job.backward and 8 * source <= target and 1 << 15 < source * job.reads.itemsize <= 8 << 20
    )


def _gains_nothing_from_a_patch(job: Job, loads: int, stores: int) -> bool:
    """Windows that are far apart share little, so a tile pays only by its vector accesses."""
    last, overlaps = job.windows[-1], len(sharing(job))
    if not last.pooled:  # a period of uneven bins is too much for one thread
        return not job.backward and _fits_one_thread(job, prod(job.target.extents) // loads)
    if last.stride <= 2 or any(window.mode for window in job.windows):
        return False
    if job.backward:  # an odd stride would have to stage rows that are aligned as they are
        return isinstance(job, Share) and last.stride % 2 == 1 and stores == 8 and overlaps > 0
    scalars = last.period > 1 or (loads == 1 and overlaps == 1)
    return (scalars and _fits_one_thread(job, 0)) or (loads == 1 and last.size >= last.stride > 13)


def _fits_one_thread(job: Job, items: int) -> bool:
    """Whether the windows are many and so small that threads would spend more on sharing one."""
    last, taps = job.windows[-1], prod(window.size for window in job.windows)
    if last.pooled:
        return last.count > 1 and last.size < 8 and taps <= 128
    return taps <= 36 and 2 * items >= BUSY_THREADS and any(w.period > 1 for w in job.windows)


def _affordable(most: int, items: int) -> int:
    """As many work items for each thread as still fill the GPU."""
    return floor_power(max(min(most, 2 * items // BUSY_THREADS), 1))


def _stack(job: Job, most: int, items: int, slab: int = 1) -> int:
    """Planes (or slabs of them) for each thread, of which few may go to waste."""
    first, stack = job.windows[0], _affordable(most, items)
    while stack > 1 and (
        first.pooled or len(job.windows) == 1 or -first.count % (stack * slab) * 6 > first.count
    ):
        stack //= 2
    return stack


def _group(job: Job, loads: int, items: int) -> int:
    """Threads for each window: enough to fill cache lines and the GPU, with loads for them all."""
    *outer, last = job.windows
    caps = ((8, 4), (32, 8), (256, 32)) if last.pooled else ((8, 4), (64, 8), (1024, 16))
    most = next((cap for upto, cap in caps if loads <= upto), 256 if last.pooled else 32)
    if last.pooled and 16 < loads <= 32 and 32 * items < BUSY_THREADS:
        most = 16  # so few threads wait on each trip, and should make only one
    least = 1 if loads <= 4 else 16 if last.pooled else 4
    if last.pooled and job.saved and any(window.pooled for window in outer):
        least = min(least, 8)  # merging winners costs more than merging sums
    if last.pooled and loads <= 64 and (last.reach > last.stride or any(w.pooled for w in outer)):
        least = floor_power(max(loads // 8, 1))  # neighbouring windows fill the lines
    return min(max(ceil_power(ceil_div(BUSY_THREADS, items)), least), most)


def _reduce_loads(job: Job, alignment: int) -> tuple[int, bool]:
    """Their width, and whether they must start before the window to be aligned."""
    last, width = job.windows[-1], source_width(job, alignment, vector_of(job.reads))
    if not last.pooled:
        return width, False
    if last.dilation > 1 or last.size < 8 or job.strides[-1] != 1:
        return 1, False
    width = gcd(width, last.size, last.stride, last.before) if last.period == 1 else 1
    widest = realigned_width(job, alignment)
    return max(width, widest), width < widest
