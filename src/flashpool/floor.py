"""The floor: a kernel that reads and writes as many bytes as a call must, and does nothing else."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor

from flashpool.backend import Launch, backend_for
from flashpool.kernels.access import Access
from flashpool.kernels.base import Kernel, Runtime
from flashpool.pool import Pool
from flashpool.timing import Call, compare, copies_needed
from flashpool.trace import Machine, Number, Pointer, ceil_div, minimum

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
    ahead: int  # elements to prefetch at, if any

    def cost(self) -> int:
        return max(self.reads, self.writes) * self.width

    def extents(self) -> list[Number]:
        return [self.items]

    def work(self, machine: Machine, item: list[Number]) -> None:
        def vector(operand: str, number: Number, count: Number) -> Pointer:
            at = minimum(number, count - 1) * self.width
            return Access(machine, [at], self.width, True, self.ahead).pointer(operand, _WORD)

        places = [item[0] + turn * self.items for turn in range(max(self.loads, self.stores))]
        total = machine.constant(0, _WORD, self.width)
        for at in places[: self.loads]:
            total += vector("source", at, self.reads).load(self.width)
        # The sum is never this, but a compiler that cannot know must keep every load.
        unlikely = total
        while unlikely.width > 1:
            low, high = machine.halves(unlikely)
            unlikely = low + high
        for at in places[: self.stores]:
            wanted = (at < self.writes) | unlikely.equals(-1)
            vector("target", at, self.writes).store(total, wanted)


def traffic(
    pool: Pool, shape: Sequence[int], channels_last: bool, itemsize: int
) -> list[tuple[int, int]]:
    """The bytes that must be read and written: by inference, by forward, and by backward."""
    inputs, outputs = prod(shape) * itemsize, prod(pool.output_shape(shape, torch.float32))
    windows = pool.windows(shape[-pool.rank :])[0] if outputs else []
    rows = windows if channels_last else windows[:-1]  # a stride saves only what it skips whole
    read = int(inputs * prod(min(w.size * w.count / w.length, 1) for w in rows))
    written = outputs * (itemsize + (pool.index_dtype.itemsize if pool.index_dtype else 0))
    saved, again = outputs * bool(pool.extreme), inputs * (pool.reduction == "lp")
    return [(read, written), (read, written + saved), (outputs * itemsize + saved + again, inputs)]


def floor_calls(
    moves: Sequence[tuple[int, int]], device: torch.device
) -> dict[int, list[Callable[[], list[Tensor]]]]:
    """By depth, and for each copy of the sources: a call that moves these bytes, (read, written).

    Several pairs stand for a forward and a backward, whose fresh targets are alive together.
    """
    backend = backend_for(device)
    width = backend.stream_bytes // _WORD.itemsize
    vectors = [[max(n // (width * _WORD.itemsize), 1) for n in moved] for moved in moves]
    copies = [
        [
            torch.randint(1 << 20, (reads * width,), dtype=_WORD, device=device)
            for reads, _ in vectors
        ]
        for _ in range(copies_needed(device, moves[0][0]))
    ]

    def prepare(reads: int, writes: int, depth: int) -> Launch:
        items = ceil_div(max(reads, writes), depth)
        sizes = Runtime(items), width, Runtime(reads), Runtime(writes)
        per_item = ceil_div(reads, items), ceil_div(writes, items)
        wide, ahead = max(reads, writes) * width >= 1 << 30, backend.ahead_bytes // _WORD.itemsize
        return backend.prepare(Stream(*sizes, *per_item, ahead, wide=wide))

    def call(launches: list[Launch], sources: list[Tensor]) -> list[Tensor]:
        targets = []
        for launch, source, (_, writes) in zip(launches, sources, vectors, strict=True):
            targets.append(backend.allocate((writes * width,), (1,), _WORD))
            launch(source.data_ptr(), targets[-1].data_ptr(), 0, 0)
        return targets

    kernels = {depth: [prepare(*moved, depth) for moved in vectors] for depth in DEPTHS}  # type: ignore[call-arg]
    return {
        depth: [partial(call, each, sources) for sources in copies]
        for depth, each in kernels.items()
    }


def beside_floor(
    contenders: Mapping[str, Sequence[Call]],
    moves: Sequence[tuple[int, int]],
    device: torch.device,
    seconds: float = 0.03,
) -> dict[str, float]:
    """Microseconds for each contender and, as "floor", for the moves, all measured alike."""
    everyone: dict[str | int, Sequence[Call]] = {**contenders, **floor_calls(moves, device)}  # type: ignore[dict-item]
    times = compare(everyone, device, seconds)
    return {name: times[name] for name in contenders} | {"floor": min(times[n] for n in DEPTHS)}
