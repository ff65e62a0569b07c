"""Runs stages one after the other, with scratch tensors between them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flashpool.backend import Backend
from flashpool.stages import Stage


class Program:
    def __init__(self, stages: Sequence[Stage], backend: Backend) -> None:
        self.stages, self._allocate = list(stages), backend.allocate
        self._launches = [backend.prepare(stage.kernel) for stage in stages]
        self.only = self._launches[0] if len(stages) == 1 and not stages[0].sparse else None

    def __call__(
        self, source: torch.Tensor, target: torch.Tensor, saved: int = 0, input: int = 0
    ) -> None:
        """The target is dense and aligned; `saved` and `input` are addresses."""
        if self.only:
            self.only(source.data_ptr(), target.data_ptr(), saved, input)
            return
        for stage, launch in zip(self.stages, self._launches, strict=True):
            last = stage is self.stages[-1]
            result = target if last else self._allocate((stage.elements,), (1,), stage.dtype)
            if stage.sparse:
                result.zero_()
            launch(source.data_ptr(), result.data_ptr(), saved + stage.saved_at, input)
            source = result
