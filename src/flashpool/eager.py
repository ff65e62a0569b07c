"""Plain tensors in eager mode: straight to the kernels, through autograd only if it is needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from flashpool.ops import differentiable_backward
from flashpool.schedule import Schedule

PLAIN = (Tensor, torch.nn.Parameter)

Runner: TypeAlias = Callable[[Tensor], Any]


def is_transformed() -> bool:
    """Whether a transform or tracer is at work that only torch's own operators can serve."""
    return bool(
        _are_functorch_transforms_active() or forward_ad._current_level >= 0 or _get_tracing_state()
    )


def is_plain(tensor: Any) -> bool:
    """Whether the tensor is just its memory, and nothing is watching what is done with it."""
    return (
        type(tensor) in PLAIN
        and not (is_compiling() or _len_torch_dispatch_stack() or is_transformed())
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def is_bare(gradient: Tensor) -> bool:
    """Whether a backward may go straight to the kernels: it is neither batched nor recorded."""
    return is_plain(gradient) and not (torch.is_grad_enabled() or is_legacy_batchedtensor(gradient))


def runner(schedule: Schedule, trains: bool) -> Runner:
    if trains:
        return partial(_apply, schedule)
    return partial(_with_indices, schedule) if schedule.pool.index_dtype else schedule.pooled


def _with_indices(schedule: Schedule, input: Tensor) -> tuple[Tensor, Tensor]:
    saved = schedule.new_saved()
    return schedule.pooled(input, saved), schedule.indices(saved)


class Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: Schedule, input: Tensor) -> Any:
        ctx.schedule, saved = schedule, schedule.new_saved() if schedule.saved_bytes else None
        output = schedule.pooled(input, saved)
        if schedule.keeps_input:
            ctx.save_for_backward(saved, input)
        elif saved is not None:
            ctx.save_for_backward(saved)
        if schedule.pool.index_dtype is None:
            return output
        ctx.set_materialize_grads(False)
        return output, schedule.indices(saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *indices: Any) -> tuple[None, Tensor | None]:
        schedule = ctx.schedule
        saved, input = (ctx.saved_tensors + (None, None))[:2]  # noqa: RUF005
        if gradient is None:
            return None, None
        if is_bare(gradient):
            return None, schedule.backward(gradient, saved, input)
        geometry = schedule.shape, schedule.channels_last
        return None, differentiable_backward(schedule.pool, gradient, saved, input, *geometry)


# `Function.apply` first prepares for function transforms, which never get this far.
_apply = super(torch.autograd.Function, Pooling).apply
