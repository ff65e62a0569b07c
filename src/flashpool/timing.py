"""Times calls side by side: device time on a GPU, wall time on a CPU, in microseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

type Call = Callable[[], Any]

_COLD_BYTES = 256 << 20  # several times a GPU's L2 cache
_MOST_COPIES = 24
_SLOW = 0.02  # seconds; one run of a call this long is a measurement
_REPLAYS = 7
_ROUNDS = 3


def copies_needed(device: torch.device, size: int) -> int:
    """How many inputs of `size` bytes to rotate, so that a GPU finds none in its cache."""
    return (
        min(max(-(-_COLD_BYTES // max(size, 1)), 2), _MOST_COPIES) if device.type == "cuda" else 1
    )


def step(function: Callable[..., Any], operands: Sequence[Tensor], gradient: Tensor | None) -> Any:
    """The forward, and the backward to the first operand if there is a gradient."""
    if gradient is None:
        return function(*operands)
    input = operands[0].detach().requires_grad_()
    output = first(function(input, *operands[1:]))
    return output, torch.autograd.grad(output, input, gradient)[0]


def first(result: Any) -> Tensor:
    """The output among a pooling call's results."""
    return torch.as_tensor(result[0] if isinstance(result, tuple) else result)


def compare[Key](
    contenders: Mapping[Key, Sequence[Call]], device: torch.device, seconds: float = 0.03
) -> dict[Key, float]:
    """Each contender is the same call on each copy of the input, and gets about `seconds`."""
    best: dict[Key, float] = {}
    if device.type == "cuda":
        with torch.cuda.device(device):
            # Twice in turn: for a moment after memory is freed, everything runs 15% slower.
            for name, calls in [*contenders.items()] * 2:
                if best.get(name, 0) < 1e3:
                    best[name] = min(best.get(name, float("inf")), _device_time(calls))
        return best
    for _ in range(_ROUNDS):  # taking turns spreads a noisy neighbour over all of them
        for name, (call, *_) in contenders.items():
            if best.get(name, 0) < 10 * seconds:
                best[name] = min(best.get(name, float("inf")), _fastest(call, seconds / _ROUNDS))
    return {name: fastest * 1e6 for name, fastest in best.items()}


def _fastest(call: Call, seconds: float) -> float:
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < seconds and len(times) < 200):  # the first warms up
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _device_time(calls: Sequence[Call]) -> float:
    """The median over replays of a CUDA graph that holds all the calls, per call."""
    torch.cuda.synchronize()
    stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        calls[0]()
        if (once := _elapsed(calls[-1])) > _SLOW * 1e6:
            return once
        calls = [*calls] * -(-8 // len(calls))
        graph.capture_begin()
        outputs = [call() for call in calls]  # all alive, or one would be reused, in the cache
        graph.capture_end()
        times = [_elapsed(graph.replay) for _ in range(1 + (_REPLAYS if once < 1e3 else 1))]
    del outputs, graph
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()  # a graph's memory is not reused, nor freed during a capture
    return statistics.median(times[1:]) / len(calls)


def _elapsed(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
