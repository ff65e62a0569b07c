"""A tile whose results pass through shared memory, so that they are stored as aligned vectors.

A store costs a request for each cache line that it touches, however few bytes it brings. Rows of
odd length and wide patches would spend several times what the memory needs.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from flashpool.gpu.machine import TritonMachine
from flashpool.kernels.access import Access
from flashpool.kernels.tile import Tile
from flashpool.trace import (
    Machine,
    Number,
    Value,
    ceil_div,
    ceil_power,
    dot,
    every,
    maximum,
    minimum,
    unravel,
    weave,
    where,
    within,
)


@dataclass(frozen=True)
class StagedTile(Tile):
    """A program computes whole bands of patches, which are one stretch of the flat target.

    Patches extend along the last two axes only, and rows have at least `width - 1` elements.
    """

    width: int  # elements per store

    def extents(self) -> list[Number]:
        return [ceil_div(prod(super().extents()[:-1]), self._bands())]

    def work(self, machine: Machine, item: list[Number]) -> None:
        assert isinstance(machine, TritonMachine)
        *outer, across = super().extents()
        first = item[0] * self._bands()
        stop = minimum(first + self._bands(), prod(outer))
        band, column = divmod(machine.member, across)
        _, results = self.compute(
            machine, [*unravel(minimum(first + band, stop - 1), outer), column]
        )

        # The first and the last vector may be shared with a neighbour. They go to threads 1 and 0.
        start, end, width = self._band_start(first), self._band_start(stop), self.width
        slots = [machine.member + turn * self.threads.block for turn in range(self._turns())]
        count = ceil_div(end, width) - start // width
        numbers = [where(slots[0].equals(0), count, slots[0]), *slots[1:]]
        vectors = [(start // width + minimum(number, count) - 1) * width for number in numbers]
        places = [place for at in vectors for place in self._places(at, first, stop)]
        rows = [[self.job.narrowed(state) for state in row] for row in results.values()]
        fields = [
            machine.look_up([[state[field] for state in row] for row in rows], places)
            for field in range(len(rows[0][0]))
        ]
        for turn, (slot, at) in enumerate(zip(slots, vectors, strict=True)):
            parts = [field[turn * width : (turn + 1) * width] for field in fields]
            whole = turn > 0 or (at >= start) & (at + width <= end)
            self.job.store(
                Access(machine, [at], width, every(slot < count, whole)), tuple(map(weave, parts))
            )
            for i in range(width * (turn == 0)):
                mine = every(slot < count, ~whole, within(at + i - start, end - start))
                self.job.store(Access(machine, [at, i], 1, mine), tuple(part[i] for part in parts))

    def _turns(self) -> int:
        """Vectors that each thread stores."""
        return int(ceil_div(prod(self.patch), self.width))

    def _bands(self) -> Number:
        """As many as the threads can compute, and can store with two vectors to spare."""
        block = self.threads.block
        threads = min(block, (block * self._turns() - 2) * self.width // prod(self.patch))
        return threads // super().extents()[-1]

    def _band_start(self, band: Value) -> Value:
        *_, height, length = self.job.target.extents
        plane, number = divmod(band, super().extents()[-2])
        return (plane * height + number * self.patch[-2]) * length

    def _places(self, at: Value, first: Value, stop: Value) -> list[Value]:
        """Where each element of a vector is in the table of `TritonMachine.look_up`."""
        *_, height, length = self.job.target.extents
        (*_, down, across), (*_, rows, columns) = super().extents(), self.patch
        pitch = ceil_power(columns)
        row, column = divmod(at, length)

        def row_start(row: Value) -> Value:
            plane, y = divmod(row, height)
            number = y // rows
            band = minimum(maximum(plane * down + number, first), stop - 1) - first
            top = self.first_period(-2, number) * (rows // self.periods[-2])
            return dot([y - top, band], [self.threads.block * pitch, across * pitch])

        here, below = row_start(row), row_start(row + 1)
        places = []
        for i in range(self.width):
            wraps = column >= length - i if i else False
            if pitch == columns:
                places.append(where(wraps, below + column - length, here + column) + i)
            else:
                x = where(wraps, column - length, column) + i
                thread = x * ceil_div(1 << 16, columns) >> 16  # x // columns, as both are small
                places.append(where(wraps, below, here) + x + thread * (pitch - columns))
        return places
