"""Splits a pool into passes over memory, and gives each its algorithm.

Where winners are recorded, passes take the last axes first: that is torch's order among equal taps.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from flashpool.backend import Backend
from flashpool.errors import PoolError
from flashpool.trace import ceil_div
from flashpool.windows import TILE_TAPS, Window

ALGORITHMS = ("tile", "reduce", "slide")
_ONE_PASS_TAPS = 32
_CROWD = 12

# What a thread's registers and the compiler's patience allow a tile.
_TILE_ROWS = 16  # of a window whose rows are vectors
_TILE_VECTORS = 49  # of a window whose taps are vectors
_TILE_STRIDE = 16
_TILE_REACH = 1024
_TILE_WHOLE_AXIS = 4  # a longer one is likely to change with the input

SHARED_BLOCK = 4  # the fewest taps in a block, and windows that hold it, to be worth a pass
_MOST_REREADS = 6  # of each input by `reduce`, before a pass per axis is cheaper


class Pass(NamedTuple):
    algorithm: str
    windows: tuple[Window, ...]  # of every axis, in memory order
    reason: str


class Halves(NamedTuple):
    first: Pass
    rest: list[Window]  # what it leaves to pool


def takes_one_pass(sizes: Sequence[int], strides: Sequence[int], splits_crowds: bool) -> bool:
    """Whether a max over fixed windows is never split."""
    crowded = splits_crowds and _is_crowd(sizes, strides, True)
    return prod(sizes) <= _ONE_PASS_TAPS and not crowded


def _is_crowd(sizes: Sequence[int], strides: Sequence[int], offsets: bool) -> bool:
    """Whether so many windows hold each input that arithmetic outweighs a further pass."""
    overlaps = [n for n in map(ceil_div, sizes, strides) if n > 1]
    return prod(overlaps) > _CROWD and len(overlaps) > (1 if offsets else 2)


def split(
    windows: Sequence[Window],
    backend: Backend,
    offsets: bool,
    divisible: bool = True,
    algorithm: str | None = None,
) -> list[Pass]:
    """`offsets`: whether winners are recorded. `algorithm` overrides the rules."""
    if divisible and not (offsets or algorithm) and _ends_with_rows(windows, backend):
        *outer, row = windows
        down = [*outer, Window.identity(row.length)]
        along = [*(Window.identity(window.count) for window in outer), row]
        return split(down, backend, offsets) + split(along, backend, offsets)
    passes: list[Pass] = []
    left, was_cut = list(windows), False

    def crowded(group: Sequence[Window]) -> bool:
        sizes, strides = zip(*((window.size, window.stride) for window in group), strict=True)
        return backend.splits_crowds and divisible and _is_crowd(sizes, strides, offsets)

    small = all(w.period == 1 for w in left) and prod(w.size for w in left) <= _ONE_PASS_TAPS
    divisible &= not small or crowded(left) or algorithm == "slide"
    while not passes or any(window.pooled for window in left):
        pooled = [axis for axis, window in enumerate(left) if window.pooled] or [0]
        for first in pooled if divisible else pooled[:1]:
            group = tuple(Window.identity(w.length) if i < first else w for i, w in enumerate(left))
            if chosen := None if crowded(group) else _choose(group, backend, offsets, algorithm):
                break
        if algorithm and not chosen:
            sizes = tuple(window.size for window in group if window.pooled)
            raise PoolError(
                f"algorithm {algorithm!r} does not take windows of size {sizes} at this stride"
            )
        step = chosen or Pass("reduce", group, "no other algorithm takes these windows")
        if was_cut and step.algorithm == "tile" and not algorithm:
            step = Pass("reduce", group, "too little is left to be worth a kernel for its size")
        left[first:] = [Window.identity(window.count) for window in left[first:]]
        if step.algorithm == "reduce" and divisible:
            blocks = _blocks(group, backend, offsets, algorithm)
            if halves := blocks or _cut(group, backend):
                step, left[first:], was_cut = halves.first, halves.rest[first:], not blocks
        passes.append(step)
    return passes


def _ends_with_rows(windows: Sequence[Window], backend: Backend) -> bool:
    """Whether to pool down whole vectors first, which leaves few rows for the costlier windows."""
    *outer, row = windows
    if not row.pooled or row.count == 1 or all(w.count * 2 > w.length for w in outer):
        return False
    small = _tiles([window for window in windows if window.pooled], True, backend.tile_taps)
    return not small and backend.takes_rows_last(windows)


def single_pass(windows: Sequence[Window], backend: Backend) -> Pass:
    """All axes at once, for a backward that has only the final winners to go by."""
    return _choose(tuple(windows), backend, True, "tile") or Pass("reduce", tuple(windows), "")


def along_rows(windows: Sequence[Window]) -> bool:
    """Whether the fastest axis is pooled."""
    return next((w.pooled for w in reversed(windows) if w.pooled or w.length > 1), False)


def slides(windows: Sequence[Window]) -> bool:
    """Whether just one axis is pooled, at stride 1."""
    window, *more = [window for window in windows if window.pooled] or windows[:1]
    plain = window.stride == window.dilation == window.period == 1
    return not more and plain and window.count > 1 and window.size > 1


def _choose(
    windows: tuple[Window, ...], backend: Backend, offsets: bool, forced: str | None
) -> Pass | None:
    pooled, rows = [window for window in windows if window.pooled], along_rows(windows)
    rereads = prod(w.size * w.count / max(w.length, w.count) for w in pooled)
    sizes = backend.slide_sizes(rows)
    sliding = slides(windows) and pooled[0].size < sizes.stop
    tiles = _tiles(pooled, rows, backend.tile_taps) and (not offsets or rereads <= _ONE_PASS_TAPS)
    if forced:
        accepted = {"tile": tiles, "slide": sliding, "reduce": True}[forced]
        return Pass(forced, windows, "named by the caller") if accepted else None
    if sliding and pooled[0].size in sizes:
        return Pass("slide", windows, "a long window at stride 1")
    if tiles:
        return Pass("tile", windows, "small windows fit in registers")
    apart = rows and len(pooled) > 1 and backend.takes_rows_apart(windows, offsets)
    if rereads <= _MOST_REREADS and not apart:
        return Pass("reduce", windows, "large or uneven windows that overlap little")
    return None


def _tiles(pooled: Sequence[Window], rows: bool, most_taps: int) -> bool:
    if any(w.stride > _TILE_STRIDE or w.reach > _TILE_REACH or w.period > w.stride for w in pooled):
        return False
    if prod(window.size for window in pooled if window.count == 1) > _TILE_WHOLE_AXIS:
        return False
    taps = [window.size if window.period == 1 else window.stride for window in pooled]
    if not rows:
        return prod(taps) <= _TILE_VECTORS
    few_rows = prod(taps[:-1]) <= _TILE_ROWS and max(taps) <= TILE_TAPS
    return few_rows and prod(taps) <= most_taps


def _blocks(
    windows: tuple[Window, ...], backend: Backend, offsets: bool, forced: str | None
) -> Halves | None:
    """A first pass that reads each input once, if the windows are made of blocks that they share.

    Along several axes at once, blocks would not keep the order of the taps.
    """
    (axis, window), *more = [pair for pair in enumerate(windows) if pair[1].pooled] or [
        (0, windows[0])
    ]
    block = gcd(window.size, window.stride, window.before)
    plain = window.period == window.dilation == 1 and not window.counted
    if more or not plain or block < SHARED_BLOCK or window.size < SHARED_BLOCK * window.stride:
        return None
    # Padding that holds values makes blocks too.
    leading = window.before if window.mode else 0
    count = ceil_div(leading + window.length + window.after, block)
    size, stride, before = (
        n // block for n in (window.size, window.stride, window.before - leading)
    )
    part, rest = list(windows), list(windows)
    blocks = Window.sliding(window.length, count, block, block, 1, leading)
    part[axis] = (blocks.with_mode(window.mode, window.after) if window.mode else blocks).clipped()
    rest[axis] = Window.sliding(count, window.count, size, stride, 1, before)
    chosen = _choose(tuple(part), backend, offsets, forced)
    algorithm = chosen.algorithm if chosen else "reduce"
    return Halves(Pass(algorithm, tuple(part), "the blocks that overlapping windows share"), rest)


def _cut(windows: tuple[Window, ...], backend: Backend) -> Halves | None:
    """A first pass of shorter windows and what remains after it, if the windows are too long."""
    most = backend.most_taps(prod(window.count for window in windows), along_rows(windows))
    if most is None or prod(window.size for window in windows) < 4 * most:
        return None
    part, rest, taps = list(windows), [Window.identity(w.count) for w in windows], 1
    for axis, window in reversed(list(enumerate(windows))):
        long = taps * window.size >= 2 * most
        if taps >= most or (long and taps > 1 and not window.is_whole()):
            part[axis], rest[axis] = Window.identity(window.length), window
        elif window.is_whole() and window.dilation == 1 and long:
            size = ceil_div(most, taps)
            count = ceil_div(window.length, size)
            part[axis] = Window.sliding(window.length, count, size, size).clipped()
            rest[axis] = Window.sliding(count, 1, count, count)
        taps *= part[axis].size
    step = Pass("reduce", tuple(part), "few long windows, split to occupy every thread")
    return Halves(step, rest) if any(window.pooled for window in rest) else None
