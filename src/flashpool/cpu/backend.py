"""The rules that set up each kernel on a CPU. They come from sweeps on x86 processors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt, prod

import torch

from flashpool.backend import Backend, Launch, Request
from flashpool.cpu import launch
from flashpool.cpu.accumulate import Accumulate
from flashpool.cpu.caches import (
    AHEAD_BYTES,
    along_window,
    elements_ahead,
    next_band,
    next_rows,
    next_strip,
    streaming,
    swept,
)
from flashpool.cpu.host import Host
from flashpool.cpu.interior import InteriorTile
from flashpool.cpu.masked import CACHE_LINE
from flashpool.cpu.packed import Packed
from flashpool.cpu.patches import shape_of
from flashpool.cpu.slide import Slide
from flashpool.cpu.transposed import (
    Transposed,
    by_plane,
    most_planes,
    planes_in_scratch,
    planes_last,
)
from flashpool.cpu.unpool import CpuUnpooling
from flashpool.cpu.walk import Walk
from flashpool.kernels.base import Kernel, Runtime
from flashpool.kernels.gradients import Replicated
from flashpool.kernels.jobs import Job, JobKernel
from flashpool.kernels.specialise import with_fixed_windows, with_free_windows
from flashpool.kernels.spread import Spread
from flashpool.kernels.tile import Tile, edges, sharing, steps
from flashpool.trace import ceil_div, floor_power
from flashpool.windows import Window

_SHORT_TAPS = 12  # along a row; fewer leave most lanes idle if they share one window


class CpuBackend(Backend):
    device = torch.device("cpu")
    needs_dense_rows = True
    unpooling = CpuUnpooling
    tile_taps = 49
    route_taps = 25
    splits_crowds = True
    ahead_bytes = AHEAD_BYTES
    stream_bytes = CACHE_LINE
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

    def row_width(
        self, length: int, dtype: torch.dtype, registers: int = 1, waste: float = 0.3
    ) -> int:
        """As many registers as the row fills, up to `registers`; part of one if that covers it."""
        full = self.host.lanes(dtype)

        def suits(width: int) -> bool:
            cheap = length >= width or self.host.has_mask_registers  # else each access is masked
            return cheap and -length % width <= waste * length

        while registers > 1 and not suits(full * registers):
            registers //= 2
        return next((n for n in (full // 4, full // 2) if n >= max(length, 4)), full * registers)

    def _side_by_side(self, job: Job) -> int:
        """The most registers for a value that a loop carries; a label takes as many again."""
        paired = job.saved or isinstance(job, Replicated)
        return 2 if paired and self.host.registers < 32 else 4

    def takes_rows_apart(self, windows: Sequence[Window], offsets: bool) -> bool:
        pooled, lanes = [w for w in windows if w.pooled], self.host.lanes(torch.float32)
        if prod(window.count for window in windows) < 1024:  # not worth a pass
            return False
        if offsets and pooled[-1].size > pooled[-1].stride and pooled[-1].period == 1:
            return True  # the backward then asks the windows of one axis at a time
        # Short windows are transposed, which a row allows where a plane is too large.
        planes = prod(window.count for window in windows if not window.pooled)
        whole = min(planes, planes_in_scratch(pooled, 4)) >= lanes
        by_row = planes_in_scratch(pooled[-1:], 4) >= lanes
        return pooled[-1].size < _SHORT_TAPS and by_row and not whole

    def takes_rows_last(self, windows: Sequence[Window]) -> bool:
        row, large = windows[-1], prod(window.length for window in windows) >= 1 << 20
        short = 8 <= row.size < 32 and row.length >= 24  # it ends with a fold of few vectors' lanes
        even = all(window.period == 1 for window in windows)  # else each image has its own kernels
        return (large and short and even) or super().takes_rows_last(windows)

    def choose(self, request: Request) -> Kernel:
        job, square = request.job, self.host.lanes(request.job.dtype)
        if request.algorithm == "tile" and _packs(job, square, self.host):
            return self.packed(job, square)
        planar = job if request.algorithm == "tile" else by_plane(job)
        wanted = _across_planes(request.algorithm, planar, square, self.host)
        if not (registers := min(wanted, most_planes(planar) // square)):
            return swept(streaming(super().choose(request), self.host), job)
        job, lanes = planar, square * floor_power(registers)
        inner = super().choose(request._replace(job=planes_last(job, lanes)))
        assert isinstance(inner, JobKernel)
        inner = replace(inner, ahead=(0, 0))
        whole = tuple(prod(view.extents[1:]) >= square for view in (job.source, job.target))
        return swept(Transposed(with_free_windows(job), inner, lanes, square, whole), job)

    def tile(self, job: Job, alignment: int) -> Kernel:
        last = job.windows[-1]
        if self._loops_do_better(job):
            return (self.spread if job.backward else self.reduce)(job, alignment)
        across = ceil_div(last.count, last.period)
        periods, registers = shape_of(job, self.host, ceil_div(across, self.host.lanes(job.dtype)))
        lanes = self.row_width(across, job.dtype, registers)
        patch = periods, lanes, *steps(job, last), edges(job, periods, lanes, True)
        kind = InteriorTile if self._has_interior(job, lanes) else Tile
        ahead = next_band(job, periods, self.host)
        return kind(with_fixed_windows(job), *patch, ahead=ahead, combs=True)

    def _loops_do_better(self, job: Job) -> bool:
        """Large windows that share nothing: a loop takes wider vectors of channels than a tile."""
        last, windows = job.windows[-1], job.windows
        if self.host.registers >= 32 or last.pooled or last.length < 64 or sharing(job):
            return False
        plain = not any(w.mode or (job.backward and w.period > 1) for w in windows)
        return plain and prod(window.size for window in windows) >= 16

    def _has_interior(self, job: Job, lanes: int) -> bool:
        """Whether most patches of a row could do without masks, and those are slow."""
        last = job.windows[-1]
        halo = last.pooled and (last.reach > last.stride or last.before > 0) and last.period == 1
        long = last.count >= 4 * (lanes + last.reach)
        quick = prod(window.size for window in job.windows) <= 16  # to compile, twice over
        return halo and long and quick and not self.host.has_mask_registers

    def packed(self, job: Job, lanes: int) -> Kernel:
        fixed = with_fixed_windows(job)
        fixed = replace(fixed, windows=(*fixed.windows[:-1], job.windows[-1]))
        return Packed(fixed, lanes, ahead=(elements_ahead(job.reads), elements_ahead(job.writes)))

    def reduce(self, job: Job, alignment: int) -> Kernel:
        if _accumulates(job):
            return self.accumulate(job)
        *outer, last = job.windows
        full, unroll = self.host.lanes(job.dtype), 1
        # Several results side by side hide the wait for each.
        if last.pooled:
            vectors = last.size // full
            registers = 1 if vectors < 8 else 2 if vectors < 24 else self._side_by_side(job)
            width = self.row_width(last.size, job.dtype, registers) if last.dilation == 1 else 1
            ahead = along_window(job)
        else:
            width = self.row_width(last.length, job.dtype, 4 if job.saved else 8)
            ahead = next_strip(job, width)
            unroll = 4 if width <= 2 * full and outer and outer[-1].size >= 16 else 1
        blocks = (*(_block(window.size, 1) for window in outer), _block(last.size, width))
        back = not last.pooled and last.length >= width
        free, prefetch = with_free_windows(job), (ahead and Runtime(ahead), 0)
        return Walk(free, width, blocks, unroll, ahead=prefetch, steps_back=back)

    def accumulate(self, job: Job) -> Kernel:
        # Several rows in one page would confuse the hardware's prefetcher.
        unroll = 4 if job.saved or job.strides[-2] * job.reads.itemsize >= 2048 else 1
        width, ahead = 2 * self.host.lanes(job.dtype), (next_rows(job, unroll), 0)
        return Accumulate(with_free_windows(job), width, unroll, ahead=ahead)

    def spread(self, job: Job, alignment: int) -> Kernel:
        last, planes, full = job.windows[-1], 1, self.host.lanes(job.dtype)
        registers = 4 if not last.pooled or last.size >= 32 else 2
        # Finding the windows takes longer than storing a few channels twice.
        width = self.row_width(last.length, job.dtype, registers, 0.3 if last.pooled else 0.5)
        job = by_plane(job) if width < 4 * full else job
        if len(job.windows) > 1 and not (first := job.windows[0]).pooled:
            most = min((16 if last.pooled else 8) * full // width, 8)
            # Planes that two threads both write cost far more than their share.
            fitting = (n for n in (most, 4, 3, 2) if -first.count % n * 8 < first.count)
            planes = next((n for n in fitting if n <= min(most, first.count)), 1)
        free, covers, back = with_free_windows(job), (0,) * len(job.windows), last.length >= width
        ahead = 0, elements_ahead(job.writes)
        return Spread(free, width, covers, planes=planes, ahead=ahead, steps_back=back)

    def slide(self, job: Job, alignment: int) -> Kernel:
        axis, window = job.first_pooled()
        if job.windows[-1].pooled:
            registers = 1 if job.saved and self.host.has_mask_registers else 2
            lanes = self.row_width(window.count, job.dtype, registers)
            stretch = max(1024, window.size // 16 * 32)
            ahead = elements_ahead(job.reads), elements_ahead(job.writes)
        else:
            registers = self._side_by_side(job) if window.size <= 512 else 1
            lanes = self.row_width(job.windows[-1].length, job.dtype, registers)
            count, most = job.target.extents[axis], window.size * ceil_div(32, window.size)
            stretch = Runtime(ceil_div(count, ceil_div(count, most)))  # even, for the threads
            ahead = lanes, lanes
        return Slide(with_fixed_windows(job), axis, lanes, stretch, ahead=ahead)


def _block(taps: int, step: int) -> int:
    """Taps for each partial sum of a long axis: whole trips, even of an unrolled loop."""
    loads = ceil_div(taps, step)
    return Runtime(isqrt(loads) // 4 * 4 * step) if loads > 256 else 0


def _accumulates(job: Job) -> bool:
    """Whether one long window runs over many channels. A longer sum needs partial results."""
    *outer, channels = job.windows
    if channels.pooled or channels.length < 96 or [w for w in outer if w.pooled] != outer[-1:]:
        return False
    bound_by_memory = job.saved is not None or job.reads.itemsize >= 4
    return bound_by_memory and any(
        24 <= w.size <= 512 and not (w.before or w.mode) for w in outer[-1:]
    )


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


def _across_planes(algorithm: str, job: Job, lanes: int, host: Host) -> int:
    """The registers to fill with planes, or 0 where lanes along a row do better."""
    last = job.windows[-1]
    small = prod(max(w.length, w.count) for w in job.windows[1:]) < lanes
    if small or algorithm in ("sparse", "fold"):
        return 0
    if not last.pooled:  # a few channels, which the planes then multiply
        return 2 * last.length <= lanes and any(window.pooled for window in job.windows)
    if algorithm == "tile":
        across = ceil_div(last.count, last.period)
        filled = across / (ceil_div(across, lanes) * lanes)
        if across < lanes and last.stride == 1 < last.size and not host.has_mask_registers:
            return 1  # every access would need a mask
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
    return 4 * (last.length < 2 * lanes and last.size < _SHORT_TAPS)
