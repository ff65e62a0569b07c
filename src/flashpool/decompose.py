"""Pooling in aten operators, for other devices, function transforms, tracers and wrapper tensors.

It never calls `torch.nn.functional`, which may be patched.
"""

from __future__ import annotations

from math import inf, prod

import torch
from torch import Tensor

from flashpool.kernels.access import widened
from flashpool.kernels.reductions import neutral_of
from flashpool.pool import KEEP, Pool
from flashpool.windows import extent

_LONG_SUM = 1 << 12  # taps; torch adds them one by one, so more are taken an axis at a time

type Result = tuple[Tensor, Tensor | None]


def decomposed(pool: Pool, input: Tensor, indices: bool, widens: bool = True) -> Result:
    """The output, and int64 indices if asked for.

    `widens`: whether 16-bit floats are cast first, as some of torch's kernels add in 16 bits.
    """
    if not torch.jit.is_tracing():  # there, looking at a size would make it a constant
        pool.output_shape(input.shape, input.dtype)
    if input.dim() == pool.rank + 1:  # torch mistakes some strides of an unbatched input
        output, found = decomposed(pool, input[None], indices, widens)
        return output[0], found if found is None else found[0]
    values, found = input.to(widened(input.dtype)) if widens else input, None
    if pool.extreme:
        values = values.abs() if pool.reduction == "lp" else values
        if not torch_has(pool, values):
            output, found = _extreme_by_taps(pool, values, input.dtype)
        elif pool.extreme == "max":
            output, found = _torch_max(pool, values, indices)
        else:
            output, found = _torch_max(pool, -values, indices)
            output = -output
    else:
        output = (_norm if pool.reduction == "lp" else _total)(pool, values)
    return output.to(input.dtype), found


def _total(pool: Pool, input: Tensor) -> Tensor:
    return _torch_total(pool, input) if torch_has(pool, input) else _total_by_taps(pool, input)


def _norm(pool: Pool, input: Tensor) -> Tensor:
    total = _total(pool, input.pow(pool.power)) * prod(pool.size)
    zero = total == 0  # where the root has no slope
    root = total.masked_fill(zero, 1).pow(1 / pool.power)
    return root.masked_fill(zero, 0 if pool.power > 0 else inf)


