"""Launches compiled kernels on torch's current stream, without Triton's argument binder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import torch
import triton
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from flashpool.backend import Launch, Request
from flashpool.gpu.compiler import compile_kernel
from flashpool.gpu.rules import GpuRules
from flashpool.gpu.tuning import alternatives
from flashpool.kernels.base import Kernel
from flashpool.trace import ceil_div, evaluate


def programs(kernel: Kernel) -> int:
    block, depth, group, _ = kernel.threads
    return int(ceil_div(prod(kernel.extents()) * group, block * depth))


class GpuBackend(GpuRules):
    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        self._tuned: dict[Request, Kernel] = {}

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
        device, (template, integers) = self._index, kernel.template()
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
            compiled, traced = compile_kernel(template, target, device)
            run = compiled.run  # loads the binary
        grid = programs(kernel)
        parameters = evaluate(traced.parameters, integers, 64 if kernel.wide else 32)
        current_device, current_stream = (
            torch._C._cuda_getDevice,
            torch._C._cuda_getCurrentRawStream,
        )
        # What `CompiledKernel.run` takes after the stream. The blanks are profiling hooks.
        handles = compiled.function, compiled.packed_metadata, None, None, None

        def launch(source: int, target: int, saved: int, input: int) -> None:
            if current_device() == device:
                stream = current_stream(device)
                run(grid, 1, 1, stream, *handles, source, target, saved, input, *parameters)
            else:
                with torch.cuda.device(device):
                    launch(source, target, saved, input)

        launch.code = compiled  # type: ignore[attr-defined]
        return launch
