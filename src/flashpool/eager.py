"""Plain tensors in eager mode: straight to the kernels, through autograd only if it is needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from flashpool.ops import differentiable_backward
from flashpool.plain import is_bare
from flashpool.schedule import Schedule

Runner: TypeAlias = Callable[[Tensor], Any]


def runner(schedule: Schedule, trains: bool) -> Runner:
    schedule.streamline()
    return partial(_apply, schedule) if trains else schedule.pooled


class Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: Schedule, input: Tensor) -> Any:
        ctx.schedule = schedule
        if not (schedule.saved_bytes or schedule.keeps_input):
            return schedule.pooled(input)
        saved = schedule.new_saved()
        if schedule.pool.index_dtype:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, input if schedule.keeps_input else None)
        return schedule.pooled(input, saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *indices: Any) -> tuple[None, Tensor | None]:
        schedule = ctx.schedule
        saved, input = ctx.saved_tensors or (None, None)
        if gradient is None:
            return None, None
        if is_bare(gradient):
            return None, schedule.backward(gradient, saved, input)
        geometry = schedule.shape, schedule.channels_last
        return None, differentiable_backward(schedule.pool, gradient, saved, input, *geometry)


# `Function.apply` first prepares for function transforms, which never get this far.
_apply = super(torch.autograd.Function, Pooling).apply
