"""Stages for padding that holds values: copies of the input's edge, or zeros that may win.

The passes are those of the padded input. Tiles and slides take the padding straight from the
input. Where they cannot, forward pools a padded copy, and backward folds a padded gradient in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from flashpool.backend import ALIGNMENT
from flashpool.kernels.access import widened
from flashpool.kernels.edges import FEW_PADS
from flashpool.kernels.gradients import Fold
from flashpool.kernels.reductions import Extreme
from flashpool.layout import canonical, dense_strides
from flashpool.stages import Stage, Stager
from flashpool.windows import Window


@dataclass(frozen=True)
class PaddedStager(Stager):
    own_offsets: bool = True  # whether backward gets the offsets of this forward

    @property
    def gradient_dtype(self) -> torch.dtype:
        return widened(self.dtype)  # it is rounded once, after folding

    def simplified(self) -> Stager:
        """The same passes on the input itself, if that serves both directions."""
        direct = self._direct()
        if direct and all(
            self._needs_no_fold(step.algorithm, window)
            for step in direct.passes
            for window in step.windows
        ):
            return direct
        return self

    def forward(self, strides: Sequence[int], alignment: int) -> list[Stage]:
        padded_rows = self.saved_dtype and len(self.passes) > 1  # whose offsets backward needs
        if not padded_rows and (direct := self._direct()):
            return direct.forward(strides, alignment)
        copy = Extreme(*canonical(self.borders, strides), self.dtype, self.dtype)
        padded = dense_strides([border.count for border in self.borders])
        return [self.stage(0, "tile", copy, alignment), *super().forward(padded, ALIGNMENT)]

    def backward(self) -> list[Stage]:
        borders, _ = canonical(self.borders, dense_strides([b.length for b in self.borders]))
        padded = dense_strides([border.count for border in borders])
        fold = Fold(borders, padded, self.gradient_dtype, self.dtype)
        return [*super().backward(), self.stage(0, "fold", fold, ALIGNMENT)]

    def _needs_no_fold(self, algorithm: str, window: Window) -> bool:
        """Whether a backward on the input itself gives the copies' gradients to their inputs."""
        if not window.copies_edge:
            return True
        if self.pool.extreme:
            return self.own_offsets and window.names_originals
        if algorithm == "slide":
            centred = window.before == window.after and window.count == window.length
            return window.size <= window.length and (centred or window.mode == "replicate")
        covered = window.dilation == 1 and window.size >= window.stride
        return covered and window.before + window.after <= FEW_PADS

    def _direct(self) -> Stager | None:
        """The same passes on the input itself, if their windows all fit the padding."""
        by_axis = list(zip(*(step.windows for step in self.passes), strict=True))
        if (
            any(step.algorithm == "reduce" for step in self.passes)
            or any(w.stop(w.count - 1) > w.length for windows in by_axis for w in windows)
            or any(sum(w.pooled for w in windows) > 1 for windows in by_axis)
        ):
            return None
        axes = [*map(_unpadded, by_axis, self.borders)]
        twice = all(w.holds_its_copies for windows in axes for w in windows if w.mode)
        if twice and self.pool.extreme and not self.saves:  # a tap's copy changes no maximum
            axes = [[replace(w, mode="", after=0) for w in windows] for windows in axes]
        passes = [
            s._replace(windows=w) for s, w in zip(self.passes, zip(*axes, strict=True), strict=True)
        ]
        return Stager(self.pool, passes, self.divisor, self.dtype, self.saves, self.backend)


def _unpadded(windows: Sequence[Window], border: Window) -> Sequence[Window]:
    """One axis in each pass, of which one pools it and takes its border in."""
    if not border.pooled:
        return windows
    at = next(number for number, window in enumerate(windows) if window.pooled)
    padding = {name: getattr(border, name) for name in ("length", "before", "after", "mode")}
    return [
        *[Window.identity(border.length)] * at,
        replace(windows[at], **padding),
        *windows[at + 1 :],
    ]
