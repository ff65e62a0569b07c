"""From the arguments of torch's signatures to a `Pool`. `torch.compile` traces all of this."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from functools import wraps
from math import isinf
from typing import Any

import torch

from flashpool.errors import PoolError
from flashpool.pool import KEEP, LARGEST, Pool
from flashpool.windows import extent

type Size = int | Sequence[int]
type Padding = int | str | Sequence[int | Sequence[int]]
type OutputSize = int | Sequence[int | None] | None

PADDING_MODES = ("zeros", "replicate", "reflect")
INDEX_DTYPES = (torch.int64, torch.int32, torch.uint32, torch.int16, torch.int8)


def extremes(
    reduction: str,
    rank: int,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    padding_mode: str | None = None,
    index_dtype: torch.dtype = torch.int64,
) -> Pool:
    """The maximum (or minimum) of each window; with `return_indices`, also its flat index.

    The first of equal taps wins, and NaN beats any number. `padding` is an integer or a
    `(before, after)` pair for each axis, or "same" or "valid". It never wins, unless `padding_mode`
    fills it: "zeros", "replicate" or "reflect".
    """
    geometry = _geometry(rank, kernel_size, stride, padding, dilation, ceil_mode)
    indices = _indices(return_indices, index_dtype)
    return Pool(reduction, *geometry, padding_mode=_mode(padding_mode), index_dtype=indices)


def _always_with_indices[**P](parse: Callable[P, Pool]) -> Callable[P, Pool]:
    @wraps(parse)
    def with_indices(*args: P.args, **kwargs: P.kwargs) -> Pool:
        dtype = kwargs.get("index_dtype", torch.int64)
        return parse(*args, **kwargs)._replace(index_dtype=dtype)  # type: ignore[arg-type]

    return with_indices


def averages(
    reduction: str,
    rank: int,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    padding_mode: str | None = None,
) -> Pool:
    """The mean of each window.

    The divisor counts the taps in the input and, under `count_include_pad` or a `padding_mode`,
    those in the padding; `divisor_override` replaces it. `padding` is as for `max_pool2d`.
    """
    geometry = _geometry(rank, kernel_size, stride, padding, dilation, ceil_mode)
    mode, divisor = _mode(padding_mode), 0
    if divisor_override is not None:
        divisor = _integer("divisor_override", divisor_override, -LARGEST)
        if divisor == 0:
            raise PoolError("divisor_override must not be 0")
    counts_padding = _flag("count_include_pad", count_include_pad) or bool(mode)
    return Pool(reduction, *geometry, counts_padding, divisor, padding_mode=mode)


def sums(
    reduction: str,
    rank: int,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    *,
    padding_mode: str | None = None,
) -> Pool:
    """The sum of each window. The arguments are as for `max_pool2d`."""
    geometry = _geometry(rank, kernel_size, stride, padding, dilation, ceil_mode)
    return Pool(reduction, *geometry, padding_mode=_mode(padding_mode))


def norms(
    reduction: str,
    rank: int,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
) -> Pool:
    """`(mean(x ** p) * taps) ** (1 / p)` of each window, for `p = norm_type`.

    An infinite `norm_type` gives the maximum or minimum of the absolute values.
    """
    if not isinstance(norm_type, (int, float, numbers.Real, torch.Tensor)):
        raise TypeError(f"norm_type must be a number, got {norm_type!r}")
    power = float(norm_type)
    if not (isinf(power) or 2**-20 <= abs(power) <= 2**20):
        raise PoolError(f"norm_type must be infinite or of size 2**-20 to 2**20, got {norm_type!r}")
    return Pool(reduction, *_geometry(rank, kernel_size, stride, 0, 1, ceil_mode), power=power)


def bins(reduction: str, rank: int, output_size: OutputSize) -> Pool:
    """The mean of each bin: output `j` of `n` pools `[floor(j * L / n), ceil((j + 1) * L / n))`.

    An output size of `None` keeps the input's length.
    """
    counts = [
        KEEP if count is None else _integer("output_size", count, 0)
        for count in _per_axis("output_size", output_size, rank)
    ]
    return Pool(reduction, tuple(counts))


def extreme_bins(
    reduction: str,
    rank: int,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    index_dtype: torch.dtype = torch.int64,
) -> Pool:
    """The maximum of each of `adaptive_avg_pool2d`'s bins, and optionally its flat index."""
    size = bins(reduction, rank, output_size).size
    return Pool(reduction, size, index_dtype=_indices(return_indices, index_dtype))


extremes_with_indices = _always_with_indices(extremes)
bins_with_indices = _always_with_indices(extreme_bins)


def integers(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple([_integer(name, each, least) for each in _per_axis(name, value, rank)])


def strides(stride: Size | None, size: tuple[int, ...]) -> tuple[int, ...]:
    omitted = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    return size if omitted else integers("stride", stride, len(size))


def _geometry(
    rank: int, kernel_size: Size, stride: Size | None, padding: Padding, dilation: Size, ceil: bool
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...], bool]:
    size, gaps = integers("kernel_size", kernel_size, rank), integers("dilation", dilation, rank)
    reaches = [extent(taps, gap) for taps, gap in zip(size, gaps, strict=True)]
    if any(reach > LARGEST for reach in reaches):
        raise PoolError(f"kernel_size {size} with dilation {gaps} spans more than 2**60 positions")
    return size, strides(stride, size), gaps, _padding(padding, reaches), _flag("ceil_mode", ceil)


def _padding(padding: Padding, reaches: list[int]) -> tuple[int, ...]:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise PoolError(f"padding must be 'same', 'valid' or integers, got {padding!r}")
        return () if padding == "same" else (0, 0) * len(reaches)
    pads: tuple[int, ...] = ()
    for sides, reach in zip(_per_axis("padding", padding, len(reaches)), reaches, strict=True):
        pair = integers("padding", sides, 2, least=0)
        if pair[0] >= reach or pair[1] >= reach:
            raise PoolError(
                f"padding must be smaller than the window's extent {reach}, got {padding!r}"
            )
        pads += pair
    return pads


def _per_axis(name: str, value: Any, rank: int) -> list[Any]:
    if not isinstance(value, (tuple, list)):
        if getattr(value, "ndim", 0) != 1:
            return [value] * rank
        value = value.tolist()
    if len(value) not in (1, rank):
        raise PoolError(f"{name} must have 1 or {rank} elements, got {value!r}")
    return list(value) * (rank // len(value))


def _integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        if isinstance(value, bool) or not _is_integral(value):
            raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}")
        value = operator.index(value)
    if value < least or value > LARGEST:
        limit = f"at least {least}" if value < least else "at most 2**60"
        raise PoolError(f"{name} must be {limit}, got {value}")
    return value


def _is_integral(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not (value.is_floating_point() or value.is_complex())
    return hasattr(value, "__index__")


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, int)) and type(value).__name__ not in ("bool", "bool_"):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def _mode(padding_mode: str | None) -> str:
    if padding_mode is not None and padding_mode not in PADDING_MODES:
        raise PoolError(f"padding_mode must be None or in {PADDING_MODES}, got {padding_mode!r}")
    return padding_mode or ""


def _indices(return_indices: bool, index_dtype: torch.dtype) -> torch.dtype | None:
    if not isinstance(index_dtype, torch.dtype):
        raise TypeError(f"index_dtype must be a torch.dtype, got {index_dtype!r}")
    if index_dtype not in INDEX_DTYPES:
        raise PoolError(f"index_dtype must be one of {INDEX_DTYPES}, got {index_dtype}")
    return index_dtype if _flag("return_indices", return_indices) else None
