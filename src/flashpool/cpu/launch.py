"""Calls compiled kernels on torch's own threads, and allocates their outputs."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from collections.abc import Sequence
from math import prod

import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from flashpool.backend import Launch
from flashpool.cpu.compiler import compile_kernel
from flashpool.cpu.host import Host
from flashpool.kernels.base import Kernel
from flashpool.trace import evaluate

# Waking a thread costs about as much as moving this many elements.
THREAD_ELEMENTS = 1 << 15
HUGE_PAGES_FROM = 4 << 20  # bytes
# A system that overcommits grants any size, and kills the process that writes it. This leaves room
# for swap.
MOST_BYTES = 4 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

_Int, _Address = ctypes.c_int64, ctypes.c_void_p
_Body = ctypes.CFUNCTYPE(None, _Int, _Int, ctypes.c_char_p)
_torch = ctypes.CDLL(torch._C.__file__)  # finds symbols in the libraries that it depends on too
_parallel_for = ctypes.CFUNCTYPE(ctypes.c_int32, _Int, _Int, _Int, _Address, ctypes.c_char_p)(
    ("torch_parallel_for", _torch)
)
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, _Address, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", _torch)
)
_pack_operands = struct.Struct("4Q").pack


def prepare(kernel: Kernel, host: Host) -> Launch:
    template, integers = kernel.template()
    compiled = compile_kernel(template, host)
    values = evaluate(compiled.parameters, integers, 64)
    parameters = struct.pack(f"{len(values)}q", *values)
    count = prod(kernel.extents())
    least = max(count * THREAD_ELEMENTS // kernel.cost(), 1)  # work items per thread
    zero, items, grain = _Int(0), _Int(count), _Int(least)
    body, address = _Body(compiled.address), _Address(compiled.address)
    body.code = address.code = compiled  # type: ignore[attr-defined]

    def alone(source: int, target: int, saved: int, input: int) -> None:
        body(zero, items, _pack_operands(source, target, saved, input) + parameters)

    def together(source: int, target: int, saved: int, input: int) -> None:
        arguments = _pack_operands(source, target, saved, input) + parameters
        if _parallel_for(zero, items, grain, address, arguments):
            raise RuntimeError("torch could not start its threads")

    return together if count >= 2 * least else alone


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor: torch.Tensor = _empty_strided_cpu(shape, strides, dtype)
    if (size := tensor.nbytes) < HUGE_PAGES_FROM:
        return tensor
    if size > MOST_BYTES:
        raise torch.OutOfMemoryError(
            f"cannot allocate {size} bytes for shape {tuple(shape)}: over four times all memory"
        )
    if sys.platform == "linux":
        # Faulting in small pages takes longer than the pooling does.
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, size - skip, mmap.MADV_HUGEPAGE)
    return tensor
