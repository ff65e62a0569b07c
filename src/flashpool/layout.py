"""How a tensor's strides become the few axes that a kernel walks."""

from __future__ import annotations

from collections.abc import Sequence

from flashpool.trace import Number
from flashpool.windows import Window


def is_channels_last(shape: Sequence[int], strides: Sequence[int], rank: int) -> bool:
    """Whether a batched input's channels are its fastest axis, then its pooled axes in order."""
    if len(shape) != rank + 2 or shape[1] == 1 or strides[1] == 0:
        return False
    slower = [strides[axis] for axis in range(len(shape) - 1, 1, -1) if shape[axis] != 1]
    if not slower:  # one position: only the strides of the size-1 axes tell, as they do for torch
        return bool(strides[1] == 1 and strides[-1] == shape[1])
    return all(a < b for a, b in zip([strides[1], *slower], slower, strict=False))


def memory_order(dimensions: int, channels_last: bool) -> list[int]:
    """The output's axes from the slowest to the fastest."""
    return [0, *range(2, dimensions), 1] if channels_last else list(range(dimensions))


def dense_strides(extents: Sequence[Number]) -> tuple[Number, ...]:
    strides = [1]
    for extent in reversed(extents[1:]):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides))


def strides_in_format(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    order = memory_order(len(shape), channels_last)
    strides = dense_strides([shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def canonical(
    windows: Sequence[Window], strides: Sequence[int]
) -> tuple[tuple[Window, ...], tuple[int, ...]]:
    """The same pool over as few axes as these input strides allow. Taps keep their order."""
    axes: list[tuple[Window, int]] = []
    for window, stride in zip(reversed(windows), reversed(strides), strict=True):
        if window.length == 1 and not window.pooled:
            continue
        adjacent = axes and stride == axes[-1][1] * axes[-1][0].length
        if merged := adjacent and _merge(window, axes[-1][0]):
            axes[-1] = merged, axes[-1][1]
        else:
            axes.append((window, stride))
    merged_windows, merged_strides = zip(*reversed(axes or [(Window.identity(1), 1)]), strict=True)
    return merged_windows, merged_strides


def _merge(outer: Window, inner: Window) -> Window | None:
    if any(w.counted or w.mode for w in (outer, inner)) or outer.period > 1 or outer.dilation > 1:
        return None
    if not outer.pooled and not inner.pooled:
        return Window.identity(outer.length * inner.length)
    if not outer.pooled and inner.is_partition():
        count = outer.length * inner.count
        return Window.sliding(count * inner.size, count, inner.size, inner.size)
    if inner.is_whole() and inner.is_partition():
        return outer.scaled(inner.length)
    return None
