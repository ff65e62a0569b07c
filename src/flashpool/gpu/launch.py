"""Hands compiled kernels to the driver, on torch's current stream.

Triton's launchers would add a microsecond or more to each call, and a C compilation to the first.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import torch
import triton

from flashpool.backend import Launch
from flashpool.gpu.compiler import compile_kernel
from flashpool.gpu.machine import stacked
from flashpool.kernels.base import Kernel
from flashpool.trace import Formula, ceil_div, evaluate

# The library and its function, which takes the same arguments from both vendors.
_DRIVERS = {
    "cuda": ("libcuda.so.1", "cuLaunchKernelEx"),
    "hip": (torch._C.__file__, "hipDrvLaunchKernelEx"),
}
# The sizes of the grid, the block and shared memory; the stream; no attributes.
_CONFIGURATION = "32sQ16x"
_MOST_ARGUMENTS = 512  # of 8 bytes each, as the drivers allow


class _Memory(threading.local):
    """A thread's launch configuration followed by the arguments, and a pointer to each of those."""

    def __init__(self) -> None:
        start = struct.calcsize(_CONFIGURATION)
        packed = ctypes.create_string_buffer(start + 8 * _MOST_ARGUMENTS)
        first = ctypes.addressof(packed) + start
        pointers = (ctypes.c_void_p * _MOST_ARGUMENTS)(
            *range(first, first + 8 * _MOST_ARGUMENTS, 8)
        )
        self.parts = packed, pointers


_memory = _Memory()


def programs(kernel: Kernel) -> int:
    block, depth, group, _, stack = kernel.threads
    return int(ceil_div(prod(stacked(kernel.extents(), stack)) * group, block * depth))


@cache  # binaries stay loaded, as a CUDA graph may still hold them
def _load(template: Kernel, device: int) -> tuple[Any, int, Any, Sequence[Formula]]:
    """The driver's launch function, the kernel's handle, its metadata and its parameters."""
    with torch.cuda.device(device):
        driver = triton.runtime.driver.active
        target = driver.get_current_target()
        binary, traced = compile_kernel(template, target)
        loaded = driver.utils.load_binary(
            binary.name, binary.kernel, binary.metadata.shared, device
        )
    library, name = _DRIVERS[target.backend]
    return ctypes.CDLL(library)[name], loaded[1], binary.metadata, traced.parameters


def prepare(kernel: Kernel, device: int) -> Launch:
    template, integers = kernel.template()
    start, handle, metadata, formulas = _load(template, device)
    block = metadata.num_warps * metadata.target.warp_size
    grid = min(programs(kernel), 1 << 31)  # which the driver refuses, if the allocator has not
    sizes = struct.pack("8I", grid, 1, 1, block, 1, 1, metadata.shared, 0)
    # Triton appends two pointers to scratch memory, which these kernels do not use.
    values = *evaluate(formulas, integers, 64 if kernel.wide else 32), 0, 0
    parameters, function = struct.pack(f"{len(values)}q", *values), ctypes.c_void_p(handle)
    pack = struct.Struct(f"{_CONFIGURATION}4Q{len(parameters)}s").pack_into
    current_device, stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    several = torch.cuda.device_count() > 1

    def launch(source: int, target: int, saved: int, input: int) -> None:
        packed, pointers = _memory.parts
        pack(packed, 0, sizes, stream(device), source, target, saved, input, parameters)
        if (several and current_device() != device) or start(packed, function, pointers, None):
            with torch.cuda.device(device):
                torch.cuda.set_device(device)  # gives a new thread the device's context
                if status := start(packed, function, pointers, None):
                    raise RuntimeError(f"{kernel.name} failed to launch: driver error {status}")

    return launch
