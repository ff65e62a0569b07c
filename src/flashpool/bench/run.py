"""Checks and times one case."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashpool import functional
from flashpool.bench.cases import Case
from flashpool.floor import beside_floor
from flashpool.timing import copies_needed, first, step

# From a case and an example input to the call that computes it, or None if the peer cannot.
type Peer = Callable[[Case, Tensor], Callable[..., Any] | None]

OURS = "flashpool"
PASSES = ("forward", "training")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    peers: Mapping[str, Peer]
    most_taps: float  # beyond which torch would take too long to be run
    seconds: float  # for each contender


def measure(case: Case, settings: Settings) -> dict[str, Any]:
    """Microseconds for flashpool, the floor and each peer that computes the right result."""
    device, size = settings.device, settings.dtype.itemsize
    inference, forward, backward = case.traffic(size)
    inputs = [_operands(case, settings) for _ in range(copies_needed(device, inference[0]))]
    slow = case.taps > settings.most_taps
    expected = _verify(_corner(case) if slow else case, settings, None if slow else inputs[0])
    record: dict[str, Any] = {
        name: getattr(case, name) for name in ("name", "family", "layout", "shape")
    }
    for name, traffic in zip(PASSES, ([inference], [forward, backward]), strict=True):
        trains = name == "training"
        if trains and not case.backward:
            break
        example = inputs[0][0].detach().requires_grad_(trains)
        functions = {OURS: case.bound(functional)}
        if not slow:
            with suppress(NotImplementedError):  # torch lacks some dtypes on a CPU
                (theirs := case.bound(torch.nn.functional))(*inputs[0])
                functions["torch"] = theirs
        for peer, build in settings.peers.items():
            function = build(case, example)
            if function and (
                slow or _agrees(function(example, *inputs[0][1:]), expected, settings.dtype)
            ):
                functions[peer] = function
        gradients = [
            torch.randn_like(first(functions[OURS](*x))) if trains else None for x in inputs
        ]
        calls = {
            who: [partial(step, function, *pair) for pair in zip(inputs, gradients, strict=True)]
            for who, function in functions.items()
        }
        record[name] = beside_floor(calls, traffic, device, settings.seconds)
    return record


def _operands(case: Case, settings: Settings) -> tuple[Tensor, ...]:
    input = case.input(settings.dtype, settings.device)
    if case.op != "max_unpool":
        return (input,)
    pool = getattr(functional, case.function.replace("unpool", "pool"))
    return pool(input, **case.args, return_indices=True)


def _corner(case: Case) -> Case:
    """As much of the case as torch can compute in a moment."""
    pool = case.pool
    lengths = [min(n, size + 8) for n, size in zip(case.shape[2:], pool.size, strict=True)]
    return replace(case, shape=(1, min(case.shape[1], 2), *lengths), sliced=(0, 0))


def _verify(case: Case, settings: Settings, operands: tuple[Tensor, ...] | None) -> Tensor:
    """Raises unless flashpool's output and gradient are torch's in 32 bits. Returns the output."""
    input, *rest = operands or _operands(case, settings)
    ours, theirs = case.bound(functional), case.bound(torch.nn.functional)
    # Contiguous, since torch's channels-last average backward is wrong for some paddings on a GPU.
    wide = input.to(torch.promote_types(input.dtype, torch.float32)).contiguous()
    actual, expected = [first(ours(input, *rest))], [first(theirs(wide, *rest))]
    # Torch's unpooling gives a gradient to each of equal indices, and ours only to the last.
    repeats = rest and any(map(operator.gt, case.pool.size, case.pool.stride))
    if case.backward and not repeats:
        gradient = torch.randn_like(actual[0])
        actual += step(ours, (input, *rest), gradient)
        expected += step(theirs, (wide, *rest), gradient.to(wide.dtype).contiguous())
    if not all(_agrees(*pair, input.dtype) for pair in zip(actual, expected, strict=True)):
        raise ArithmeticError(f"flashpool and torch disagree on {case}")
    return expected[0]


def _agrees(result: Any, expected: Tensor, dtype: torch.dtype) -> bool:
    actual, expected = first(result).detach(), expected.detach()
    limits = torch.finfo(dtype)
    tolerance = max(4 * limits.eps, 1e-4) * expected.abs().max().clamp(min=limits.tiny)
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)
