"""How a kernel reaches its operands, and the types that their elements have in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from flashpool.trace import (
    Machine,
    Number,
    Pointer,
    Value,
)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype of registers for elements that are stored as `dtype`."""
    if dtype in (torch.float16, torch.bfloat16):
        return torch.float32
    return torch.uint8 if dtype == torch.bool else dtype


@dataclass(frozen=True)
class Access:
    """`width` elements in a row, at the same place in any operand of one shape."""

    machine: Machine
    steps: Sequence[Number]  # added one by one, so that neighbours share the first few additions
    width: int
    mask: Number
    ahead: Number = 0  # if set, the elements this much further on are prefetched
    # Given what was loaded and the operand's start, fills in the lanes that are copies of the edge.
    mend: Callable[[Value, Pointer], Value] | None = None

    def pointer(self, operand: str, dtype: torch.dtype) -> Pointer:
        pointer = sum(self.steps, start_of(self.machine, operand, dtype))
        if self.ahead != 0:
            self.machine.prefetch(pointer + self.ahead, self.width)
        return pointer

    def load(self, operand: str, dtype: torch.dtype, fill: float | None = 0) -> Value:
        value = self.pointer(operand, dtype).load(self.width, self.mask, fill).to(widened(dtype))
        return self.mend(value, start_of(self.machine, operand, dtype)) if self.mend else value

    def store(self, operand: str, dtype: torch.dtype, value: Value) -> None:
        self.pointer(operand, dtype).store(value, self.mask)


def start_of(machine: Machine, operand: str, dtype: torch.dtype) -> Pointer:
    return machine.pointer(operand, torch.uint8 if dtype == torch.bool else dtype)
