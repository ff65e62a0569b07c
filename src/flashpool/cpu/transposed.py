"""Planes side by side in the lanes, for rows too short or windows too uneven to fill a vector.

A thread copies a few planes into its scratch with the planes as the fastest axis, runs a
channels-last kernel there, and copies the results back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from flashpool.cpu.machine import LlvmMachine
from flashpool.kernels.access import Access, widened
from flashpool.kernels.gradients import Runs
from flashpool.kernels.jobs import Job, JobKernel
from flashpool.kernels.reductions import Indexed
from flashpool.layout import dense_strides
from flashpool.trace import Machine, Number, Pointer, Value, ceil_div, stepping_back
from flashpool.windows import Window

SCRATCH_BYTES = 512 << 10  # for a thread's planes of the source and of the target together


@dataclass(frozen=True)
class Transposed(JobKernel):
    """The job's first axis counts the planes, each of which is dense.

    The last work item steps back to end with the planes.
    """

    inner: JobKernel  # for `planes_last` of the job
    lanes: int
    square: int  # the side of the blocks that are transposed in registers
    whole: tuple[bool, ...]  # whether a plane of the source, and of the target, fills a block

    def extents(self) -> list[Number]:
        return [ceil_div(self.job.windows[0].count, self.lanes)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        assert isinstance(machine, LlvmMachine)
        job = self.job
        first = stepping_back(item[0], self.lanes, job.windows[0].count)
        read, written = {"source": job.reads}, {"target": job.writes}
        if job.saved and (not isinstance(job, Indexed) or job.keeps):
            (read if job.backward else written)["saved"] = job.saved
        if job.index_dtype:
            written["input"] = job.index_dtype
        room = SCRATCH_BYTES // job.dtype.itemsize + self.square * self.lanes
        scratch = {name: machine.scratch(widened(t), room) for name, t in (read | written).items()}
        for name, dtype in read.items():
            for rows, columns in self._blocks(machine, 0, first, scratch[name]):
                values = _transpose([row.load(name, dtype) for row in rows])
                for column, value in zip(columns, values, strict=True):
                    column.store(value)
        with machine.redirected(scratch):
            self.inner.begin(machine)
            for part in machine.loops(self.inner.extents()):
                self.inner.work(machine, part)
        for name, dtype in written.items():
            for rows, columns in self._blocks(machine, 1, first, scratch[name]):
                values = _transpose([column.load(self.square) for column in columns])
                for row, value in zip(rows, values, strict=True):
                    row.store(name, dtype, value)

    def _blocks(
        self, machine: LlvmMachine, which: int, first: Number, scratch: Pointer
    ) -> Iterator[tuple[list[Access], list[Pointer]]]:
        """A loop over squares: their rows in a tensor, and their columns in the scratch."""
        view = (self.job.source, self.job.target)[which]
        side, (_, *plane), stride = self.square, view.extents, view.strides[0]
        positions, ahead = prod(plane), self.lanes * stride
        for group, block in machine.loops([self.lanes // side, ceil_div(positions, side)]):
            lane = group * side
            at = stepping_back(block, side, positions) if self.whole[which] else block * side
            inside = self.whole[which] or machine.inside(at, side, positions)
            corner = (first + lane) * stride + at
            yield (
                [Access(machine, [corner, i * stride], side, inside, ahead) for i in range(side)],
                [scratch + (at * self.lanes + lane) + i * self.lanes for i in range(side)],
            )


def by_plane(job: Job) -> Job:
    """The same job with an axis of planes, if the first axis' windows each cover such a plane."""
    (first, *rest), (step, *strides) = job.windows, job.strides
    if not (first.pooled and first.is_partition() and rest) or first.counted or first.mode:
        return job
    whole = Window.sliding(first.size, 1, first.size, first.size)
    outermost = step if job.backward else step * first.size
    windows = Window.identity(first.count), whole, *rest
    return replace(job, windows=windows, strides=(outermost, step, *strides))


def most_planes(job: Job) -> int:
    """How many the job has and the scratch holds; 0 if it cannot be transposed."""
    planes, *plane = job.windows
    if planes.pooled or isinstance(job, Runs) or job.reads_input or not job.dtype.is_floating_point:
        return 0
    if job.strides[1:] != dense_strides(job.source.extents)[1:]:
        return 0
    if isinstance(job, Indexed):
        if job.trail.earlier:
            return 0  # their labels are not in the scratch
        if (job.trail.inner, job.trail.plane) != (1, prod(job.source.extents[1:])):
            return 0  # an index would also count along the first axis
    return min(planes.count, planes_in_scratch(plane, job.dtype.itemsize))


def planes_in_scratch(plane: Sequence[Window], itemsize: int) -> int:
    positions = prod(w.length for w in plane) + prod(w.count for w in plane)
    return SCRATCH_BYTES // (positions * itemsize)


def planes_last(job: Job, lanes: int) -> Job:
    """The job on the scratch."""
    *plane, last = job.windows[1:]
    channels = Window.identity(lanes * (1 if last.pooled else last.length))
    windows = (*plane, *[last] * last.pooled, channels)
    strides = dense_strides([w.count if job.backward else w.length for w in windows])
    reads, writes = widened(job.reads), widened(job.writes)
    if isinstance(job, Indexed):
        job = replace(job, trail=replace(job.trail, inner=lanes))
    return replace(job, windows=windows, strides=strides, reads=reads, writes=writes)


def _transpose(rows: list[Value]) -> list[Value]:
    """First within blocks of 16 bytes and then the blocks, as those shuffles are the cheapest."""
    side = len(rows)
    block = min(16 // rows[0].dtype.itemsize, side)
    zipped = [i // block * block + i % block // 2 + i % 2 * side for i in range(side)]
    unzipped = [i // block * 2 * block + i % block for i in range(side)]
    for first in range(0, side, block):
        part = rows[first : first + block]
        for _ in range(block.bit_length() - 1):
            pairs = zip(part[: block // 2], part[block // 2 :], strict=True)
            part = [_pick(pair, zipped, shift) for pair in pairs for shift in (0, block // 2)]
        rows[first : first + block] = part
    for first in range(block):
        part = rows[first::block]
        for _ in range(len(part).bit_length() - 1):
            pairs = zip(part[::2] * 2, part[1::2] * 2, strict=True)
            part = [
                _pick(pair, unzipped, block * (2 * i >= len(part))) for i, pair in enumerate(pairs)
            ]
        rows[first::block] = part
    return rows


def _pick(pair: tuple[Value, Value], picks: list[int], shift: int) -> Value:
    picked = tuple(pick + shift for pick in picks)
    return pair[0].machine.node("shuffle", pair[0].dtype, len(picks), *pair, picked)
