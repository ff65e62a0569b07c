"""The floor: a kernel that reads and writes as many bytes as a call must, and does nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from flashpool.backend import Launch, backend_for
from flashpool.kernels.base import Kernel, Runtime
from flashpool.timing import compare, copies_needed
from flashpool.trace import Machine, Number, ceil_div, minimum

DEPTHS = (1, 4, 8)  # vectors per work item; the fastest counts
_WORD = torch.int32


@dataclass(frozen=True)
class Stream(Kernel):
    items: int
    width: int
    reads: int  # vectors in all
    writes: int
    loads: int  # vectors per work item
    stores: int

    def cost(self) -> int:
        return max(self.reads, self.writes) * self.width

    def extents(self) -> list[Number]:
        return [self.items]

    def work(self, machine: Machine, item: list[Number]) -> None:
        source, target = machine.pointer("source", _WORD), machine.pointer("target", _WORD)
        places = [item[0] + turn * self.items for turn in range(max(self.loads, self.stores))]
        total = machine.constant(0, _WORD, self.width)
        for at in places[: self.loads]:
            total += (source + minimum(at, self.reads - 1) * self.width).load(self.width)
        # The sum is never this, but a compiler that cannot know must keep every load.
        unlikely = total
        while unlikely.width > 1:
            low, high = machine.halves(unlikely)
            unlikely = low + high
        for at in places[: self.stores]:
            wanted = (at < self.writes) | unlikely.equals(-1)
            (target + minimum(at, self.writes - 1) * self.width).store(total, wanted)


def floor_time(read: int, written: int, device: torch.device) -> float:
    """Microseconds to move these bytes into a fresh tensor, measured as any call is."""
    backend = backend_for(device)
    width = backend.row_width(1 << 10, _WORD)
    reads, writes = (max(size // (width * _WORD.itemsize), 1) for size in (read, written))
    sources = [
        torch.randint(1 << 20, (reads * width,), dtype=_WORD, device=device)
        for _ in range(copies_needed(device, read))
    ]

    def call(launch: Launch, source: Tensor) -> Tensor:
        target = backend.allocate((writes * width,), (1,), _WORD)
        launch(source.data_ptr(), target.data_ptr(), 0, 0)
        return target

    contenders = {}
    for depth in DEPTHS:
        items = ceil_div(max(reads, writes), depth)
        sizes = Runtime(items), width, Runtime(reads), Runtime(writes)
        per_item = ceil_div(reads, items), ceil_div(writes, items)
        launch = backend.prepare(Stream(*sizes, *per_item, wide=max(read, written) >= 1 << 32))
        contenders[depth] = [partial(call, launch, source) for source in sources]
    return min(compare(contenders, device, 0.01).values())
