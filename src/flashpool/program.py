"""Runs stages one after the other, with scratch tensors between them."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from flashpool.backend import Backend, Launch
from flashpool.stages import Stage


class Program:
    """Nothing is chosen or compiled until it is needed."""

    def __init__(self, stages: Callable[[], list[Stage]], backend: Backend) -> None:
        self._stages, self._backend = stages, backend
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
        steps = self._compile()
        for number, (stage, launch) in enumerate(steps, 1):
            last = number == len(steps)
            result = (
                target if last else self._backend.allocate((stage.elements,), (1,), stage.dtype)
            )
            if stage.sparse:
                result.zero_()
            launch(source.data_ptr(), result.data_ptr(), saved + stage.saved_at, input)
            source = result

    def _compile(self) -> list[tuple[Stage, Launch]]:
        if self._steps is None:
            self._steps = [(stage, self._backend.prepare(stage.kernel)) for stage in self._stages()]
            if len(self._steps) == 1 and not self._steps[0][0].sparse:
                self._only = self._steps[0][1]
        return self._steps
