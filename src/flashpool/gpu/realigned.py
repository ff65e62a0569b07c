"""A tile for 16-bit rows that start anywhere. It loads aligned vectors and shifts them into place.

A GPU keeps only so many loads in flight, however few bytes each of them asks for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch

from flashpool.kernels.access import Access, start_of, widened
from flashpool.kernels.patch import Coordinates, Patch
from flashpool.kernels.tile import Tile
from flashpool.trace import Number, State, Value, ceil_div, maximum, minimum, where

VECTOR = 4  # elements in each load, which are two words


@dataclass(frozen=True, kw_only=True)
class _Loaded(Access):
    """An element of the source that is already in a register."""

    bits: Value

    def load(self, operand: str, dtype: torch.dtype, fill: float | None = 0) -> Value:
        return where(self.mask, self.bits.view(dtype), fill or 0).to(widened(dtype))


class _RealignedPatch(Patch):
    def reader(self, columns: Iterable[int]) -> Callable[[Coordinates], State]:
        wanted = sorted(columns)

        @cache
        def stretch(row: Coordinates) -> list[Value]:
            first = sum(self._access(row, wanted[0], 1).steps)
            return self._elements(first, wanted[-1] + 1 - wanted[0])

        def read(at: Coordinates) -> State:
            row, column = at[:-1], at[-1]
            bits = stretch(row)[column - wanted[0]]
            return self.job.load(_Loaded(**vars(self._access(row, column, 1)), bits=bits))

        return read

    def _elements(self, first: Number, count: int) -> list[Value]:
        """Of the flat source. Any that lie outside it are arbitrary."""
        start, last = start_of(self.machine, "source", torch.int32), self.view.span // VECTOR - 1
        words: list[Value] = []
        for number in range(ceil_div(count + VECTOR - 1, VECTOR)):
            vector = (start + minimum(maximum(first // VECTOR + number, 0), last) * 2).load(2)
            words += vector.phase(0, 2), vector.phase(1, 2)
        skips_word, skipped_bits = (first & 2).differs(0), (first & 1).to(torch.int32) * 16
        words = [where(skips_word, high, low) for low, high in _with_next(words)]
        words = [self.machine.apply("funnel", *pair, skipped_bits) for pair in _with_next(words)]
        return [(words[i // 2] >> i % 2 * 16).to(torch.int16) for i in range(count)]


@dataclass(frozen=True)
class RealignedTile(Tile):
    """Forward, without a padding mode. The source is aligned, and spans whole vectors."""

    source_patch = _RealignedPatch


def _with_next(words: list[Value]) -> Iterable[tuple[Value, Value]]:
    return pairwise([*words, words[-1]])
