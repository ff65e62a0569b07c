"""The kernels as registered operators, for `torch.compile`, `torch.export` and dispatch modes.

The operators take any strides, so a compiler may choose the layout around them. That works because
what they save is shaped like the output. Only the offsets of large or reflected windows are an
opaque buffer, which ties the call to the `channels_last` that was traced.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from flashpool.backend import DEVICE_TYPES
from flashpool.decompose import decomposed
from flashpool.layout import is_channels_last, strides_in_format
from flashpool.passes import SHARED_BLOCK, takes_one_pass
from flashpool.pool import Pool
from flashpool.schedule import CACHED_SCHEDULES, Schedule, cached_schedule, dense, schedule_for
from flashpool.stages import saved_dtype

type Results = tuple[Tensor, Tensor, Tensor]

_POOL = (
    "str reduction, SymInt[] size, SymInt[] stride, SymInt[] dilation, SymInt[] padding, "
    "bool ceil_mode, bool count_include_pad, SymInt divisor, float power, str padding_mode, "
    "ScalarType? index_dtype"
)
_SCHEMAS = {
    "pool": f"(Tensor input, bool trains, bool channels_last, {_POOL}) -> (Tensor, Tensor, Tensor)",
    "pool_backward": "(Tensor gradient, Tensor saved, Tensor input, SymInt[] shape, "
    f"bool channels_last, {_POOL}) -> Tensor",
    "winners": "(Tensor like, Tensor saved, SymInt[] shape, "
    f"bool channels_last, {_POOL}) -> Tensor",
}
for _name, _schema in _SCHEMAS.items():
    _tags = torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag
    torch.library.define(f"flashpool::{_name}", _schema, tags=_tags)


def pool_op(pool: Pool, input: Tensor, trains: bool) -> Results:
    """The output, the indices and what backward needs; the last two may be empty."""
    channels_last = is_channels_last(input.shape, input.stride(), pool.rank)
    return torch.ops.flashpool.pool(input, trains, channels_last, *pool)


def differentiable_backward(
    pool: Pool,
    gradient: Tensor,
    saved: Tensor | None,
    input: Tensor | None,
    shape: Sequence[int],
    channels_last: bool,
) -> Tensor:
    if input is not None and torch.is_grad_enabled():  # lp pooling is not linear in its input
        output, _ = decomposed(pool, input, False)
        return torch.autograd.grad(output, input, gradient, create_graph=True)[0]
    nothing = torch.empty(0, device=gradient.device)
    tensors = [nothing if tensor is None else tensor for tensor in (saved, input)]
    return torch.ops.flashpool.pool_backward(gradient, *tensors, shape, channels_last, *pool)


def frozen_fields(fields: Sequence[Any]) -> tuple[Any, ...]:
    """A pool's fields, of which the dispatcher makes lists."""
    return fields[0], *map(tuple, fields[1:5]), *fields[5:]


def as_pool(fields: Sequence[Any]) -> Pool:
    return Pool._make(frozen_fields(fields))


def _is_small(pool: Pool, input: Tensor) -> bool:
    return not pool.adaptive and takes_one_pass(pool.size, pool.stride, input.is_cpu)


def _is_opaque(pool: Pool, input: Tensor) -> bool:
    """Whether what the offsets mean depends on the passes, and so on the layout."""
    return bool(pool.extreme) and (not _is_small(pool, input) or pool.padding_mode == "reflect")


def _empty(like: Tensor, shape: Sequence[int], last: bool, dtype: torch.dtype | None) -> Tensor:
    if dtype is None:
        return like.new_empty(0)
    return like.new_empty_strided(shape, strides_in_format(shape, last), dtype=dtype)


def _in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    if tensor.stride() == strides_in_format(tensor.shape, channels_last):
        return tensor
    return _empty(tensor, tensor.shape, channels_last, tensor.dtype).copy_(tensor)


def _opaque_bytes(pool: Pool, input: Tensor, output_shape: Sequence[int]) -> int:
    if _is_small(pool, input):
        return prod(output_shape)
    # The most that any split into passes saves, in arithmetic that symbolic sizes can do: an offset
    # for each result of each axis, and for each block or part of a window. Half as much
    # again is for slabs that overlap.
    shape = list(input.shape)
    for axis in range(-pool.rank, 0) if pool.padding_mode else ():
        shape[axis] += sum(pool.pads(pool.rank + axis, shape[axis]))
    offsets = prod(shape) // 64 + 128
    for axis in range(-1, -pool.rank - 1, -1):
        if not pool.adaptive and SHARED_BLOCK <= pool.stride[axis] < pool.size[axis]:
            offsets += prod(shape) // 2
        shape[axis] = output_shape[axis]
        offsets += prod(shape)
    short = not pool.adaptive and prod(pool.size) <= 1 << 15
    return offsets * (3 if short else 6)


def _pool_fake(input: Tensor, trains: bool, channels_last: bool, *fields: Any) -> Results:
    pool = as_pool(fields)
    shape = pool.output_shape(input.shape, input.dtype)
    if trains and _is_opaque(pool, input):
        saved = input.new_empty(_opaque_bytes(pool, input, shape), dtype=torch.uint8)
    else:
        channels_last = is_channels_last(input.shape, input.stride(), pool.rank)
        saved = _empty(
            input, shape, channels_last, saved_dtype(pool, input.dtype) if trains else None
        )
    output = _empty(input, shape, channels_last, input.dtype)
    return output, _empty(input, shape, channels_last, pool.index_dtype), saved


def _pool(input: Tensor, *arguments: Any) -> Results:
    return forward_for(input, *arguments)(input)


