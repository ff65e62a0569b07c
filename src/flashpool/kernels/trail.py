"""From a winner's label to its flat index, back through every pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch

from flashpool.layout import dense_strides
from flashpool.trace import Number, Value, dot, every, unravel, where, within
from flashpool.windows import Window, follow


@dataclass(frozen=True)
class Trail:
    """The operand "saved" starts with the labels of the last pass."""

    labels: torch.dtype
    indices: torch.dtype
    inner: int  # elements from one position of a plane to the next, in a dense input
    plane: int  # positions
    # Each pass before the last, the latest first, and how far its labels lie in front.
    earlier: tuple[tuple[tuple[Window, ...], int], ...]

    def index(self, windows: Sequence[Window], outputs: Sequence[Number], label: Value) -> Value:
        """For outputs of the last pass, which has these windows; -1 where no tap has won."""
        machine = label.machine
        flat, real = _winner(windows, outputs, label)
        for before, distance in self.earlier:
            counts = [window.count for window in before]
            real = every(real, within(flat, prod(counts)))  # a spare lane's may be anywhere
            tap = (machine.pointer("saved", self.labels) + (0 - distance)).gather(flat, real)
            flat, found = _winner(before, unravel(where(real, flat, 0), counts), tap)
            real = every(real, found)
        _, index = divmod(flat // self.inner, self.plane)
        return where(real, index, -1).broadcast(label.width)


def _winner(
    windows: Sequence[Window], outputs: Sequence[Number], label: Value
) -> tuple[Value, Number]:
    """Its place in the pass's source, if that were dense, and whether there is one."""
    machine, strides = label.machine, dense_strides([window.length for window in windows])
    positions, real = follow(windows, outputs, label.to(machine.lane_index))
    return machine.lift(dot(positions, strides), machine.lane_index), real
