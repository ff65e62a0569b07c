"""The inverse of `Locate` for one pass: offsets in the window from flat indices."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import torch

from flashpool.kernels.base import Kernel
from flashpool.layout import dense_strides
from flashpool.trace import Machine, Number, ceil_div, dot, every, unravel, where, within
from flashpool.windows import Window


@dataclass(frozen=True)
class Relabel(Kernel):
    """An index that is not one of its window's taps gets a label that no tap has."""

    windows: tuple[Window, ...]
    in_plane: tuple[bool, ...]  # whether an index counts along the axis
    index_dtype: torch.dtype
    saved: torch.dtype
    width: int

    def cost(self) -> int:
        return 4 * prod(window.count for window in self.windows)

    def extents(self) -> list[Number]:
        *outer, last = (window.count for window in self.windows)
        return [*outer, ceil_div(last, self.width)]

    def work(self, machine: Machine, item: list[Number]) -> None:
        windows, counts = self.windows, [window.count for window in self.windows]
        item[-1] = item[-1] * self.width
        flat = dot(item, dense_strides(counts))
        inside = machine.inside(item[-1], self.width, counts[-1])
        index = (machine.pointer("source", self.index_dtype) + flat).load(self.width, inside)
        plane = [
            w.length if counted else 1 for w, counted in zip(windows, self.in_plane, strict=True)
        ]
        real = within(index.to(torch.int64), prod(plane))
        positions = unravel(where(real, index.to(machine.lane_index), 0), plane)
        taps: list[Number] = [0] * len(windows)
        for axis, output in enumerate([*item[:-1], machine.ramp(item[-1], self.width)]):
            if (window := windows[axis]).pooled:
                start = window.start(output)
                real = every(real, within(positions[axis] - start, window.stop(output) - start))
                taps[axis], between = divmod(
                    where(real, positions[axis] - start, 0), window.dilation
                )
                real = every(real, between.equals(0))
        sizes = [window.size for window in windows]
        label = where(real, dot(taps, dense_strides(sizes)), prod(sizes))
        (machine.pointer("target", self.saved) + flat).store(label, inside)