def forward_for(
    example: Tensor, trains: bool, channels_last: bool, *fields: Any
) -> Callable[[Tensor], Results]:
    pool = as_pool(fields)
    opaque = trains and _is_opaque(pool, example)
    if opaque and is_channels_last(example.shape, example.stride(), pool.rank) != channels_last:
        return lambda input: _pool(_in_format(input, channels_last), trains, channels_last, *fields)
    schedule = schedule_for(pool, example, trains)
    schedule.streamline()
    allocate, pooled, indexed = schedule.backend.allocate, schedule.pooled, bool(pool.index_dtype)
    nothing = (0,), (1,), example.dtype
    kept: tuple[Sequence[int], Sequence[int], torch.dtype] = nothing
    if opaque:
        size = _opaque_bytes(pool, example, schedule.output_shape)
        assert size >= schedule.saved_bytes
        kept = (size,), (1,), torch.uint8
    elif trains and (dtype := saved_dtype(pool, example.dtype)):
        kept = schedule.output_shape, schedule.output_strides, dtype

    def forward(input: Tensor) -> Results:
        saved = allocate(*kept)
        if opaque:
            saved[schedule.saved_bytes :] = 0  # equal inputs must give equal results
        results = pooled(input, None if kept is nothing else saved)
        output, indices = results if indexed else (results, allocate(*nothing))
        return output, indices, saved

    return forward


def backward_format(pool: Pool, gradient: Tensor, saved: Tensor, channels_last: bool) -> bool:
    """The layout that the compiler chose, where the tensors show it."""
    shaped = saved if saved.dim() > 1 else gradient
    strides, rank = shaped.stride(), pool.rank
    if (saved.dim() == 1 and saved.numel()) or prod(shaped.shape[-rank:]) == 1 or 0 in strides:
        return channels_last
    return is_channels_last(shaped.shape, strides, rank)


_strides = lru_cache(CACHED_SCHEDULES)(strides_in_format)


def backward_schedule(
    pool: Pool, like: Tensor, shape: Sequence[int], channels_last: bool
) -> Schedule:
    sizes = tuple(shape)
    return cached_schedule(
        pool, sizes, _strides(sizes, channels_last), like.dtype, like.device, True, True
    )


def _as_saved(schedule: Schedule, saved: Tensor) -> Tensor:
    return dense(schedule.backend, saved, schedule.output_strides) if saved.dim() > 1 else saved


def _backward_fake(
    gradient: Tensor, saved: Tensor, input: Tensor, shape: list[int], last: bool, *fields: Any
) -> Tensor:
    last = backward_format(as_pool(fields), gradient, saved, last)
    return _empty(gradient, shape, last, gradient.dtype)


def run_backward(
    gradient: Tensor, saved: Tensor, input: Tensor, shape: list[int], last: bool, *fields: Any
) -> Tensor:
    pool = as_pool(fields)
    last = backward_format(pool, gradient, saved, last)
    schedule = backward_schedule(pool, gradient, shape, last)
    into = _empty(gradient, shape, last, gradient.dtype) if last != schedule.channels_last else None
    kept = input if schedule.keeps_input else None
    return schedule.backward(gradient, _as_saved(schedule, saved), kept, into)


def _winners_fake(like: Tensor, saved: Tensor, shape: list[int], last: bool, *_: Any) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.int64)


def _winners(like: Tensor, saved: Tensor, shape: list[int], last: bool, *fields: Any) -> Tensor:
    schedule = backward_schedule(
        as_pool(fields)._replace(index_dtype=torch.int64), like, shape, last
    )
    return _in_format(schedule.indices(_as_saved(schedule, saved)), False)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, ctx.trains, ctx.channels_last, *fields = inputs
    ctx.pool, ctx.shape = as_pool(fields), input.shape
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        output[2], input if ctx.pool.reduction == "lp" or not ctx.trains else None
    )


def _pool_derivative(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    (saved, input), pool, rest = ctx.saved_tensors, ctx.pool, [None] * (2 + len(ctx.pool))
    if gradient is None:
        return None, *rest
    if not ctx.trains:  # a graph that was exported for inference
        saved = torch.ops.flashpool.pool(input.detach(), True, ctx.channels_last, *pool)[2]
    kept = input if pool.reduction == "lp" else None
    return differentiable_backward(pool, gradient, saved, kept, ctx.shape, ctx.channels_last), *rest


def _keep_for_second(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, saved, _, ctx.shape, ctx.channels_last, *fields = inputs
    ctx.pool = as_pool(fields)
    ctx.save_for_backward(saved)


def _backward_derivative(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The backward is linear: its own backward pools again, with the same winners."""
    pool, rank = ctx.pool, ctx.pool.rank
    if pool.extreme:
        like = gradient.detach().new_empty(pool.output_shape(ctx.shape, gradient.dtype))
        arguments = *ctx.saved_tensors, ctx.shape, ctx.channels_last, *pool
        winners = torch.ops.flashpool.winners(like, *arguments)
        taken = gradient.flatten(-rank).gather(-1, winners.flatten(-rank).clamp(min=0))
        result = torch.where(winners >= 0, taken.view(winners.shape), 0)
    else:
        result = pool_op(pool, gradient, True)[0]
    return result, *[None] * (4 + len(pool))


for _name, _real, _fake, _derivative, _keep in (
    ("pool", _pool, _pool_fake, _pool_derivative, _keep_for_backward),
    ("pool_backward", run_backward, _backward_fake, _backward_derivative, _keep_for_second),
    ("winners", _winners, _winners_fake, None, None),
):
    _operator = f"flashpool::{_name}"
    torch.library.impl(_operator, DEVICE_TYPES, _real)
    torch.library.register_fake(_operator, _fake)
    if _derivative:
        torch.library.register_autograd(_operator, _derivative, setup_context=_keep)
