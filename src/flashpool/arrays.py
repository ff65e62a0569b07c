"""NumPy and CuPy arrays as tensors and back, sharing memory where the strides allow."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flashpool.errors import PoolError


def from_array(array: Any, name: str = "input") -> tuple[Tensor, Callable[[Tensor], Any]]:
    """The tensor, and the function that turns results into the same kind of array."""
    numpy, cupy = sys.modules.get("numpy"), sys.modules.get("cupy")
    if not any(module and isinstance(array, module.ndarray) for module in (numpy, cupy)):
        raise TypeError(f"{name} must be a tensor or a NumPy or CuPy array, got {type(array)}")
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise PoolError(f"{name} dtype must be a bool, integer or float, got {array.dtype}")
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if cupy and isinstance(array, cupy.ndarray):
        return torch.from_dlpack(array), cupy.from_dlpack  # DLPack orders the two streams
    assert numpy is not None
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    if not array.flags.writeable:  # nothing writes to an input, but torch would warn
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array), Tensor.numpy
