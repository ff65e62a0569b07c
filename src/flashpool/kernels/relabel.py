"""The inverse of `Locate` for one pass: offsets in the window from flat indices."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import torch

from flashpool.kernels.access import Access
from flashpool.kernels.base import Kernel
from flashpool.kernels.unpool import blank_index, lower_flag
from flashpool.layout import dense_strides
from flashpool.trace import Machine, Number, ceil_div, dot, every, maximum, unravel, where, within
from flashpool.windows import Window


@dataclass(frozen=True)
class Relabel(Kernel):
    """An index that is not one of its window's taps gets a label that no tap has."""

    windows: tuple[Window, ...]
    in_plane: tuple[bool, ...]  # whether an index counts along the axis
    index_dtype: torch.dtype
    saved: torch.dtype
    width: int
    ahead: int  # see `Access`
    reports_strays: bool  # whether such an index, unless it is blank, also zeroes the saved operand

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
        index = Access(machine, [flat], self.width, inside, self.ahead).load(
            "source", self.index_dtype
        )
        inputs = zip(windows, self.in_plane, strict=True)
        plane = [window.length if counted else 1 for window, counted in inputs]
        real = within(index.to(torch.int64), prod(plane))
        positions = unravel(where(real, index.to(machine.lane_index), 0), plane)
        taps: list[Number] = [0] * len(windows)
        for axis, output in enumerate([*item[:-1], machine.ramp(item[-1], self.width)]):
            if (window := windows[axis]).pooled:
                found: Number = False
                for place in _places(window, output, positions[axis]):  # any will do
                    tap, holds = _tap(window, output, place)
                    taps[axis], found = (
                        where(holds, tap, taps[axis]),
                        holds if found is False else found | holds,
                    )
                real = every(real, found)
        sizes = [window.size for window in windows]
        label = where(real, dot(taps, dense_strides(sizes)), prod(sizes))
        (machine.pointer("target", self.saved) + flat).store(label, inside)
        if self.reports_strays:
            stray = ~real & index.to(torch.int64).differs(blank_index(self.index_dtype))
            lower_flag(machine.pointer("saved", torch.int32), every(inside, stray))


def _tap(window: Window, output: Number, position: Number) -> tuple[Number, Number]:
    """Which of an output's taps is at a position, and whether any is."""
    start = window.start(output)
    inside = within(position - start, window.stop(output) - start)
    inside = every(inside, not window.overhangs or window.is_padded(position))
    tap, between = divmod(where(inside, position - start, 0), window.dilation)
    return tap, inside & between.equals(0)


def _places(window: Window, output: Number, position: Number) -> list[Number]:
    """Positions that hold an input or a copy of it, among them a tap of the output if any is."""
    last, start, dilation = window.length - 1, window.start(output), window.dilation
    if window.mode == "reflect":
        return [position, 0 - position, 2 * last - position]
    if window.mode != "replicate":
        return [position]
    beyond = start + ceil_div(maximum(position - start, 0), dilation) * dilation
    leading = position.equals(0) & (start <= position)
    return [
        position,
        where(leading, start, position),
        where(position.equals(last), beyond, position),
    ]
