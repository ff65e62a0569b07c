"""States in a thread's scratch memory."""

from __future__ import annotations

from flashpool.cpu.machine import LlvmMachine
from flashpool.trace import Machine, Number, State


class Buffer:
    def __init__(self, machine: Machine, like: State, count: int) -> None:
        assert isinstance(machine, LlvmMachine)
        self.width = like[0].width
        self.fields = [machine.scratch(value.dtype, count) for value in like]

    def __getitem__(self, at: Number) -> State:
        return tuple((field + at).load(self.width) for field in self.fields)

    def __setitem__(self, at: Number, state: State) -> None:
        for field, value in zip(self.fields, state, strict=True):
            (field + at).store(value)