def torch_has(pool: Pool, input: Tensor) -> bool:
    """Whether one of torch's pooling operators takes this call and gets it right."""
    if not input.is_floating_point() or pool.padding_mode:
        return False
    if not torch.jit.is_tracing():
        if input.numel() == 0:
            return False
        lengths = input.shape[-pool.rank :]
        short = any(length < size for length, size in zip(lengths, pool.size, strict=True))
        if short and pool.rank == 3 and not (pool.extreme or pool.adaptive):
            return False
    if pool.adaptive:
        return 0 not in pool.size
    pads = pool.padding[::2]
    if len(pads) == 0 or pads != pool.padding[1::2]:
        return False
    if any(gap > 1 for gap in pool.dilation) and (not pool.extreme or any(pads)):
        return False
    return all(pad <= size // 2 for pad, size in zip(pads, pool.size, strict=True))


def _bins(pool: Pool, input: Tensor) -> list[int]:
    return [input.size(i - pool.rank) if n == KEEP else n for i, n in enumerate(pool.size)]


def _torch_max(pool: Pool, input: Tensor, indices: bool) -> Result:
    aten, rank = torch.ops.aten, pool.rank
    # In channels-last, some of torch's kernels give a window of -inf an index outside it.
    if (rank == 3 or input.is_cuda) and not torch.compiler.is_compiling():
        input = input.contiguous()
    if pool.adaptive:
        return getattr(aten, f"adaptive_max_pool{rank}d")(input, _bins(pool, input))
    arguments = input, pool.size, pool.stride, pool.padding[::2], pool.dilation, pool.ceil_mode
    if indices or rank == 1:  # max_pool1d has no forward derivative
        return getattr(aten, f"max_pool{rank}d_with_indices")(*arguments)
    return getattr(aten, f"max_pool{rank}d")(*arguments), None


def _torch_total(pool: Pool, input: Tensor) -> Tensor:
    aten, rank = torch.ops.aten, pool.rank
    if pool.adaptive:
        return getattr(aten, f"adaptive_avg_pool{rank}d")(input, _bins(pool, input))
    size, stride, pads = pool.size, pool.stride, pool.padding[::2]
    # On a GPU, torch's channels-last backward gets padding wrong. Inductor has its own.
    if any(pads) and input.is_cuda and not torch.compiler.is_compiling():
        input = input.contiguous()
    divisor = 1 if pool.reduction == "sum" else pool.divisor or None
    average, flags = getattr(aten, f"avg_pool{rank}d"), (pool.ceil_mode, pool.count_include_pad)
    if rank == 1 and divisor:
        plane = input.unsqueeze(-2), (1, *size), (1, *stride), (0, *pads)
        return aten.avg_pool2d(*plane, *flags, divisor).squeeze(-2)
    if divisor or prod(size) <= _LONG_SUM:
        return average(input, size, stride, pads, *flags, *[divisor] * (rank > 1))
    for axis in range(rank):
        along = [
            [values[axis] if each == axis else rest for each in range(rank)]
            for values, rest in ((size, 1), (stride, 1), (pads, 0))
        ]
        input = average(input, *along, *flags)
    return input


class _Taps:
    """The taps of every window along one axis, as tensors of shape (outputs, taps)."""

    def __init__(self, pool: Pool, axis: int, length: int, device: torch.device) -> None:
        self.dim, count = axis - pool.rank, pool.outputs(axis, length)
        outputs = torch.arange(count, device=device)[:, None]
        if pool.adaptive:
            at = outputs * length // max(count, 1)
            at = at + torch.arange(length // max(count, 1) + 2, device=device)
            self.real = self.padded = at * count < (outputs + 1) * length
        else:
            (before, after), gap = pool.pads(axis, length), pool.dilation[axis]
            taps = torch.arange(0, extent(pool.size[axis], gap), gap, device=device)
            at = outputs * pool.stride[axis] - before + taps
            self.padded = at < length + after
            self.real = (at >= 0) & (at < length)
        if pool.padding_mode in ("reflect", "replicate"):
            self.real = self.padded
        if pool.padding_mode == "reflect":
            at = (length - 1) - (at.abs() - (length - 1)).abs()
        self.positions = at.clamp(0, length - 1)

    def of(self, tensor: Tensor, fill: float) -> Tensor:
        """The tensor with this axis replaced by (outputs, taps), moved to the end."""
        return torch.where(self.real, tensor.movedim(self.dim, -1)[..., self.positions], fill)

    def back(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(-1, self.dim)


def _axes(pool: Pool, input: Tensor) -> list[_Taps]:
    lengths = input.shape[-pool.rank :]
    return [_Taps(pool, axis, lengths[axis], input.device) for axis in range(pool.rank)][::-1]


def _total_by_taps(pool: Pool, input: Tensor) -> Tensor:
    divisor = torch.ones((), dtype=torch.int64, device=input.device)
    for taps in _axes(pool, input):
        input = taps.back(taps.of(input, 0).sum(-1))
        counted = (taps.padded if pool.count_include_pad else taps.real).sum(-1).clamp(min=1)
        divisor = divisor * counted.view(-1, *[1] * (-taps.dim - 1))
    if pool.reduction == "sum":
        return input
    rounding = None if input.is_floating_point() else "trunc"
    return torch.div(input, pool.divisor or divisor, rounding_mode=rounding)


def _extreme_by_taps(pool: Pool, input: Tensor, dtype: torch.dtype) -> Result:
    values, lengths, greatest = input, input.shape[-pool.rank :], pool.extreme == "max"
    neutral = neutral_of(dtype, greatest)
    indices = torch.arange(prod(lengths), device=input.device).view(lengths).expand(input.shape)
    for taps in _axes(pool, input):
        window, origins = taps.of(values, neutral), taps.of(indices, -1)
        present = origins >= 0
        if pool.padding_mode == "zeros":
            window, present = torch.where(taps.padded & ~taps.real, 0, window), taps.padded
        best = window.amax(-1, keepdim=True) if greatest else window.amin(-1, keepdim=True)
        order = torch.arange(1, window.shape[-1] + 1, device=input.device)
        first = torch.where((window == best) & present, window.shape[-1] + 1 - order, 0)
        last_nan = torch.where(window != window, window.shape[-1] + order, 0)
        winner = (first + last_nan).argmax(-1, keepdim=True)
        values, indices = (taps.back(t.gather(-1, winner).squeeze(-1)) for t in (window, origins))
    return values, indices
