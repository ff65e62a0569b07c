"""Which input positions each output of one axis pools. Integer arithmetic only.

The methods of `Window` run on Python integers in the planner and on traced values in the kernels,
so they divide only what cannot be negative.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any

from flashpool.trace import Number, ceil_div, every, maximum, minimum, unravel, where, within

TILE_TAPS = 32  # the most that a tile takes along an axis, unless they are vectors of channels


@dataclass(frozen=True)
class Window:
    """Output `o` pools every `dilation`-th position of `[start(o), stop(o))`.

    An adaptive axis is a window with a fractional stride: `period` outputs for every `stride`
    inputs. A batch or channel axis is a window of one tap.
    """

    length: int  # inputs
    count: int  # outputs
    size: int = 1  # taps in the largest window
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding in front of the first input
    period: int = 1
    reach: int = 1  # from the first tap to past the last, in units of 1 / period
    # Where divisors differ along the axis: taps in [-counted[0], length + counted[1]) count.
    counted: tuple[int, int] | None = None
    pooled: bool = True  # False where the output is the input
    mode: str = ""  # what the padding holds, if it has values: "zeros", "replicate" or "reflect"
    after: int = 0  # padding behind the last input; only a mode needs it
    overhangs: bool = False  # whether, with a mode, the last window passes the padding's end
    holds_its_copies: bool = False  # whether a window that has a copy has its input too
    channels: int = 1  # that are interleaved along the axis; a copy stays in its own

    @classmethod
    def identity(cls, length: int) -> Window:
        return cls(length, length, pooled=False)

    @classmethod
    def sliding(
        cls, length: int, count: int, size: int, stride: int, dilation: int = 1, before: int = 0
    ) -> Window:
        return cls(length, count, size, stride, dilation, before, reach=extent(size, dilation))

    @classmethod
    def adaptive(cls, length: int, count: int) -> Window:
        common = gcd(length, count)
        stride, period = length // common, count // common
        size = ceil_div(stride + period - 1, period)
        return cls(length, count, size, stride, period=period, reach=stride)

    def with_mode(self, mode: str, after: int) -> Window:
        """The window over padding that holds values, if it ever leaves the input."""
        last, beyond = self.count - 1, max(self.stop(self.count - 1) - self.length, 0)
        if not self.before and not beyond:
            return self
        # How far from each end of the input the copied positions lie.
        leading, trailing = (self.before, min(beyond, after)) if mode == "reflect" else (0, 0)
        holds = leading < self.stop(0) and self.start(last) < self.length - trailing
        holds &= mode != "zeros" and self.dilation == 1
        return replace(
            self, mode=mode, after=after, overhangs=beyond > after, holds_its_copies=holds
        )

    def without_mode(self) -> Window:
        return replace(self, mode="", after=0, overhangs=False, holds_its_copies=False)

    def over_padded(self) -> tuple[Window, Window]:
        """The window over a padded copy of the axis, and the window that makes that copy."""
        if not self.copies_edge:
            return self, Window.identity(self.length)
        length = self.before + self.length + self.after
        inner = replace(
            self.without_mode(), length=length, before=0, counted=self.counted and (0, 0)
        )
        return inner, Window(
            self.length, length, before=self.before, mode=self.mode, after=self.after
        )

    @property
    def copies_edge(self) -> bool:
        return self.mode in ("replicate", "reflect")

    def source(self, position: Number) -> Number:
        """The input that a position holds, where the padding copies the edge."""
        if self.channels > 1:
            return position + self.to_source(position) * self.channels
        last = self.length - 1
        if self.mode == "reflect":
            position = maximum(position, 0 - position)
            position = minimum(position, 2 * last - position)
        return maximum(minimum(position, last), 0)

    def to_source(self, position: Number) -> Number:
        """How far away that input is, within the position's channel."""
        if self.channels == 1:
            return self.source(position) - position
        pixels = replace(self, length=self.length // self.channels, channels=1)
        ahead = ceil_div(maximum(0 - position, 0), self.channels)
        return pixels.to_source(maximum(position, 0) // self.channels - ahead)

    def is_padded(self, position: Number) -> Number:
        """With a mode: whether a tap has a value, of the input or of the padding."""
        return position < self.length + self.after

    def times_held(self, output: Number, position: Number) -> Number:
        """How many of a window's taps hold an input, if one does and it `holds_its_copies`."""
        leading = maximum(0 - self.start(output), 0)
        trailing = maximum(minimum(self.stop(output) - self.length, self.after), 0)
        ends = (position, leading), (self.length - 1 - position, trailing)
        if self.mode == "reflect":
            return 1 + sum(where(within(depth - 1, pads), 1, 0) for depth, pads in ends)
        return 1 + sum(where(depth <= 0, 1, 0) * pads for depth, pads in ends)

    def start(self, output: Number) -> Number:
        return output * self.stride // self.period - self.before

    def stop(self, output: Number) -> Number:
        return ceil_div(output * self.stride + self.reach, self.period) - self.before

    def taps(self, output: int) -> range:
        return range(self.start(output), self.stop(output), self.dilation)

    def first_cover(self, position: Number) -> Number:
        """The first output whose window stops after this input position."""
        ahead = (position + self.before) * self.period - self.reach + self.stride
        return maximum(ahead, 0) // self.stride

    def last_cover(self, position: Number) -> Number:
        """The last output whose window starts at or before this input position."""
        last = ((position + self.before + 1) * self.period - 1) // self.stride
        return minimum(last, self.count - 1)

    def most_covers(self, positions: int = 1) -> int:
        """The most windows that meet any run of this many input positions."""
        if self.period > 1:
            most = ceil_div(positions * self.period - 1, self.stride) + 1
        else:
            most = ceil_div(self.reach + positions - 1, self.stride)
        return min(most, self.count)

    def taps_before(self, output: Number, position: Number) -> Number:
        """How many of the window's taps lie in front of a position."""
        span = minimum(self.stop(output), position) - self.start(output)
        return ceil_div(maximum(span, 0), self.dilation)

    def divisor(self, output: Number) -> Number:
        """This axis' factor of the divisor; 1 for a window that has no tap to count."""
        assert self.counted is not None
        before, after = self.counted
        taps = self.taps_before(output, self.length + after) - self.taps_before(output, 0 - before)
        return maximum(taps, 1)

    def is_whole(self) -> bool:
        """Whether the one window is the whole axis."""
        return self.count == 1 and self.size == self.length and self.before == 0

    def is_partition(self) -> bool:
        """Whether the windows are of one size and cover each input once."""
        even = self.size == self.stride == self.reach and self.period == 1
        return even and self.before == 0 and self.length == self.count * self.size

    def clipped(self) -> Window:
        """The same window without the taps that are padding for every output."""
        if self.period > 1 or self.mode:
            return self
        leading = max(self.before - (self.count - 1) * self.stride, 0) // self.dilation
        size = min(self.size, ceil_div(self.length + self.before, self.dilation)) - leading
        before = self.before - leading * self.dilation
        dilation = self.dilation if size > 1 or before else 1
        stride = self.stride if self.count > 1 else max(extent(size, dilation), self.length)
        window = Window.sliding(self.length, self.count, size, stride, dilation, before)
        copies = size == 1 and window.is_partition() and self.counted is None
        return replace(window, counted=self.counted, pooled=not copies)

    def interleaved(self, channels: int) -> Window:
        """At stride 1: the window over this axis and the channels that follow it, as one."""
        lengths = ("length", "count", "dilation", "before", "after")
        scaled: dict[str, Any] = {name: getattr(self, name) * channels for name in lengths}
        counted = self.counted and (self.counted[0] * channels, self.counted[1] * channels)
        reach = extent(self.size, scaled["dilation"])
        return replace(self, **scaled, reach=reach, counted=counted, channels=channels)

    def scaled(self, factor: int) -> Window:
        """The window after each input position has become `factor` taps in a row."""
        size, stride, before = self.size * factor, self.stride * factor, self.before * factor
        return Window.sliding(self.length * factor, self.count, size, stride, 1, before)


def follow(
    windows: Sequence[Window], outputs: Sequence[Number], label: Number
) -> tuple[list[Number], Number]:
    """The input that an output's tap holds, by its row-major label, and whether there is one."""
    taps = unravel(label, [window.size for window in windows])
    positions, real = list(outputs), True
    for axis, window in enumerate(windows):
        if window.pooled:
            positions[axis] = window.start(outputs[axis]) + taps[axis] * window.dilation
            if window.copies_edge:
                positions[axis] = window.source(positions[axis])
            else:
                real = every(real, within(positions[axis], window.length))
    return positions, real


def extent(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


def output_count(
    length: int, reach: int, stride: int, before: int, after: int, ceil_mode: bool
) -> int:
    room = length + before + after - reach
    if not ceil_mode:
        return room // stride + 1
    count = ceil_div(room, stride) + 1
    return count - 1 if (count - 1) * stride >= length + before else count


def same_padding(length: int, reach: int, stride: int) -> tuple[int, int]:
    """The padding that gives `ceil(length / stride)` outputs, with the odd element after."""
    total = max((ceil_div(length, stride) - 1) * stride + reach - length, 0)
    return total // 2, total - total // 2
