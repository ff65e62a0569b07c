"""Plain tensors in eager mode: straight to the kernels, through autograd only if it is needed."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from flashpool.ops import differentiable_backward
from flashpool.plain import is_bare
from flashpool.pool import Pool
from flashpool.repeats import Runner
from flashpool.schedule import CACHED_SCHEDULES, Schedule

_TORCH_BROADCASTS = torch.__version__ >= "2.16"


def runner(schedule: Schedule, trains: bool, broadcasts: bool = False) -> Runner:
    schedule.streamline()
    return _differentiable(schedule, broadcasts) if trains else schedule.pooled


def broadcasts_gradient(pool: Pool) -> bool:
    """Whether torch's gradient is one value for each plane, expanded. No kernel could beat that."""
    return _TORCH_BROADCASTS and pool.adaptive and pool.reduction == "avg" and set(pool.size) == {1}


@lru_cache(CACHED_SCHEDULES)
def _differentiable(schedule: Schedule, broadcasts: bool) -> Runner:
    """A class for each schedule, since autograd takes its time over every further argument."""
    pooled, saves = schedule.pooled, schedule.saved_bytes or schedule.keeps_input

    class Pooling(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, input: Tensor) -> Any:
            if not saves:
                return pooled(input)
            saved = schedule.new_saved()
            if schedule.pool.index_dtype:
                ctx.set_materialize_grads(False)
            ctx.save_for_backward(saved, input if schedule.keeps_input else None)
            return pooled(input, saved)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor | None, *indices: Any) -> Tensor | None:
            saved, input = ctx.saved_tensors or (None, None)
            if gradient is None:
                return None
            if broadcasts:
                plane = prod(schedule.shape[-schedule.pool.rank :])
                return (gradient / plane).expand(schedule.shape)
            if is_bare(gradient):
                return schedule.backward(gradient, saved, input)
            geometry = schedule.shape, schedule.channels_last
            return differentiable_backward(schedule.pool, gradient, saved, input, *geometry)

    # `Function.apply` first prepares for function transforms, which never get this far.
    return super(torch.autograd.Function, Pooling).apply
