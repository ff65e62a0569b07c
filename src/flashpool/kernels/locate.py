"""Locate: flat indices from the saved offsets, followed back through every pass."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import torch

from flashpool.kernels.access import Access
from flashpool.kernels.base import Kernel
from flashpool.layout import dense_strides
from flashpool.trace import Machine, Number, ceil_div, dot, every, where
from flashpool.windows import Window, follow


@dataclass(frozen=True)
class Locate(Kernel):
    passes: tuple[tuple[Window, ...], ...]  # over the same axes, in the order that they ran
    offsets_at: tuple[int, ...]  # where each pass's offsets start in the saved operand
    plane_strides: tuple[int, ...]  # what a step along each axis adds to an index
    saved: torch.dtype
    index_dtype: torch.dtype
    width: int
    ahead: int  # see `Access`

    def cost(self) -> int:
        return 4 * prod(window.count for window in self.passes[-1])

    def extents(self) -> list[Number]:
        *outer, last = (window.count for window in self.passes[-1])
        return [*outer, ceil_div(last, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        counts, width = [window.count for window in self.passes[-1]], self.width
        item[-1] = item[-1] * width
        flat, inside = dot(item, dense_strides(counts)), machine.inside(item[-1], width, counts[-1])
        positions = [*item[:-1], machine.ramp(item[-1], width)]
        real = inside
        for windows, start in reversed(list(zip(self.passes, self.offsets_at, strict=True))):
            saved = machine.pointer("saved", self.saved) + start
            if windows is self.passes[-1]:
                label = (saved + flat).load(width, inside)
            else:
                label = saved.gather(
                    dot(positions, dense_strides([w.count for w in windows])), real
                )
            positions, found = follow(windows, positions, label.to(machine.lane_index))
            real = every(real, found)
        index = machine.lift(dot(positions, self.plane_strides), machine.lane_index)
        index = where(real, index, -1).broadcast(width)
        Access(machine, [flat], width, inside, self.ahead).store("target", self.index_dtype, index)
