"""The launch settings that `Plan.tune` tries beside those that the rules choose."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from flashpool.gpu.patches import staged_of, tile_of
from flashpool.kernels.base import Kernel, Threads
from flashpool.kernels.jobs import Job
from flashpool.kernels.reduce import Reduce
from flashpool.kernels.spread import Spread
from flashpool.kernels.tile import Tile, sharing


def alternatives(job: Job, alignment: int, kernel: Kernel) -> Iterator[Kernel]:
    threads = kernel.threads
    if isinstance(kernel, Tile):
        for axis, factor in product([*sharing(job), -1][-2:], (0.5, 2)):
            periods = list(kernel.periods)
            periods[axis] = int(periods[axis] * factor) if job.windows[axis].pooled else 0
            if periods[axis]:
                yield tile_of(job, alignment, periods, kernel.lanes, Threads())
                if job.windows[-1].pooled and (staged := staged_of(job, alignment, periods)):
                    yield staged
        for depth, lanes in ((1, kernel.lanes), (2, kernel.lanes), (1, max(kernel.lanes // 2, 1))):
            yield tile_of(job, alignment, kernel.periods, lanes, Threads(depth=depth))
    elif isinstance(kernel, Reduce) and not kernel.block:
        for group, unroll in product(
            (threads.group // 2, threads.group, threads.group * 2), (2, 4, 8)
        ):
            if 0 < group * threads.spacing <= 1024:
                shared = Threads(max(128, group * threads.spacing), 1, group, threads.spacing)
                yield replace(kernel, unroll=unroll, threads=shared)
    elif isinstance(kernel, Spread):
        for depth, stack in ((1, 1), (2, 1), (4, 1), (1, 2), (1, 4), (1, 8)):
            yield replace(kernel, threads=Threads(depth=depth, stack=stack))
