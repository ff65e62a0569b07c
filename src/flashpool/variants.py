"""Schedules for callers who bring part of the work: the winners, or the forward kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flashpool.schedule import Schedule, dense
from flashpool.stages import Stage

# Fills the output, and the offsets unless they are None, from the input.
type CustomKernel = Callable[[Tensor, Tensor, Tensor | None], object]


class FromIndices(Schedule):
    """The backward of a max from flat indices of the pool's `index_dtype`."""

    one_offset = True

    def __init__(self, *described: Any, reports_strays: bool = False) -> None:
        super().__init__(*described)
        self._reports_strays = reports_strays
        self._relabel = self._program(self.relabel_stages, 0)

    def relabel_stages(self) -> list[Stage]:
        in_plane = [axis >= len(self.shape) - self.pool.rank for axis in self._order]
        return [self.stager.relabel(in_plane, self._reports_strays)] if self.stager else []

    def offsets(self, indices: Tensor, strays: int = 0) -> Tensor | None:
        """`strays` is the address of an int32 to zero if an index lies outside its window."""
        if (offsets := self.new_saved()) is not None:
            self._relabel(dense(self.backend, indices, self.output_strides), offsets, strays)
        return offsets


class Custom(Schedule):
    """Its forward is the caller's kernel, whose offsets are shaped like the output."""

    one_offset = True

    def __init__(self, *described: Any, kernel: CustomKernel) -> None:
        super().__init__(*described)
        self._kernel = kernel

    def _fill(
        self, input: Tensor, output: Tensor, saved: Tensor | None, indices: Tensor | None
    ) -> None:
        if self.stager:
            if saved is not None and (dtype := self.stager.saved_dtype):
                saved = saved.view(dtype).as_strided(self.output_shape, self.output_strides)
            self._kernel(input.detach(), output, saved)

    def streamline(self) -> None:
        """There is no launch to go straight to."""
