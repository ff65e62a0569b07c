"""Our functions as stand-ins for torch's: whatever worked with those keeps working."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch._jit_internal import boolean_dispatched
from torch._prims_common import suggest_memory_format
from torch.jit._builtins import _find_builtin, _register_builtin

from flashpool import functional
from flashpool.entry import PARSERS, named
from flashpool.errors import PoolError
from flashpool.plain import PLAIN
from flashpool.repeats import Runner, repeatable
from flashpool.routing import direct, needs_torch
from flashpool.sharded import is_sharded

# Taken before anything can be patched.
TORCH: dict[str, Callable[..., Any]] = {
    name: getattr(torch.nn.functional, name)
    for name in vars(functional)
    if "pool" in name and hasattr(torch.nn.functional, name)
}


def _stand_in(name: str) -> Callable[..., Any]:
    ours, theirs = getattr(functional, name), TORCH[name]

    def general(input: Any, *args: Any, **kwargs: Any) -> Any:
        if type(input) not in PLAIN and not _is_served(input):
            return theirs(input, *args, **kwargs)
        try:
            result = ours(input, *args, **kwargs)
        except (PoolError, TypeError):  # torch takes it, or words the error that callers expect
            return theirs(input, *args, **kwargs)
        indices = isinstance(result, tuple)
        if torch.jit.is_tracing() or _has_torch_layout(name, input, indices):
            return result
        return tuple(each.contiguous() for each in result) if indices else result.contiguous()

    def prepare(input: Tensor, *args: Any, **kwargs: Any) -> Runner | None:
        pool = PARSERS[name](*args, **kwargs)
        run = direct(pool, input)
        return run if run and _has_torch_layout(name, input, bool(pool.index_dtype)) else None

    function = repeatable(general, prepare) if name in PARSERS else general
    stand_in = named(update_wrapper(function, ours), name, "torch.nn.functional")
    for each in (ours, stand_in):
        _script_as(each, theirs)
    return stand_in


def _is_served(input: Any) -> bool:
    return isinstance(input, Tensor) and (is_sharded(input) or not needs_torch(input))


def _has_torch_layout(name: str, input: Tensor, indices: bool) -> bool:
    """Whether our result may stay as it is. Where torch's is contiguous, `.view` must work."""
    if input.is_contiguous():
        return True
    name, on_cpu = name.removesuffix("_with_indices"), input.device.type == "cpu"
    if name.endswith("1d"):
        trains = input.requires_grad and torch.is_grad_enabled()
        if "unpool" in name or (name == "max_pool1d" and on_cpu and not (indices or trains)):
            return False
        input = input.unsqueeze(-2)
    if suggest_memory_format(input) == torch.contiguous_format:
        return False
    if name.endswith("3d"):
        return name == "max_pool3d"
    return on_cpu or name != "max_unpool2d"


def _script_as(function: Any, theirs: Callable[..., Any]) -> None:
    """TorchScript cannot call Python, so it gets torch's function in place of ours."""
    if theirs in boolean_dispatched:
        boolean_dispatched[function] = boolean_dispatched[theirs]
    elif operator := _find_builtin(theirs):
        _register_builtin(function, operator)
    else:
        function.__prepare_scriptable__ = lambda: theirs


STAND_INS = {name: _stand_in(name) for name in TORCH}
