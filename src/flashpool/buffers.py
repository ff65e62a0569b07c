"""Checks the tensors that a caller hands to a plan, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool.errors import PoolError
from flashpool.plain import PLAIN
from flashpool.schedule import is_ready


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[Any, ...]
    device: torch.device
    rank: int

    def check(self, name: str, tensor: Any, optional: bool = False) -> None:
        if tensor is None and optional:
            return
        if type(tensor) not in PLAIN or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be a plain dense tensor, got {type(tensor)}")
        shape = tuple(tensor.shape)
        if shape != self.shape:
            raise PoolError(
                f"{name} has the wrong {self._difference(shape)}: "
                f"expected {self.shape}, got {shape}"
            )
        if tensor.dtype not in self.dtypes:
            expected = " or ".join(map(str, self.dtypes))
            raise PoolError(f"{name} has the wrong dtype: expected {expected}, got {tensor.dtype}")
        if tensor.device != self.device:
            raise PoolError(
                f"{name} is on the wrong device: expected {self.device}, got {tensor.device}"
            )

    def _difference(self, shape: tuple[int, ...]) -> str:
        if len(shape) != len(self.shape):
            return "rank"
        leading = len(shape) - self.rank
        names = ["batch", "channels"][2 - leading :] + ["size"] * self.rank
        return next(name for name, a, b in zip(names, shape, self.shape, strict=True) if a != b)


def check_apart(written: Mapping[str, Tensor | None], read: Mapping[str, Tensor | None]) -> None:
    """No buffer may share memory with itself or another. Interleaved views count as sharing."""
    spans = {
        name: _span(t) for name, t in {**read, **written}.items() if t is not None and t.numel()
    }
    for name in spans.keys() & written.keys():
        if _overlaps_itself(written[name]):
            raise PoolError(f"{name} overlaps itself: its strides are {written[name].stride()}")  # type: ignore[union-attr]
        for other, span in spans.items():
            if other != name and span.start < spans[name].stop and spans[name].start < span.stop:
                raise PoolError(f"{name} overlaps {other} in memory")


def _span(tensor: Tensor) -> range:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _overlaps_itself(tensor: Any) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def usable(buffer: Tensor | None, strides: tuple[int, ...]) -> Tensor | None:
    """The buffer, if the kernels can write into it."""
    return buffer if buffer is not None and is_ready(buffer, strides) else None


def delivered(result: Tensor, buffer: Tensor | None) -> Tensor:
    """The result in the caller's buffer, if there is one."""
    if buffer is None:
        return result
    if buffer is result:
        torch.autograd.graph.increment_version(buffer)  # autograd may have saved its old values
    else:
        buffer.detach().copy_(result)
    return buffer
