"""What flashpool would gain on the pooling calls of one model."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashpool import nn
from flashpool.adopt import Patch
from flashpool.dropin import STAND_INS, TORCH
from flashpool.timing import compare, copies_needed, first, step


@dataclass
class PoolingCall:
    function: str
    shape: tuple[int, ...]
    arguments: str
    count: int  # how often the model makes it
    torch_us: float  # for one call, with its backward if the model trains
    flashpool_us: float
    bytes_saved: int  # that autograd need not keep for one call, unless another layer does


class Profile(list[PoolingCall]):
    """The distinct calls, in order. It prints as a table."""

    def __repr__(self) -> str:
        from rich.console import Console
        from rich.table import Table

        table = Table("call", "input", "count", "torch, µs", "flashpool, µs", "gain", "saved, MB")

        def add(name: str, shape: str, calls: list[PoolingCall]) -> None:
            theirs, ours, saved = (
                sum(call.count * getattr(call, field) for call in calls)
                for field in ("torch_us", "flashpool_us", "bytes_saved")
            )
            figures = f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}x", f"{saved / 1e6:.1f}"
            table.add_row(name, shape, str(sum(call.count for call in calls)), *figures)

        for call in self:
            add(f"{call.function}({call.arguments})", "x".join(map(str, call.shape)), [call])
        if self:
            table.add_section()
            add("total", "", self)
        text = io.StringIO()
        Console(file=text, width=120, markup=False).print(table)
        return text.getvalue()


def profile(model: Callable[..., Any], *inputs: Any, **keywords: Any) -> Profile:
    """Runs the model once, and times each pooling call that it makes in torch and in flashpool.

    Calls whose input needs a gradient are timed with their backward. The model's buffers and the
    random state are left as they were.
    """
    with torch.random.fork_rng(
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    ):
        calls = _record(model, inputs, keywords)
        return Profile(_measure(len(each), *each[0]) for each in calls.values())


def _record(
    model: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, list[tuple[Any, ...]]]:
    calls: dict[str, list[tuple[Any, ...]]] = {}

    def recorded(name: str, input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, Tensor) and input.is_floating_point():
            key = name, input.shape, input.stride(), input.dtype, input.requires_grad
            seen = calls.setdefault(f"{key} {_spelled(args, kwargs)}", [])
            seen.append(() if seen else (name, input.detach(), input.requires_grad, args, kwargs))
        return STAND_INS[name](input, *args, **kwargs)

    recorders = {name: partial(recorded, name) for name in STAND_INS}
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    adopted = [
        m for m in modules if isinstance(m, nn._Pooling) and m._functions[1] and not m.extras
    ]
    try:
        for module in adopted:
            module._functions = (recorders[module._functions[0].__name__],) * 2
        with Patch(recorders):
            if isinstance(model, torch.nn.Module):
                buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
                torch.func.functional_call(model, buffers, inputs, keywords)
            else:
                model(*inputs, **keywords)
    finally:
        for module in adopted:
            del module._functions
    return calls


def _spelled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    shown = [repr(each) for each in args if not isinstance(each, Tensor)]
    given = [f"{name}={x!r}" for name, x in kwargs.items() if not isinstance(x, Tensor) and x]
    return ", ".join(shown + given)


def _measure(
    count: int, name: str, input: Tensor, trains: bool, args: Any, kwargs: Any
) -> PoolingCall:
    functions = {"torch": TORCH[name], "ours": STAND_INS[name]}
    bound = {who: partial(_call, function, args, kwargs) for who, function in functions.items()}
    inputs = [input, *(input.clone() for _ in range(copies_needed(input.device, input.nbytes) - 1))]
    gradient = torch.randn_like(bound["ours"](input)) if trains else None
    calls = {who: [partial(step, f, (x,), gradient) for x in inputs] for who, f in bound.items()}
    times = compare(calls, input.device)
    kept = {who: _bytes_kept(f, input.detach().requires_grad_(trains)) for who, f in bound.items()}
    described = name, tuple(input.shape), _spelled(args, kwargs), count
    return PoolingCall(*described, times["torch"], times["ours"], kept["torch"] - kept["ours"])


def _call(function: Callable[..., Any], args: Any, kwargs: Any, input: Tensor) -> Tensor:
    return first(function(input, *args, **kwargs))


def _bytes_kept(function: Callable[[Tensor], Tensor], input: Tensor) -> int:
    kept: dict[int, Tensor] = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t
    ):
        function(input)
    return sum(tensor.nbytes for tensor in kept.values())
