"""The kind of tile and the shape of its patch on a GPU. They come from sweeps on Hopper cards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod

from flashpool.gpu.machine import ACCESS_BYTES, PAIRED
from flashpool.gpu.realigned import VECTOR, RealignedTile
from flashpool.gpu.staged import StagedTile
from flashpool.gpu.widths import access_widths, realigned_width, vector_of
from flashpool.kernels.base import Threads
from flashpool.kernels.gradients import Route
from flashpool.kernels.jobs import Job
from flashpool.kernels.reductions import Extreme, Linear
from flashpool.kernels.specialise import with_fixed_windows
from flashpool.kernels.tile import Tile, edges, fitted, sharing, steps
from flashpool.trace import ceil_power, floor_power

SHARED_BYTES = 1 << 16  # that a program can count on


def best_tile(job: Job, alignment: int) -> Tile:
    widths, along_rows = access_widths(job, alignment), job.windows[-1].pooled
    if _realigns(job, alignment, *widths):
        patch = _realigned_patch(job, widths[1])
        threads = Threads(depth=2 if _bytes_moved(job, patch, 1) < 16 else 1)
        return RealignedTile(**vars(tile_of(job, alignment, patch, 1, threads)))
    periods, lanes = (_row_patch if along_rows else _channel_patch)(job, *widths)
    tile = tile_of(job, alignment, periods, lanes, Threads(depth=_depth(job, periods, lanes)))
    if along_rows and stores_poorly(job, widths[1]):
        return staged_of(job, alignment, _staged_patch(job)) or tile
    return tile


def tile_of(job: Job, alignment: int, periods: Sequence[int], lanes: int, threads: Threads) -> Tile:
    """A tile with this patch, and the widest accesses that suit it."""
    widths, moves = access_widths(job, alignment), steps(job, job.windows[-1])
    load_run, store_run = (
        gcd(n, periods[-1] * step) for n, step in zip(widths, moves, strict=True)
    )
    patch = tuple(periods), lanes, load_run, store_run, edges(job, periods, lanes, False)
    return Tile(unrolled_job(job), *patch, threads=threads)


def staged_of(job: Job, alignment: int, periods: Sequence[int]) -> StagedTile | None:
    """None if the patch or the rows do not suit staging."""
    tile = tile_of(job, alignment, periods, 1, Threads())
    across = tile.extents()[-1]
    block = 128 if across <= 20 else 256
    table = block * prod(map(ceil_power, tile.patch)) * job.writes.itemsize
    if len(periods) < 2 or prod(tile.patch[:-2]) > 1 or prod(tile.patch) > 64:
        return None
    if across > block - 16 or table > SHARED_BYTES or job.index_dtype:
        return None
    width = min(vector_of(job.writes), floor_power(job.target.extents[-1] + 1))
    return StagedTile(**vars(replace(tile, threads=Threads(block, group=block))), width=width)


def _bytes_moved(job: Job, periods: Sequence[int], lanes: int) -> int:
    inputs = prod(n * window.stride for n, window in zip(periods, job.windows, strict=True))
    return inputs * lanes * job.reads.itemsize


def _depth(job: Job, periods: Sequence[int], lanes: int) -> int:
    """Patches for each thread, so that it has enough bytes in flight."""
    moved = _bytes_moved(job, periods, lanes)
    if moved >= (16 if job.backward else 32) or (job.index_dtype and sharing(job)):
        return 1
    return 4 if moved <= 8 and _downsamples_rows(job) else 2


def _downsamples_rows(job: Job) -> bool:
    last = job.windows[-1]
    return last.stride >= max(last.reach, 2) and not (job.backward or sharing(job))


def _channel_patch(job: Job, loads: int, stores: int) -> tuple[list[int], int]:
    """Registers limit a patch of vectors, so a larger one gets narrower vectors."""
    periods, shared = [1] * len(job.windows), sharing(job)
    taps = prod(window.size for window in job.windows)
    lanes = loads if job.index_dtype and len(shared) > 1 and taps > 9 else gcd(loads, stores)
    if not shared:
        return periods, lanes
    if job.windows[shared[-1]].stride > 1:
        paired = job.saved and taps <= 27 and _compares_pairs(job)
        if taps <= 9 or job.backward or not job.saved or paired:
            periods[shared[-2:][0]] = 2
        if paired and taps > 9 and len(shared) == 2:
            periods[shared[-1]] = 2
        return periods, min(lanes, 4) if (job.backward or job.saved) and taps > 9 else lanes
    slow_to_compile = isinstance(job, Route) and taps > 16 and lanes > 2
    shape = (4 if slow_to_compile else 8,) if len(shared) == 1 else (4, 2) if taps <= 9 else (4, 1)
    if len(shared) == 2 and 9 < taps <= 25 and isinstance(job, Extreme) and job.saved:
        shape = 2 if job.index_dtype else 4, 2
    for axis, size in zip(shared[-2:], shape, strict=True):
        periods[axis] = fitted(job, axis, size)
    light = isinstance(job, Linear) and taps <= 9 and len(shared) == 2
    return periods, lanes if light else min(lanes, 4)


def _row_patch(job: Job, loads: int, stores: int) -> tuple[list[int], int]:
    periods, shared, last = [1] * len(job.windows), sharing(job), job.windows[-1]
    source_step, target_step = steps(job, last)
    periods[-1] = stores // gcd(stores, target_step)
    if not job.backward and last.stride > 1:
        periods[-1] = min(periods[-1], loads // gcd(loads, source_step), max(32 // last.stride, 1))
        periods[-1] = floor_power(periods[-1])
    # Two results side by side share their loads, which pays if they can share a store too.
    costly = len(shared) > 1  # enough work in common to pay for two stores
    strided = last.stride > 1 and (job.backward or (shared and not costly))
    apart = _downsamples_rows(job) and job.reads.itemsize == 2 and (job.saved or last.stride == 2)
    pairs = stores > 1 or not (job.index_dtype or strided or apart)
    if pairs and periods[-1] == last.period == 1 and last.stride <= 3:
        periods[-1] = 2
    taps, narrow = prod(w.size for w in job.windows), periods[-1] * source_step < 4 or loads < 4
    for axis in shared[-2:]:
        if job.windows[axis].stride == 1:
            one_thread_wide = job.target.extents[-1] * job.writes.itemsize <= ACCESS_BYTES
            tall = narrow and not job.index_dtype
            size = 2 if len(shared) > 1 or one_thread_wide else 8 if tall else 4
        elif job.backward:
            size = 1 if axis != shared[-1] else 4 if stores < 4 and taps <= 9 else 2
        else:
            size = 1 if taps > 9 else 2 if job.saved else 4 if narrow else 1
            size = 2 if axis != shared[-1] and taps <= 27 and _compares_pairs(job) else size
        periods[axis] = fitted(job, axis, size)
    return periods, 1


def _realigns(job: Job, alignment: int, loads: int, stores: int) -> bool:
    """Whether odd rows leave a tile waiting for its loads, and with instructions to spare."""
    last = job.windows[-1]
    odd = last.pooled and loads == job.strides[-1] == 1 and job.reads.itemsize == 2
    plain = last.period == last.dilation == 1 and not any(w.mode for w in job.windows)
    light = not (job.backward or job.saved or stores_poorly(job, stores))
    light &= len(sharing(job)) < 2 and last.stride <= last.size <= 2 * last.stride
    light &= last.size <= 4 or last.before == 0  # each element that may be padding costs a select
    return odd and plain and light and realigned_width(job, alignment) >= VECTOR


def _realigned_patch(job: Job, stores: int) -> list[int]:
    periods, last = [1] * len(job.windows), job.windows[-1]
    if last.size <= 4:
        periods[-1] = 4 if last.stride == 1 or (last.stride == 2 and stores >= 4) else 2
        for axis in sharing(job):
            periods[axis] = fitted(job, axis, 2)
    return periods


def stores_poorly(job: Job, stores: int) -> bool:
    """Whether the stores are much of the traffic, and would bring few bytes to each line."""
    if prod(job.target.extents) * 2 < prod(job.source.extents):
        return False
    return stores * job.writes.itemsize < 4 or stores % steps(job, job.windows[-1])[1] > 0


def _staged_patch(job: Job) -> list[int]:
    periods, window = [1] * len(job.windows), job.windows[-1]
    step = steps(job, window)[1]
    shape = (8, 6) if step == 3 else (8, 4) if step % 2 else (4, 8)
    dense = [axis for axis in sharing(job) if job.windows[axis].stride == window.stride == 1]
    if len(dense) > (0 if job.saved else 1):  # labels, or a third axis, take more registers
        shape = (4, 4) if job.backward and job.saved and window.size > 3 else (2, 8)
    if len(dense) == 1 and _compares_pairs(job):
        shape = 8, 2
    for axis, size in zip(reversed(range(len(periods))), reversed(shape), strict=False):
        if job.windows[axis].pooled:
            periods[axis] = fitted(job, axis, max(size // steps(job, job.windows[axis])[1], 1))
    return periods


def _compares_pairs(job: Job) -> bool:
    """Not with labels at stride 1 along rows, where forming the pairs costs more than they save."""
    last = job.windows[-1]
    shifting = job.saved and last.pooled and last.stride == 1
    return isinstance(job, Extreme) and job.reads in PAIRED and not shifting


def unrolled_job(job: Job) -> Job:
    """As a kernel takes it whose taps are all known while tracing."""
    if isinstance(job, Extreme):
        job = replace(job, paired=_compares_pairs(job))
    return with_fixed_windows(job)
