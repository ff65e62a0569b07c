"""Loads along a row whose padding copies its edge."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress

from flashpool.trace import Number, Pointer, Value, Variable, every, minimum, weave, where, within
from flashpool.windows import Window

FEW_PADS = 8  # along an axis: as many as are worth a load and a select each


def mended(
    window: Window, row: Pointer, first: Number, value: Value, real: Number, ends: tuple[bool, bool]
) -> Value:
    """What was loaded from `first` on, with the lanes in the padding replaced by what they copy.

    `real`: whether the row exists. `ends`: whether the lanes may lie before it, and behind it.
    """
    machine = value.machine
    if value.width.bit_count() > 1:  # LLVM would carry such a vector across a branch lane by lane
        if window.before + window.after > 2:
            return _permuted(window, row, first, value, real)
        return _by_lane(window, row, first, value, real, ends)
    if not machine.needs_alignment:  # only the few vectors at a row's ends take these branches
        result, passes = Variable((value,)), (first < 0, first > window.length - value.width)
        for end, side in enumerate(((True, False), (False, True))):
            for _ in machine.upto(where(passes[end], 1, 0), 1) if ends[end] else ():
                result.set((_by_lane(window, row, first, result.get()[0], real, side),))
        return result.get()[0]
    inside = within(first, window.length)  # an aligned vector lies inside the row or outside it
    if window.channels > 1:
        copies = row.gather(window.source(machine.ramp(first, value.width)), every(real, ~inside))
        return where(inside, value, copies.to(value.dtype))
    if window.mode == "replicate":
        return where(inside, value, (row + window.source(first)).load(1, real).to(value.dtype))
    if window.before + window.after <= FEW_PADS:
        return _by_lane(window, row, first, value, real, ends)
    return where(inside, value, _mirrored(window, row, first, value, real))


def _by_lane(
    window: Window, row: Pointer, first: Number, value: Value, real: Number, ends: tuple[bool, bool]
) -> Value:
    positions, last = value.machine.ramp(first, value.width), window.length - 1
    (leading, trailing), pixel = ends, window.channels

    def copy(pad: Number) -> Value:
        return (row + window.source(pad)).load(1, real).to(value.dtype)

    def copies_from(start: Number) -> Value:
        wanted = every(real, value.machine.inside(start, value.width, window.length))
        return (row + start).load(value.width, wanted).to(value.dtype)

    def pads() -> Iterator[Number]:
        yield from range(-pixel, -window.before * leading - 1, -pixel)
        yield from (window.length + n for n in range(0, window.after * trailing, pixel))

    if pixel > 1:
        for pad in pads():
            copies = copies_from(first + window.to_source(pad) * pixel)
            value = where(within(positions - pad, pixel), copies, value)
        return value
    if window.mode == "replicate":
        value = where(positions < 0, copy(0), value) if leading else value
        return where(positions > last, copy(last), value) if trailing else value
    if window.before + window.after > FEW_PADS:
        for axis_of_reflection, outside in compress(
            ((0, positions < 0), (last, positions > last)), ends
        ):
            copies = copies_from(2 * axis_of_reflection - first - (value.width - 1))
            value = where(outside, copies.reversed(), value)
        return value
    for pad in pads():
        value = where(positions.equals(pad), copy(pad), value)
    return value


def _permuted(window: Window, row: Pointer, first: Number, like: Value, real: Number) -> Value:
    """A register's positions copy no more inputs than it has lanes, so one load holds them all."""
    machine, parts = like.machine, []
    width = min(like.width & -like.width, machine.lanes(like.dtype))
    for at in (first + step for step in range(0, like.width, width)):
        least = minimum(window.source(at), window.source(at + (width - 1)))
        start = where(within(0 - at, width), 0, least)
        wanted = every(real, machine.inside(start, width, window.length))
        inputs = (row + start).load(width, wanted, None).to(like.dtype)
        parts.append(inputs.permuted(window.source(machine.ramp(at, width)) - start))
    return machine.node("shuffle", like.dtype, like.width, *parts, range(like.width))


def _mirrored(window: Window, row: Pointer, first: Number, like: Value, real: Number) -> Value:
    """An aligned vector of reflections is one of the row, reversed and shifted by a lane."""
    width, leading = like.width, first < 0
    start = where(leading, 0, 2 * window.length) - first - width
    wanted = every(real, within(start, window.length))
    vector = (row + start).load(width, wanted)
    outermost = (row + window.source(first + where(leading, 0, width - 1))).load(1, wanted)
    lanes = [outermost, *(vector.phase(i, width) for i in reversed(range(width))), outermost]
    return where(leading, weave(lanes[:width]), weave(lanes[2:])).to(like.dtype)
