"""A repeated call costs one look-up, keyed by its raw arguments: it parses and checks nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from flashpool.backend import ALIGNMENT
from flashpool.errors import PoolError
from flashpool.plain import PLAIN
from flashpool.schedule import CACHED_SCHEDULES, cached_schedule

type Runner = Callable[[Tensor], Any]
type Known = list[tuple[Callable[[Tensor], bool], Runner]]

_KINDS = 8  # of input with the same number of bytes, for one set of arguments
_caches: list[Any] = [cached_schedule]


def cached[Cache](cache: Cache) -> Cache:
    """Has `forget_schedules` clear this `lru_cache` too."""
    _caches.append(cache)
    return cache


def forget_schedules() -> None:
    """Makes every function plan its calls anew. Compiled kernels are kept."""
    for cache in _caches:
        cache.cache_clear()


def repeatable(
    general: Callable[..., Any], prepare: Callable[..., Runner | None]
) -> Callable[..., Any]:
    """`general`, but where `prepare` gives a runner, that serves this call and all like it."""

    @cached
    @lru_cache(CACHED_SCHEDULES, typed=True)
    def look_up(*key: Any, **keywords: Any) -> Known:
        return []

    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or type(input) not in PLAIN:
            return general(input, *args, **kwargs)
        if _len_torch_dispatch_stack() or forward_ad._current_level >= 0:
            return general(input, *args, **kwargs)
        try:
            key = input.nbytes, input.data_ptr() % ALIGNMENT, is_grad_enabled()
            try:
                known = look_up(key, *args, **kwargs)
            except TypeError:  # lists do not hash
                frozen = {name: _frozen(each) for name, each in kwargs.items()}
                known = look_up(key, *map(_frozen, args), **frozen)
        except (TypeError, RuntimeError):  # nor do arrays, and some tensors have no address
            known = []
        for fits, run in known:
            if fits(input):
                return run(input)
        prepared = None
        with suppress(PoolError, TypeError):  # `general` words the fault
            prepared = prepare(input, *args, **kwargs)
        if prepared is None:
            return general(input, *args, **kwargs)
        if not _holds_tensor((*args, *kwargs.values())):
            known[:] = (_guard(input), prepared), *known[: _KINDS - 1]
        return prepared(input)

    return function


def remembered[Found](prepare: Callable[..., Found | None]) -> Callable[..., Found | None]:
    """What `prepare` gives for a plain tensor like this one and these arguments, or else None.

    It serves calls with further tensors, which cannot be part of a key.
    """

    def as_runner(*args: Any, **kwargs: Any) -> Runner | None:
        found = prepare(*args, **kwargs)
        return None if found is None else lambda _: found

    return repeatable(lambda *_, **__: None, as_runner)


def _guard(input: Tensor) -> Callable[[Tensor], bool]:
    """Whether a tensor is like this one but for its values, as the dispatcher would see it now.

    That covers the thread's state too: autocast, tracing and function transforms.
    """
    sizes, strides = [list(input.shape)], [list(input.stride())]
    return TensorGuards(input, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type, misc]


def _frozen(argument: Any) -> Any:
    return tuple(argument) if type(argument) is list else argument


def _holds_tensor(arguments: Any) -> bool:
    """A tensor hashes by identity while its value may change."""
    return any(
        _holds_tensor(each) if isinstance(each, (tuple, list)) else isinstance(each, Tensor)
        for each in arguments
    )
