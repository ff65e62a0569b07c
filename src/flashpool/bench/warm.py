"""Fills Triton's cache on every core, so that timing does not wait for one compiler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
import triton

from flashpool.bench.cases import Case
from flashpool.gpu.compiler import compile_kernel
from flashpool.kernels.base import Kernel
from flashpool.schedule import Schedule


def kernels_of(case: Case, dtype: torch.dtype, device: torch.device) -> Iterator[Kernel]:
    example = case.input(dtype, "meta")
    aligned = int(example.storage_offset()) * dtype.itemsize % 16 == 0
    for trains in {False, case.backward}:
        schedule = Schedule(case.pool, case.shape, example.stride(), dtype, device, aligned, trains)
        stages = schedule.forward_stages() + (schedule.backward_stages() if trains else [])
        yield from (stage.kernel for stage in stages)


def compile_all(kernels: Iterable[Kernel]) -> None:
    target = triton.runtime.driver.active.get_current_target()
    templates = {kernel.template()[0] for kernel in kernels}
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as workers:
        list(workers.map(partial(_compile, target), templates))


def _compile(target: Any, template: Kernel) -> None:
    compile_kernel(template, target)
