"""Loads along a row whose padding copies its edge."""

from __future__ import annotations

from flashpool.trace import Number, Pointer, Value, Variable, every, where, within
from flashpool.windows import Window

FEW_PADS = 8  # along an axis: as many as are worth a load and a select each


def mended(
    window: Window, row: Pointer, first: Number, value: Value, real: Number, ends: tuple[bool, bool]
) -> Value:
    """What was loaded from `first` on, with the lanes in the padding replaced by what they copy.

    `real`: whether the row exists. `ends`: whether the lanes may lie before it, and behind it.
    """
    machine, (leading, trailing) = value.machine, ends
    positions, last = machine.ramp(first, value.width), window.length - 1

    def copy(pad: Number) -> Value:
        return (row + window.source(pad)).load(1, real).to(value.dtype)

    if window.mode == "replicate":
        value = where(positions < 0, copy(0), value) if leading else value
        return where(positions > last, copy(last), value) if trailing else value
    if window.before + window.after <= FEW_PADS:
        depths = range(1, window.before * leading + 1), range(1, window.after * trailing + 1)
        for pad in [-depth for depth in depths[0]] + [last + depth for depth in depths[1]]:
            value = where(positions.equals(pad), copy(pad), value)
        return value
    result, outside = Variable((value,)), ~within(positions, window.length)
    whole = within(first, window.length) & within(first + (value.width - 1), window.length)
    for _ in machine.upto(where(whole, 0, 1), 1):
        copies = row.gather(window.source(positions), every(real, outside))
        result.set((where(outside, copies.to(value.dtype), value),))
    return result.get()[0]
