"""A thread's piece of a tensor, addressed by coordinates that are known while tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from flashpool.kernels.access import Access
from flashpool.kernels.edges import mended
from flashpool.kernels.jobs import Job, View
from flashpool.trace import (
    Machine,
    Number,
    Pointer,
    State,
    Value,
    dot,
    every,
    weave,
    where,
)

type Coordinates = tuple[int, ...]


@dataclass(frozen=True)
class Patch:
    """The elements around `origin`.

    A value holds the same element of `lanes` patches that follow each other along the last axis.
    Memory moves in runs of `run` elements per lane, which are unpacked in registers. So on a CPU
    the run is the distance between patches, and on a GPU it is what alignment allows.
    """

    machine: Machine
    job: Job
    view: View
    origin: Sequence[Number]
    lanes: int
    run: int
    padded: bool = False  # whether the windows' padding lies around it
    safe: Sequence[int] | None = None  # along each axis, coordinates in [0, safe) need no mask
    lead: int = 0  # nor do this many in front of the origin along the last axis
    ahead: Number = 0  # see `Access`
    fresh: Sequence[range] | None = None  # the coordinates that the patches before did not touch

    def positions(self, at: Coordinates) -> list[Number]:
        *outer, column = (origin + step for origin, step in zip(self.origin, at, strict=True))
        return [*outer, self.machine.ramp(column, self.lanes, self.run)]

    def to_originals(self, at: Coordinates) -> list[Number]:
        """Taps along each axis from a copy to its input, where the window holds both."""
        pairs = enumerate(zip(self.job.windows, self.positions(at), strict=True))
        return [
            window.to_source(position)
            if self.padded and window.holds_its_copies and not self._is_real(axis, at)
            else 0
            for axis, (window, position) in pairs
        ]

    def reader(self, columns: Iterable[int]) -> Callable[[Coordinates], State]:
        """Reads the job's fields at any of these columns, with as few loads as will do."""
        runs = self._runs(sorted(set(columns)))
        loaded: dict[tuple[Coordinates, int], State] = {}

        def read(at: Coordinates) -> State:
            row, (first, run) = at[:-1], runs[at[-1]]
            if (row, first) not in loaded:
                loaded[row, first] = self.job.load(self._access(row, first, run))
            return self._in_padding(
                at, tuple(f.phase(at[-1] - first, run) for f in loaded[row, first])
            )

        return read

    def write(self, row: Coordinates, results: Sequence[State], wanted: Number = True) -> None:
        """Stores the fields of columns 0, 1, ... of one row."""
        for first in range(0, len(results), self.run):
            fields = zip(*results[first : first + self.run], strict=True)
            woven = (weave([value.broadcast(self.lanes) for value in field]) for field in fields)
            self.job.store(self._access(row, first, self.run, wanted), tuple(woven))

    def _in_padding(self, at: Coordinates, fields: State) -> State:
        """The loads take the padding to go on for ever, but a last window may pass its end."""
        for axis, window in enumerate(self.job.windows):
            if self.padded and window.overhangs and not self._is_real(axis, at):
                there = window.is_padded(self.positions(at)[axis])
                fields = (where(there, fields[0], self.job.neutral),)
        return fields

    def _is_real(self, axis: int, at: Coordinates) -> bool:
        """Whether along this axis the element is known to lie in the tensor, in every lane."""
        count = (self.lanes - 1) * self.run + 1 if axis == len(at) - 1 else 1
        return self._is_safe(axis, at[axis], count)

    def _runs(self, columns: list[int]) -> dict[int, tuple[int, int]]:
        """For each column, the first column and the length of the run that holds it."""
        low, high, runs = columns[0], columns[-1], {}
        # Runs that start at 0 seldom need a mask, so they are taken unless they are more.
        more = high // self.run - low // self.run > (high - low) // self.run
        anchor = low if more and self.lanes > 1 else 0
        for number, members in groupby(columns, lambda column: (column - anchor) // self.run):
            wanted = list(members)
            first, run = anchor + number * self.run, self.run
            if self.lanes == 1:  # a halo needs only the aligned part that holds its columns
                run = min(run, 1 << ((wanted[0] - first) ^ (wanted[-1] - first)).bit_length())
                first = wanted[0] - (wanted[0] - first) % run
            elif first > 0:  # not to reach beyond the row for lanes that nothing reads
                first = max(wanted[-1] + 1 - run, 0)
            runs.update(dict.fromkeys(wanted, (first, run)))
        return runs

    def _is_safe(self, axis: int, step: int, count: int) -> bool:
        low = -self.lead if axis == len(self.origin) - 1 else 0
        return self.safe is not None and low <= step <= self.safe[axis] - count

    def _access(self, row: Coordinates, first: int, run: int, wanted: Number = True) -> Access:
        machine, view, at, width = self.machine, self.view, (*row, first), self.lanes * run
        masks, steps, mend = [wanted], [dot(self.origin, view.strides)], None
        for axis, (window, step) in enumerate(zip(self.job.windows, at, strict=True)):
            last, origin, stride = axis == len(row), self.origin[axis], view.strides[axis]
            count, offset = width if last else 1, step and step * stride
            copies = window.copies_edge and self.padded
            if self._is_safe(axis, step, count) or not (window.pooled or last):
                steps.append(offset)
            elif copies and count == 1:
                steps.append((window.source(origin + step) - origin) * stride)
            else:
                if copies:
                    mend = partial(self._mend, [*steps, 0 - origin * stride], every(*masks), step)
                masks.append(machine.inside(origin + step, count, view.extents[axis]))
                steps.append(offset if last else machine.guard(offset, masks[-1]))
        fresh = not self.fresh or all(map(range.__contains__, self.fresh, at))
        return Access(machine, steps, width, every(*masks), self.ahead if fresh else 0, mend)

    def _mend(
        self, to_row: list[Number], real: Number, first: int, value: Value, start: Pointer
    ) -> Value:
        ends = first < 0, not self._is_safe(-1, 0, max(first + value.width, 1))
        row, position = sum(to_row, start), self.origin[-1] + first
        return mended(self.job.windows[-1], row, position, value, real, ends)
