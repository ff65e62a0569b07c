"""A GPU: the rules, with settings that tuning has found better, and its memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from flashpool.backend import Launch, Request
from flashpool.gpu import launch
from flashpool.gpu.rules import GpuRules
from flashpool.gpu.tuning import alternatives
from flashpool.kernels.base import Kernel


class GpuBackend(GpuRules):
    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        self._tuned: dict[Request, Kernel] = {}
        if torch.cuda.device_count() == 1:  # then it is always the current one
            self.allocate = _empty_strided_cuda  # type: ignore[method-assign]

    def allocate(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        if torch._C._cuda_getDevice() == self._index:
            return _empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def choose(self, request: Request) -> Kernel:
        return self._tuned.get(request) or super().choose(request)

    def tune(self, request: Request, time: Callable[[], float]) -> None:
        best, least = self.choose(request), time()
        try:
            for kernel in set(alternatives(request.job, request.alignment, best)) - {best}:
                self._tuned[request] = kernel
                if (taken := time()) < 0.98 * least:  # less would be noise
                    best, least = kernel, taken
        finally:
            self._tuned[request] = best

    def prepare(self, kernel: Kernel) -> Launch:
        return launch.prepare(kernel, self._index)
