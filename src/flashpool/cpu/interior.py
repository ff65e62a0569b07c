"""A tile with a second body, free of masks, for the patches that are far from a row's ends."""

from __future__ import annotations

from dataclasses import dataclass, replace

from flashpool.kernels.tile import Edge, Tile, steps
from flashpool.trace import Machine, Number, ceil_div, where


@dataclass(frozen=True)
class InteriorTile(Tile):
    def work(self, machine: Machine, item: list[Number]) -> None:
        job, window, size = self.job, self.job.windows[-1], self.periods[-1] * self.lanes
        first, (source_step, target_step) = self.first_period(-1, item[-1]), steps(job, window)
        # Any margin is right, as an access beyond it keeps its mask.
        margin = ceil_div(window.reach, window.stride) * source_step
        edge = Edge(
            self.edges[-1].steps_back, size * source_step + margin, size * target_step, margin
        )
        inside = (
            (first * source_step >= margin)
            & (first * source_step + edge.source_safe <= job.source.extents[-1])
            & (first * target_step + edge.target_safe <= job.target.extents[-1])
        )
        for _ in machine.upto(where(inside, 1, 0).to(machine.index), 1):
            Tile.work(replace(self, edges=(*self.edges[:-1], edge)), machine, item)
        for _ in machine.upto(where(inside, 0, 1).to(machine.index), 1):
            Tile.work(self, machine, item)
