"""Runs stages one after the other, with scratch tensors between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from flashpool.backend import Backend, Launch
from flashpool.stages import Stage
from flashpool.trace import ceil_div, stepping_back


class Slabs(NamedTuple):
    """The stages take `size` of `total` planes at a time, so their scratch stays in the cache."""

    total: int = 1
    size: int = 1

    def starts(self) -> list[int]:
        numbers = range(ceil_div(self.total, self.size))
        return [stepping_back(number, self.size, self.total) for number in numbers]


class Program:
    """Nothing is chosen or compiled until it is needed."""

    def __init__(
        self,
        stages: Callable[[], list[Stage]],
        backend: Backend,
        slabs: Slabs,
        source_step: int,
        saved_step: int,
    ) -> None:
        """The steps are in bytes: from one plane of the source to the next, and by slab."""
        self._stages, self._backend, self._slabs = stages, backend, slabs
        self._source_step, self._saved_step = source_step, saved_step
        self._starts = slabs.starts()
        self._steps: list[tuple[Stage, Launch]] | None = None
        self._only: Launch | None = None

    def only_launch(self) -> Launch | None:
        """The whole program, if it is one kernel."""
        self._compile()
        return self._only

    def __call__(self, source: Tensor, target: Tensor, saved: int = 0, input: int = 0) -> None:
        """The target is dense and aligned; `saved` and `input` are addresses."""
        if self._only:
            self._only(source.data_ptr(), target.data_ptr(), saved, input)
            return
        steps, plane = self._compile(), target.numel() // self._slabs.total
        scratch = [self._backend.allocate((s.elements,), (1,), s.dtype) for s, _ in steps[:-1]]
        for number, first in enumerate(self._starts if steps else ()):
            address = source.data_ptr() + first * self._source_step
            own = saved + number * self._saved_step
            for (stage, launch), result in zip(steps, [*scratch, target], strict=True):
                start = first * plane if result is target else 0
                if stage.sparse:
                    result.detach().as_strided(
                        (stage.elements,), (1,), result.storage_offset() + start
                    ).zero_()
                written = result.data_ptr() + start * result.itemsize
                launch(address, written, own + stage.saved_at, input)
                address = written

    def _compile(self) -> list[tuple[Stage, Launch]]:
        if self._steps is None:
            self._steps = [(stage, self._backend.prepare(stage.kernel)) for stage in self._stages()]
            if len(self._steps) == self._slabs.total == 1:
                ((stage, launch),) = self._steps
                self._only = None if stage.sparse or stage.saved_at else launch
        return self._steps
