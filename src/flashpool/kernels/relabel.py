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
    borders: tuple[Window, ...]  # of each axis, if the windows are those of a padded input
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
        inputs = zip(self.borders or windows, self.in_plane, strict=True)
        plane = [window.length if counted else 1 for window, counted in inputs]
        real = within(index.to(torch.int64), prod(plane))
        positions = unravel(where(real, index.to(machine.lane_index), 0), plane)
        taps: list[Number] = [0] * len(windows)
        for axis, output in enumerate([*item[:-1], machine.ramp(item[-1], self.width)]):
            if (window := windows[axis]).pooled:
                places = (
                    _places(
                        self.borders[axis], positions[axis], window.start(output), window.dilation
                    )
                    if self.borders
                    else [positions[axis]]
                )
                found: Number = False
                for place in places:  # any will do: their gradients all fold into one input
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
    tap, between = divmod(where(inside, position - start, 0), window.dilation)
    return tap, inside & between.equals(0)


def _places(border: Window, position: Number, start: Number, dilation: Number) -> list[Number]:
    """Positions in the padded axis that hold an input, among them a tap from `start` if any is."""
    last = border.length - 1
    if border.mode == "reflect":
        return [place + border.before for place in (position, 0 - position, 2 * last - position)]
    own = position + border.before
    if border.mode != "replicate":
        return [own]
    beyond = start + ceil_div(maximum(own - start, 0), dilation) * dilation
    leading = position.equals(0) & (start <= own)
    return [own, where(leading, start, own), where(position.equals(last), beyond, own)]
