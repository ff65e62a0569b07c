"""Stages for padding that holds values: copies of the input's edge, or zeros that may win.

The passes are those of the padded input. A tile reads the padding straight from the input; other
algorithms get a padded copy. Their backward computes the padded gradient and folds its border in.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from flashpool.backend import ALIGNMENT
from flashpool.kernels.access import widened
from flashpool.kernels.gradients import Fold
from flashpool.kernels.patch import FEW_PADS
from flashpool.kernels.reductions import Extreme
from flashpool.layout import canonical, dense_strides
from flashpool.passes import Pass
from flashpool.stages import Stage, Stager
from flashpool.windows import Window


@dataclass(frozen=True)
class PaddedStager(Stager):
    own_offsets: bool = True  # whether backward gets the offsets of this forward

    @property
    def gradient_dtype(self) -> torch.dtype:
        return widened(self.dtype)  # it is rounded once, after folding

    def forward(self, strides: Sequence[int], alignment: int) -> list[Stage]:
        if direct := self._direct():
            return direct.forward(strides, alignment)
        copy = Extreme(*canonical(self.borders, strides), self.dtype, self.dtype)
        padded = dense_strides([border.count for border in self.borders])
        return [self.stage(0, "tile", copy, alignment), *super().forward(padded, ALIGNMENT)]

    def backward(self) -> list[Stage]:
        if (direct := self._direct()) and self._needs_no_fold(direct.passes[0].windows):
            return direct.backward()
        borders, _ = canonical(self.borders, dense_strides([b.length for b in self.borders]))
        padded = dense_strides([border.count for border in borders])
        fold = Fold(borders, padded, self.gradient_dtype, self.dtype)
        return [*super().backward(), self.stage(0, "fold", fold, ALIGNMENT)]

    def _needs_no_fold(self, windows: Sequence[Window]) -> bool:
        """Whether a tile on the input itself gives the copies' gradients to their inputs."""
        if self.pool.padding_mode == "zeros":
            return True
        if self.pool.extreme:  # a forward tile names the input when its copy wins
            return self.own_offsets and all(w.holds_its_copies for w in windows if w.mode)
        return all(window.dilation == 1 and window.size >= window.stride for window in windows)

    def _direct(self) -> Stager | None:
        """The same pass on the input itself, if it is a tile whose windows all fit the padding."""
        step, *more = self.passes
        if (
            more
            or step.algorithm != "tile"
            or any(w.stop(w.count - 1) > w.length for w in step.windows)
        ):
            return None
        if any(border.before + border.after > FEW_PADS for border in self.borders):
            return None
        windows = tuple(
            replace(w, length=b.length, before=b.before, after=b.after, mode=b.mode, pooled=True)
            if b.pooled
            else w
            for w, b in zip(step.windows, self.borders, strict=True)
        )
        passes = [Pass("tile", windows, step.reason)]
        return Stager(self.pool, passes, self.divisor, self.dtype, self.saves, self.backend)
