"""Which input positions each output of one axis pools. Integer arithmetic only.

The methods of `Window` run on Python integers in the planner and on traced values in the kernels,
so they divide only what cannot be negative.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

from flashpool.trace import Number, ceil_div, every, maximum, minimum, unravel, within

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

    @classmethod
    def border(cls, length: int, before: int, after: int, mode: str) -> Window:
        """Copies an axis into its padded self."""
        if not before and not after:
            return cls.identity(length)
        return cls(length, before + length + after, before=before, mode=mode, after=after)

    @property
    def copies_edge(self) -> bool:
        return self.mode in ("replicate", "reflect")

    @property
    def holds_its_copies(self) -> bool:
        """Whether a window that has a reflected tap has the input that it copies too."""
        plain = self.mode == "reflect" and self.dilation == 1
        return plain and 2 * max(self.before, self.after) < self.size

    @property
    def names_originals(self) -> bool:
        """Whether a max records the input in place of its copy. Only a tile can route those."""
        return self.holds_its_copies and self.size <= TILE_TAPS

    def source(self, position: Number) -> Number:
        """The input that a position holds, where the padding copies the edge."""
        last = self.length - 1
        if self.mode == "reflect":
            position = maximum(position, 0 - position)
            position = minimum(position, 2 * last - position)
        return maximum(minimum(position, last), 0)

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
        if self.period > 1:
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
        length, count, dilation, before = (
            n * channels for n in (self.length, self.count, self.dilation, self.before)
        )
        counted = self.counted and (self.counted[0] * channels, self.counted[1] * channels)
        return replace(
            Window.sliding(length, count, self.size, 1, dilation, before), counted=counted
        )

    def scaled(self, factor: int) -> Window:
        """The window after each input position has become `factor` taps in a row."""
        size, stride, before = self.size * factor, self.stride * factor, self.before * factor
        return Window.sliding(self.length * factor, self.count, size, stride, 1, before)


def follow(
    windows: Sequence[Window], outputs: Sequence[Number], label: Number
) -> tuple[list[Number], Number]:
    """The position of an output's tap, by its row-major label, and whether it is in the input."""
    taps = unravel(label, [window.size for window in windows])
    positions, real = list(outputs), True
    for axis, window in enumerate(windows):
        if window.pooled:
            positions[axis] = window.start(outputs[axis]) + taps[axis] * window.dilation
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
