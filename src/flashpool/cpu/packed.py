"""Packed: a tile whose lanes each hold whole rows, for a few channels or a very narrow image."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product

import torch

from flashpool.kernels.access import Access
from flashpool.kernels.jobs import JobKernel, View
from flashpool.kernels.patch import Coordinates, Patch
from flashpool.kernels.stencil import Stencil
from flashpool.kernels.tile import steps
from flashpool.trace import Machine, Number, State, ceil_div
from flashpool.windows import Window


@dataclass(frozen=True)
class Rows(Patch):
    """Lanes lie `run` rows apart along the last axis but one, so memory moves as one long row."""

    reach: range = range(0)  # of the rows that are read

    def positions(self, at: Coordinates) -> list[Number]:
        *outer, row, column = (origin + step for origin, step in zip(self.origin, at, strict=True))
        return [*outer, self.machine.ramp(row, self.lanes, self.run), column]

    def reader(self, columns: Iterable[int]) -> Callable[[Coordinates], State]:
        length = self.view.extents[-1]
        joined = self.joined().reader(range(self.reach.start * length, self.reach.stop * length))

        def read(at: Coordinates) -> State:
            if 0 <= at[-1] < length:
                return joined((*at[:-2], at[-2] * length + at[-1]))
            nowhere = self.machine.constant(0, torch.bool)
            return self.job.load(Access(self.machine, [], self.lanes, nowhere))

        return read

    def joined(self) -> Patch:
        """The same elements, with the last two axes as one."""
        (*outer, rows, length), strides = self.view
        view = View([*outer, rows * length], [*strides[:-2], 1])
        job = replace(self.job, windows=(*self.job.windows[:-2], Window.identity(rows * length)))
        origin = [*self.origin[:-2], self.origin[-2] * length]
        return Patch(
            self.machine, job, view, origin, self.lanes, self.run * length, ahead=self.ahead
        )


@dataclass(frozen=True)
class Packed(JobKernel):
    """The extents of the last axis are compiled in, and its rows follow each other with no gap."""

    lanes: int

    def extents(self) -> list[Number]:
        *outer, rows, _ = self._patch()
        sizes = *outer, rows * self.lanes
        return [*map(ceil_div, self.job.target.extents, sizes)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        job, patch = self.job, self._patch()
        item[-1] = item[-1] * self.lanes

        def rows(side: int, view: View) -> Rows:
            moves = [steps(job, window)[side] for window in job.windows[:-1]]
            origin = [*(number * move for number, move in zip(item, moves, strict=True)), 0]
            return Rows(machine, job, view, origin, self.lanes, moves[-1], ahead=self.ahead[side])

        source, target = rows(0, job.source), rows(1, job.target)
        stencil = Stencil(job, replace(target, reach=range(patch[-2])), map(range, patch))
        needed = [row for sources in stencil.tables[-2] for row in sources] or [0]
        result = stencil.results(replace(source, reach=range(min(needed), max(needed) + 1)))
        for outer in product(*map(range, patch[:-2])):
            inner = product(*map(range, patch[-2:]))
            target.joined().write(outer, [result((*outer, *at)) for at in inner])

    def _patch(self) -> list[int]:
        """A lane's extents in the target."""
        job = self.job
        return [*(steps(job, window)[1] for window in job.windows[:-1]), job.target.extents[-1]]
