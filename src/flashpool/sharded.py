"""`DTensor`s: each rank pools its own samples or channels."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from flashpool.layout import is_channels_last, strides_in_format


def is_sharded(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def by_shard(run: Callable[..., Any], lengths: Sequence[int], *tensors: Any) -> Any:
    """Runs on local tensors; `lengths` are those of the pooled axes of what comes back."""
    from torch.distributed.tensor import DTensor, Replicate

    first, rank = tensors[0], len(lengths)
    mesh, leading = first.device_mesh, first.dim() - rank
    placements = [
        each if any(each.is_shard(axis) for axis in range(leading)) else Replicate()
        for each in first.placements
    ]
    placed = [
        t if list(t.placements) == placements else t.redistribute(mesh, placements) for t in tensors
    ]
    results = run(*(tensor.to_local() for tensor in placed))
    shape = first.shape[:leading] + tuple(lengths)

    def wrap(local: Tensor) -> Tensor:
        strides = strides_in_format(shape, is_channels_last(local.shape, local.stride(), rank))
        return DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)

    return tuple(map(wrap, results)) if isinstance(results, tuple) else wrap(results)
