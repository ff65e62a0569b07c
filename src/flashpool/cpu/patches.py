"""The shape of a tile's patch on a CPU. A larger one shares more work, until its values spill."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from flashpool.cpu.host import Host
from flashpool.kernels.gradients import Route
from flashpool.kernels.jobs import Job
from flashpool.kernels.reductions import Extreme
from flashpool.kernels.tile import comb_gap, fitted, sharing

_CROWDING_BYTES = 2048  # positions this far apart fall into the same few sets of the first cache


class Shape(NamedTuple):
    periods: tuple[int, ...]  # along each axis
    registers: int  # for each value


def shape_of(job: Job, host: Host, row_vectors: int) -> Shape:
    """`row_vectors`: how many hold a whole row of results."""
    axes, periods, few = sharing(job)[::-1], [1] * len(job.windows), host.registers < 32
    if not job.windows[-1].pooled:
        sizes, registers = (_in_few_registers if few else _of_channels)(job, axes)
    elif axes:
        sizes, registers = _of_rows(job, axes, few), 1
    else:  # several short rows share the loop's overhead
        short = row_vectors <= (4 if job.windows[-1].reach > job.windows[-1].stride else 1)
        stacked = short and len(job.windows) > 1 and job.windows[-2].stride <= 2
        axes, sizes, registers = [-2] * stacked, [4 if row_vectors == 1 else 2], 1
    for axis, size in zip(axes, sizes, strict=False):
        gap = comb_gap(job.windows[axis])
        rows = fitted(job, axis, size, gap)
        periods[axis] = rows * gap if rows > 1 else 1
    return Shape(tuple(periods), registers)


# Each of these gives periods for the axes along which windows overlap, the last axis first.


def _of_rows(job: Job, axes: list[int], few: bool) -> list[int]:
    window = job.windows[axes[0]]
    if window.stride > 1 and len(axes) == 1:
        return [2 if few and job.backward else 4]
    if window.stride > 1 and few and isinstance(job, Route):
        return []
    if window.stride > 1:
        return [2] if job.backward and not few else [2, 2]
    if few and isinstance(job, Route):
        return [4]
    if few and len(axes) > 1:
        return [4, 2]
    return [8]


def _of_channels(job: Job, axes: list[int]) -> tuple[list[int], int]:
    taps = prod(window.size for window in job.windows)
    dense = bool(axes) and job.windows[axes[0]].stride == 1
    sizes = [4, 4 if isinstance(job, Extreme) and taps > 9 else 2] if dense else [2, 2]
    return sizes, 4 if not axes else 1 if len(axes) > 1 and (dense or taps > 9) else 2


def _in_few_registers(job: Job, axes: list[int]) -> tuple[list[int], int]:
    """For channels. A register is half a cache line here, so a value takes two at least."""
    taps = prod(window.size for window in job.windows)
    dense = bool(axes) and job.windows[axes[0]].stride == 1
    if len(axes) < 2:
        return ([2 if isinstance(job, Route) else 4], 2) if dense and taps > 3 else ([], 4)
    if isinstance(job, Route):
        return [], 4 if dense else 2
    if dense and (isinstance(job, Extreme) or taps > 9):
        return [4 if taps > 25 else 2, 4 if taps > 9 else 2], 2
    crowded = job.strides[-2] * job.reads.itemsize >= _CROWDING_BYTES
    if crowded or (taps > 9 and not dense):
        return [], 4
    return [1, 2], 2
