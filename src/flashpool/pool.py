"""One pooling call, apart from its input: what to reduce, over which windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import isinf, prod
from typing import NamedTuple

import torch

from flashpool.errors import PoolError
from flashpool.windows import Window, extent, output_count, same_padding

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
KEEP = -1  # as an adaptive output size: the input's length
LARGEST = 1 << 60  # of any size, position or divisor: sums of a few must fit in 64 bits
MOST_PADDED_TAPS = 1 << 24  # along an axis; more would spend minutes on padding alone


class Pool(NamedTuple):
    """The fields are of types that an operator schema can carry."""

    reduction: str  # max, min, sum, avg or lp
    size: tuple[int, ...]  # of the window; of the output if there is no stride
    stride: tuple[int, ...] = ()  # empty for adaptive pooling
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()  # before and after for each axis in turn; empty for "same"
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int = 0  # 0: count the taps
    power: float = 1.0
    padding_mode: str = ""  # empty for torch's behaviour
    index_dtype: torch.dtype | None = None  # None: no indices

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def adaptive(self) -> bool:
        return len(self.stride) == 0

    @property
    def extreme(self) -> str | None:
        """Which tap wins, "max" or "min"; None where taps are added."""
        if self.reduction == "lp" and isinf(self.power):
            return "max" if self.power > 0 else "min"
        return self.reduction if self.reduction in ("max", "min") else None

    @property
    def renorms(self) -> bool:
        """Whether backward takes the norms again: for small windows, that beats saving them."""
        if self.reduction != "lp" or self.extreme:
            return False
        apart = all(size <= step <= 4 for size, step in zip(self.size, self.stride, strict=True))
        return apart and prod(self.stride) < 16

    def dtypes(self) -> tuple[torch.dtype, ...]:
        if self.reduction == "lp":
            return FLOATS
        return FLOATS + (INTEGERS if self.extreme else (torch.int64,))

    def pads(self, axis: int, length: int) -> tuple[int, int]:
        if len(self.padding) > 0:
            return self.padding[2 * axis], self.padding[2 * axis + 1]
        return same_padding(length, extent(self.size[axis], self.dilation[axis]), self.stride[axis])

    def outputs(self, axis: int, length: int) -> int:
        """Outputs along a pooled axis."""
        if self.adaptive:
            return length if self.size[axis] == KEEP else self.size[axis]
        reach = extent(self.size[axis], self.dilation[axis])
        before, after = self.pads(axis, length)
        return output_count(length, reach, self.stride[axis], before, after, self.ceil_mode)

    def output_shape(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
        """Checks the input against the call. Sizes may be symbolic."""
        rank = self.rank
        if len(shape) not in (rank + 1, rank + 2):
            raise PoolError(
                f"input must have {rank + 1} or {rank + 2} dimensions, got shape {tuple(shape)}"
            )
        if dtype not in self.dtypes():
            names = ", ".join(str(each).removeprefix("torch.") for each in self.dtypes())
            raise PoolError(f"input dtype must be one of {names}, got {dtype}")
        lengths = shape[-rank:]
        if any(length == 0 for length in lengths):
            raise PoolError(f"input must not be empty along a pooled axis, got {tuple(shape)}")
        counts = [self.outputs(axis, length) for axis, length in enumerate(lengths)]
        if not self.adaptive and any(count < 1 for count in counts):
            raise PoolError(
                f"kernel_size {self.size} with dilation {self.dilation} is larger than the padded "
                f"input of shape {tuple(shape)}: the output size would be {tuple(counts)}"
            )
        self._check_plane(lengths)
        return (*shape[:-rank], *counts)

    def _check_plane(self, lengths: Sequence[int]) -> None:
        if self.index_dtype is not None and self.index_dtype != torch.int64:
            # An unsigned type gives its last value to "no tap".
            room = torch.iinfo(self.index_dtype).max + self.index_dtype.is_signed
            if prod(lengths) > room:
                raise PoolError(
                    f"index_dtype {self.index_dtype} cannot index a plane of size {tuple(lengths)}"
                )
        if self.padding_mode == "reflect":
            for axis, length in enumerate(lengths):
                if max(self.pads(axis, length)) >= length:
                    raise PoolError(
                        f"padding {self.pads(axis, length)} must be smaller than the input's "
                        f"length {length} for padding_mode='reflect'"
                    )

    def _mode(self, lengths: Sequence[int]) -> str:
        """What the padding holds; empty if it may simply be left out."""
        if self.extreme:  # a copy of the edge that is in the same window changes nothing
            needless = self.padding_mode == "replicate" and set(self.dilation) == {1}
        else:
            needless = self.padding_mode == "zeros"
        if not self.padding_mode or needless:
            return ""
        pads = [sum(self.pads(axis, length)) for axis, length in enumerate(lengths)]
        if max(pads) > MOST_PADDED_TAPS:
            raise PoolError(f"padding {self.padding} is too large for a padding_mode")
        return self.padding_mode if any(pads) else ""

    def windows(self, lengths: Sequence[int]) -> tuple[list[Window], int]:
        """The clipped window of each pooled axis, and the part of the divisor that they share."""
        mode = self._mode(lengths)
        # Beside uneven bins, even ones are treated alike: that keeps the number of kernels down.
        fractional = self.adaptive and any(n % self.outputs(i, n) for i, n in enumerate(lengths))
        pairs = [
            self._window(axis, length, mode, fractional) for axis, length in enumerate(lengths)
        ]
        divisor = self.divisor or prod(factor for _, factor in pairs)
        if divisor > LARGEST:
            raise PoolError(f"kernel_size {self.size} has more than 2**60 taps")
        return [window for window, _ in pairs], divisor

    def _window(self, axis: int, length: int, mode: str, fractional: bool) -> tuple[Window, int]:
        count, counted = self.outputs(axis, length), (0, 0)
        if self.adaptive:
            window = Window.adaptive(length, count)
        else:
            before, after = self.pads(axis, length)
            size, stride, dilation = self.size[axis], self.stride[axis], self.dilation[axis]
            window = Window.sliding(length, count, size, stride, dilation, before)
            window = window.with_mode(mode, after) if mode else window
            counted = (before, after) if self.count_include_pad else counted
        factor = 1
        if self.reduction in ("avg", "lp") and not (self.divisor or self.extreme):
            uneven = replace(window, counted=counted)
            ends = {uneven.divisor(0), uneven.divisor(count - 1)}
            if count == 1 or (ends == {window.size} and not (fractional and count != length)):
                factor = ends.pop()
            else:
                window = uneven
        if window.counted in (None, (0, 0)):  # else clipping would drop taps that count
            window = window.clipped()
        if window.size > length + MOST_PADDED_TAPS or count * window.stride > LARGEST:
            raise PoolError(
                f"{'output_size' if self.adaptive else 'kernel_size'} {self.size} is too large "
                f"for an input of length {length}"
            )
        return window, factor
