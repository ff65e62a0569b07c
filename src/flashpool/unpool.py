"""Max unpooling: its arguments, its route and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from flashpool import backend as backends
from flashpool.arguments import INDEX_DTYPES, Size, integers, strides
from flashpool.arrays import from_array
from flashpool.backend import DEVICE_TYPES
from flashpool.entry import Function, is_proxied, publish
from flashpool.errors import PoolError, in_context
from flashpool.kernels.unpool import blank_index
from flashpool.layout import is_channels_last
from flashpool.plain import is_bare, is_plain
from flashpool.pool import FLOATS
from flashpool.repeats import remembered
from flashpool.routing import autocasts, check_strided
from flashpool.sharded import by_shard, is_sharded
from flashpool.unpooling import Geometry, UnpoolCall, Unpooling, unpooling_for

type Direct = Callable[[Tensor, Tensor], Tensor]  # from an input and its indices


def max_unpool(
    rank: int,
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Any:
    """Zeros, with each input at its index. Of equal indices the last wins; -1 is skipped."""
    if not isinstance(indices, Tensor):
        indices, _ = from_array(indices, "indices")
    if not isinstance(input, Tensor):
        tensor, to_array = from_array(input)
        return to_array(
            max_unpool(rank, tensor, indices, kernel_size, stride, padding, output_size)
        )
    lengths, geometry = _parse(rank, input, kernel_size, stride, padding, output_size)
    _check_indices(input, indices)
    if is_sharded(input):
        return by_shard(partial(_unpool, lengths, geometry), lengths, input, indices)
    input = input.float() if autocasts(input, "unpool", rank) else input
    return _unpool(lengths, geometry, input, indices)


def unpooling(name: str, rank: int) -> Function[...]:
    axes = [None] * rank  # as in `entry.pooling`

    @remembered
    def known(input: Tensor, index_dtype: torch.dtype, *args: Any, **kwargs: Any) -> Direct | None:
        parsed = _parse(len(axes), input, *args, **kwargs)
        if index_dtype not in INDEX_DTYPES or autocasts(input, "unpool", len(axes)):
            return None
        return _direct(*parsed, input, index_dtype)

    def function(input: Any, indices: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            run = type(indices) is Tensor and known(input, indices.dtype, *args, **kwargs)
            if run and indices.shape == input.shape and indices.device == input.device:
                return run(input, indices)
            if is_proxied(input):
                return handle_torch_function(function, (input,), input, indices, *args, **kwargs)
            return max_unpool(len(axes), input, indices, *args, **kwargs)
        except (PoolError, TypeError) as error:
            raise in_context(name, error) from None

    return publish(function, name, max_unpool)


def _parse(
    rank: int,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> tuple[tuple[int, ...], Geometry]:
    """The output's lengths, and the windows."""
    check_strided(input)
    if input.dim() not in (rank + 1, rank + 2):
        raise PoolError(f"input must have {rank + 1} or {rank + 2} dimensions, got {input.dim()}")
    if input.dtype not in FLOATS:
        raise PoolError(f"input dtype must be a float of 16 bits or more, got {input.dtype}")
    size = integers("kernel_size", kernel_size, rank)
    geometry = size, strides(stride, size), integers("padding", padding, rank, least=0)
    return _lengths(input.shape[-rank:], *geometry, output_size), geometry


def _check_indices(input: Tensor, indices: Tensor) -> None:
    if indices.dtype not in INDEX_DTYPES:
        raise PoolError(f"indices dtype must be one of {INDEX_DTYPES}, got {indices.dtype}")
    if indices.device != input.device:
        raise PoolError(f"indices must be on the input's {input.device}, got {indices.device}")
    if not torch.jit.is_tracing() and indices.shape != input.shape:
        raise PoolError(
            f"indices must have the input's shape {tuple(input.shape)}, got {tuple(indices.shape)}"
        )


def _lengths(
    counts: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    output_size: Sequence[int] | None,
) -> tuple[int, ...]:
    rank = len(size)
    usual = [(counts[i] - 1) * stride[i] + size[i] - 2 * padding[i] for i in range(rank)]
    if output_size is None:
        lengths = tuple(usual)
    elif len(output_size) not in (rank, rank + 2):
        raise PoolError(f"output_size must have {rank} or {rank + 2} elements, got {output_size}")
    else:
        lengths = tuple(output_size[-rank:])
    if torch.jit.is_tracing():
        return lengths
    lengths = integers("output_size", lengths, rank, least=0)
    if any(abs(lengths[i] - usual[i]) >= stride[i] for i in range(rank)):
        raise PoolError(
            f"output_size must differ from {tuple(usual)} by less than the stride, got {lengths}"
        )
    return lengths


def _unpool(lengths: tuple[int, ...], geometry: Geometry, input: Tensor, indices: Tensor) -> Tensor:
    run = _direct(lengths, geometry, input, indices.dtype) if is_plain(indices) else None
    return run(input, indices) if run else _decomposed(lengths, input, indices)


def _direct(
    lengths: tuple[int, ...], geometry: Geometry, input: Tensor, index_dtype: torch.dtype
) -> Direct | None:
    """What takes the call straight to the kernels, if anything may."""
    ours = input.device.type in DEVICE_TYPES and is_plain(input)
    if not (ours and input.numel() and prod(lengths)):
        return None
    shape, last = tuple(input.shape), is_channels_last(input.shape, input.stride(), len(lengths))
    call = UnpoolCall(shape, lengths, geometry, last, input.dtype, index_dtype)
    unpooling = unpooling_for(call, backends.backend_for(input.device))
    if input.requires_grad and torch.is_grad_enabled():
        return partial(_Differentiable.apply, unpooling)
    return lambda input, indices: unpooling.forward(input, indices)[0]


def _decomposed(lengths: Sequence[int], input: Tensor, indices: Tensor) -> Tensor:
    """The kernels' two steps in aten operators, with a spare output for the indices to skip."""
    rank, outputs = len(lengths), prod(lengths)
    blank = blank_index(indices.dtype)
    values, named = input.flatten(-rank), indices.flatten(-rank).long()
    claims = torch.arange(1, values.size(-1) + 1, device=input.device).expand_as(named)
    named = torch.where(named == blank, 0, torch.where(named < 0, outputs + 1, named + 1))
    nobody = named.new_zeros(*named.shape[:-1], outputs + 1)
    owners = nobody.scatter_reduce(-1, named, claims, "amax")[..., 1:]
    return torch.constant_pad_nd(values, (1, 0)).gather(-1, owners).unflatten(-1, lengths)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, unpooling: Unpooling, input: Tensor, indices: Tensor) -> Tensor:
        ctx.unpooling, (output, saved) = unpooling, unpooling.forward(input, indices)
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        if is_bare(gradient):
            return None, ctx.unpooling.backward(gradient, *ctx.saved_tensors), None
        indices, records = ctx.saved_tensors[0], torch.is_grad_enabled()
        with torch.enable_grad():
            input = torch.zeros_like(indices, dtype=gradient.dtype, requires_grad=True)
            output = _decomposed(ctx.unpooling.call.lengths, input, indices)
        return None, torch.autograd.grad(output, input, gradient, create_graph=records)[0], None
