"""A compiled graph's repeated calls of the operators go straight to the kernels.

Between a graph's other launches Python runs cold, so the dispatcher would cost as much as several.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from flashpool.ops import (
    Results,
    as_pool,
    backward_format,
    backward_schedule,
    forward_for,
    frozen_fields,
    run_backward,
)
from flashpool.plain import is_bare
from flashpool.repeats import remembered
from flashpool.schedule import OneStep, is_ready


def _is_real(tensor: Tensor) -> bool:
    return is_bare(tensor) and not tensor.is_meta


@remembered
def _known_forward(
    input: Tensor, trains: bool, last: bool, fields: tuple[Any, ...]
) -> Callable[[Tensor], Results] | None:
    return forward_for(input, trains, last, *fields) if _is_real(input) else None


@remembered
def _known_backward(
    gradient: Tensor,
    saved_as: tuple[Any, ...],
    shape: tuple[int, ...],
    last: bool,
    fields: tuple[Any, ...],
) -> OneStep | Literal[False] | None:
    """False where it takes more than one step."""
    if not _is_real(gradient):
        return None
    *geometry, offset = saved_as
    pool, saved = as_pool(fields), torch.empty_strided(*geometry, device="meta")
    last = backward_format(pool, gradient, saved, last)
    schedule = backward_schedule(pool, gradient, shape, last)
    ready = all(is_ready(t, schedule.output_strides) for t in (gradient, saved) if t.dim() > 1)
    if offset or not ready or last != schedule.channels_last:
        return False
    return schedule.backward_in_one_step() or False


def _enter_pool(dispatch: Any, *args: Any, **named: Any) -> Any:
    if not named and (run := _known_forward(*args[:3], frozen_fields(args[3:]))):
        return run(args[0])
    return dispatch(*args, **named)


def _enter_backward(dispatch: Any, *args: Any, **named: Any) -> Any:
    if named or type(saved := args[1]) is not Tensor:
        return dispatch(*args, **named)
    saved_as = saved.shape, saved.stride(), saved.storage_offset()
    run = _known_backward(args[0], saved_as, tuple(args[3]), args[4], frozen_fields(args[5:]))
    return run(args[0], saved) if run else (dispatch if run is None else run_backward)(*args)


def install() -> None:
    for name, enter in (("pool", _enter_pool), ("pool_backward", _enter_backward)):
        overload = getattr(torch.ops.flashpool, name).default
        overload._op = partial(enter, overload._op)
