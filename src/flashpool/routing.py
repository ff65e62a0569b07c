"""Decides who computes a call: the kernels directly, the registered operator, or torch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from flashpool.backend import DEVICE_TYPES
from flashpool.decompose import decomposed, torch_has
from flashpool.eager import broadcasts_gradient, runner
from flashpool.errors import PoolError
from flashpool.layout import is_channels_last
from flashpool.ops import pool_op
from flashpool.plain import PLAIN, is_plain, is_transformed
from flashpool.pool import Pool
from flashpool.repeats import Runner
from flashpool.schedule import schedule_for
from flashpool.sharded import by_shard, is_sharded


def route(pool: Pool, input: Tensor) -> Any:
    """The output, or the output and its indices."""
    check_strided(input)
    if is_sharded(input):
        counts = pool.output_shape(input.shape, input.dtype)[-pool.rank :]
        return by_shard(partial(route, pool), counts, input)
    input = input.float() if _autocasts(pool, input) else input
    if run := _runner(pool, input):
        return run(input)
    trains = input.requires_grad and torch.is_grad_enabled()
    if needs_torch(input):
        output, indices = decomposed(pool, input, pool.index_dtype is not None)
    elif _fuses_better(pool, input, trains):
        # Inductor would store the result of a cast.
        output, indices = decomposed(pool, input, False, widens=False)
    else:
        pool.output_shape(input.shape, input.dtype)
        output, indices, _ = pool_op(pool, input, trains)
    return output if pool.index_dtype is None else (output, indices.to(pool.index_dtype))  # type: ignore[union-attr]


def direct(pool: Pool, input: Tensor) -> Runner | None:
    """What takes the call straight to the kernels, unless something else must see it first."""
    check_strided(input)
    return None if _autocasts(pool, input) else _runner(pool, input)


def _runner(pool: Pool, input: Tensor) -> Runner | None:
    if not (is_plain(input) and input.device.type in DEVICE_TYPES):
        return None
    trains = input.requires_grad and torch.is_grad_enabled()
    return runner(schedule_for(pool, input, trains), trains, broadcasts_gradient(pool))


def check_strided(input: Tensor) -> None:
    if input.layout != torch.strided or input.is_nested:
        raise PoolError(f"input must be a dense tensor, got a nested one or layout {input.layout}")


def needs_torch(input: Tensor) -> bool:
    """Whether only torch's own operators can serve this tensor, here and now."""
    if input.device.type not in (*DEVICE_TYPES, "meta") or torch.onnx.is_in_onnx_export():
        return True
    if torch.compiler.is_dynamo_compiling():
        transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        return transformed or type(input) not in PLAIN
    kind = type(input)
    dispatches = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_transformed() or (dispatches and kind not in (FakeTensor, FunctionalTensor))


def _autocasts(pool: Pool, input: Tensor) -> bool:
    return autocasts(input, pool.reduction, pool.rank, bool(pool.index_dtype and not pool.adaptive))


def autocasts(input: Tensor, reduction: str, rank: int, indices: bool = False) -> bool:
    """Torch's policy: these few calls run in float32, and all others in the input's dtype."""
    device, narrow = input.device.type, input.dtype in (torch.float16, torch.bfloat16)
    if not (narrow and device in DEVICE_TYPES and torch.is_autocast_enabled(device)):
        return False
    if device == "cpu":
        return reduction == "unpool" or (rank == 3 and not indices)
    return reduction == "lp"


def _is_exporting() -> bool:
    """Older torches trace `is_exporting()` as true under torch.compile too, but have the flag."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def _fuses_better(pool: Pool, input: Tensor, trains: bool) -> bool:
    """Whether Inductor's own kernel is near the floor, and spares its neighbours a pass as well."""
    if not torch.compiler.is_compiling() or _is_exporting():
        return False
    if pool.index_dtype or pool.reduction not in ("max", "avg") or input.device.type == "cpu":
        return False
    channels_last = is_channels_last(input.shape, input.stride(), pool.rank)
    if trains and not channels_last:
        return False
    if pool.adaptive:
        whole = all(count == 1 for count in pool.size)
        return whole and pool.reduction == "avg" and input.is_floating_point()
    if pool.rank != 2 or pool.ceil_mode or pool.dilation != (1, 1) or not torch_has(pool, input):
        return False
    if channels_last and not trains and max(pool.size) <= 3:
        return True
    apart = all(size <= stride for size, stride in zip(pool.size, pool.stride, strict=True))
    return apart and max(pool.size) <= 4 and not any(pool.padding)
