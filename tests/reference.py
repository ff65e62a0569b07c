"""Pooling as its definition reads, in float64, sharing no code with flashpool."""

import itertools
import math

import numpy as np
import torch


def per_axis(value, rank):
    return list(value) if isinstance(value, (tuple, list)) else [value] * rank


def fixed_windows(length, size, stride, padding, dilation, ceil_mode):
    """For each output, the positions of its taps, which may be in the padding."""
    reach = dilation * (size - 1) + 1
    if padding == "same":
        total = max((-(-length // stride) - 1) * stride + reach - length, 0)
        before, after = total // 2, total - total // 2
    else:
        before, after = per_axis(0 if padding == "valid" else padding, 2)
    windows, start = [], -before
    while start + reach < length + after + (stride if ceil_mode else 1):
        if ceil_mode and start >= length:
            break
        taps = range(start, start + reach, dilation)
        windows.append([tap for tap in taps if tap < length + after])
        start += stride
    return windows


def adaptive_windows(length, count):
    count = length if count is None else count
    return [list(range(j * length // count, -(-(j + 1) * length // count))) for j in range(count)]


def source_of(position, length, mode):
    """The input position that a tap reads, or None."""
    if 0 <= position < length:
        return position
    if mode == "replicate":
        return 0 if position < 0 else length - 1
    if mode == "reflect":
        return -position if position < 0 else 2 * (length - 1) - position
    return None


def windows_of(name, lengths, options):
    rank = len(lengths)
    if "adaptive" in name:
        return list(map(adaptive_windows, lengths, per_axis(options["output_size"], rank)))
    size = options["kernel_size"]
    arguments = size, options.get("stride") or size, options.get("padding", 0)
    axes = [per_axis(each, rank) for each in (*arguments, options.get("dilation", 1))]
    return list(map(fixed_windows, lengths, *axes, [options.get("ceil_mode")] * rank))


def pool(name, input, options):
    """The output in float64 (or int64), and the flat indices of a max or min. Differentiable."""
    rank = int(name[-2])
    lengths, mode = input.shape[-rank:], options.get("padding_mode")
    axes = windows_of(name, lengths, options)
    flat = input.to(torch.float64 if input.is_floating_point() else torch.int64).flatten(-rank)
    table = []  # for each output, the flat index of each tap, or -1 for padding
    for window in itertools.product(*axes):
        sources = [[source_of(p, n, mode) for p in taps] for taps, n in zip(window, lengths)]
        row = [-1 if None in at else ravel(at, lengths) for at in itertools.product(*sources)]
        table.append(row)
    shape = (*input.shape[:-rank], *map(len, axes))
    if not table:
        return flat[..., :0].reshape(shape), torch.zeros(shape, dtype=torch.int64)
    widest = max(max(map(len, table)), 1)
    table = torch.tensor([row + [-2] * (widest - len(row)) for row in table])  # -2: no tap
    taps = torch.where(table >= 0, flat[..., table.clamp(min=0)], 0)
    power = options.get("norm_type", 1)
    if "max" in name or "min" in name or math.isinf(power):
        greatest = "min" not in name and power > 0
        present = table >= (-1 if mode == "zeros" else 0)
        taps = taps.abs() if "lp" in name else taps
        output, indices = extreme(taps, table, present, greatest, input.dtype)
        return output.reshape(shape), indices.reshape(shape)
    counted = table >= (-1 if options.get("count_include_pad", True) or mode else 0)
    divisor = options.get("divisor_override") or (1 if "sum" in name else counted.sum(-1).clamp(1))
    if "lp" in name:
        powers = torch.where(table >= 0, torch.where(table >= 0, taps, 1) ** power, 0)
        total = powers.sum(-1) / divisor * math.prod(per_axis(options["kernel_size"], rank))
        root = torch.where(total == 0, 1, total) ** (1 / power)
        return torch.where(total == 0, 0 if power > 0 else math.inf, root).reshape(shape), None
    rounding = None if input.is_floating_point() else "trunc"
    return torch.div(taps.sum(-1), divisor, rounding_mode=rounding).reshape(shape), None


def ravel(at, lengths):
    return int(np.ravel_multi_index(at, lengths))


def extreme(taps, table, present, greatest, dtype):
    if dtype.is_floating_point:
        least, most = -math.inf, math.inf
    else:
        least, most = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
    best = torch.full(taps.shape[:-1], least if greatest else most, dtype=taps.dtype)
    index = torch.full(best.shape, -1)
    found = torch.zeros(best.shape, dtype=torch.bool)
    for tap, at, there in zip(taps.unbind(-1), table.unbind(-1), present.unbind(-1)):
        wins = there & (~found | (tap > best if greatest else tap < best) | (tap != tap))
        best, index, found = (
            torch.where(wins, tap, best),
            torch.where(wins, at, index),
            found | there,
        )
    return best, index
