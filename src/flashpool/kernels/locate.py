"""Locate: flat indices from the saved offsets, where the forward has not written them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from flashpool.kernels.access import Access
from flashpool.kernels.base import Kernel
from flashpool.kernels.trail import Trail
from flashpool.layout import dense_strides
from flashpool.trace import Machine, Number, ceil_div, dot
from flashpool.windows import Window


@dataclass(frozen=True)
class Locate(Kernel):
    windows: tuple[Window, ...]  # of the last pass
    trail: Trail
    width: int
    ahead: int  # see `Access`

    def cost(self) -> int:
        return 4 * prod(window.count for window in self.windows)

    def extents(self) -> list[Number]:
        *outer, last = (window.count for window in self.windows)
        return [*outer, ceil_div(last, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        counts, width = [window.count for window in self.windows], self.width
        item[-1] = item[-1] * width
        flat, inside = dot(item, dense_strides(counts)), machine.inside(item[-1], width, counts[-1])
        label = (machine.pointer("saved", self.trail.labels) + flat).load(width, inside)
        index = self.trail.index(self.windows, [*item[:-1], machine.ramp(item[-1], width)], label)
        Access(machine, [flat], width, inside, self.ahead).store(
            "target", self.trail.indices, index
        )
