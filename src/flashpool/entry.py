"""Makes a public function out of a parser of its arguments.

A repeated call costs one look-up, keyed by the raw arguments: it parses and checks nothing.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.overrides import handle_torch_function

from flashpool.backend import ALIGNMENT, DEVICE_TYPES
from flashpool.eager import is_plain, runner
from flashpool.errors import PoolError, in_context
from flashpool.pool import Pool
from flashpool.routing import may_autocast, route
from flashpool.schedule import CACHED_SCHEDULES, cached_schedule

P = ParamSpec("P")
Cache = TypeVar("Cache")


class Function(Protocol[P]):
    __name__: str

    def __call__(self, input: Any, *args: P.args, **kwargs: P.kwargs) -> Any: ...


# By public name: from the arguments that follow the input to a `Pool`.
PARSERS: dict[str, Callable[..., Pool]] = {}
_caches: list[Any] = [cached_schedule]


def pooling(
    name: str, reduction: str, rank: int, parse: Callable[Concatenate[str, int, P], Pool]
) -> Function[P]:
    autocasts = may_autocast(reduction, rank)
    axes = [None] * rank  # dynamic shapes would make an integer in a closure symbolic

    def pool_of(*args: P.args, **kwargs: P.kwargs) -> Pool:
        return parse(reduction, len(axes), *args, **kwargs)

    @cached
    @lru_cache(CACHED_SCHEDULES, typed=True)
    def look_up(input: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        *_, device, _, trains = input
        if device.type not in DEVICE_TYPES or _holds_tensor((*args, *kwargs.values())):
            return None
        return runner(cached_schedule(pool_of(*args, **kwargs), *input), trains)

    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        if is_plain(input) and not (autocasts and _is_any_autocast_enabled()):
            try:
                aligned = input.data_ptr() % ALIGNMENT == 0
                trains = input.requires_grad and is_grad_enabled()
                key = input.shape, input.stride(), input.dtype, input.device, aligned, trains
                try:
                    run = look_up(key, *args, **kwargs)
                except TypeError:  # lists do not hash
                    frozen = {name: _frozen(each) for name, each in kwargs.items()}
                    run = look_up(key, *map(_frozen, args), **frozen)
            except (TypeError, RuntimeError):  # a fault that `route` will word
                run = None
            if run:
                return run(input)
        if is_proxied(input, *args, *kwargs.values()):
            return handle_torch_function(function, (input, *args), input, *args, **kwargs)
        try:
            return route(pool_of(*args, **kwargs), input)
        except (PoolError, TypeError) as error:
            raise in_context(name, error) from None

    PARSERS[name] = pool_of
    return publish(function, name, parse)


def cached(cache: Cache) -> Cache:
    """Has `forget_schedules` clear this `lru_cache` too."""
    _caches.append(cache)
    return cache


def forget_schedules() -> None:
    """Makes every function plan its calls anew. Compiled kernels are kept."""
    for cache in _caches:
        cache.cache_clear()


def publish(function: Any, name: str, parse: Callable[..., Any]) -> Any:
    """Gives the function its name, and the signature and docstring of its parser."""
    signature = inspect.signature(parse)
    input = inspect.Parameter("input", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation="Tensor")
    parameters = [input, *list(signature.parameters.values())[2:]]
    function.__signature__ = inspect.Signature(parameters)
    function.__doc__ = parse.__doc__
    return named(function, name, "flashpool.functional")


def named(function: Any, name: str, module: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__ = module
    # Dynamo keeps what it has compiled on the code object, so each function needs its own.
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function


def is_proxied(*arguments: Any) -> bool:
    """Whether `torch.fx` is tracing, in which case it should record the call as it stands."""
    return any(isinstance(argument, torch.fx.Proxy) for argument in arguments)


def _frozen(argument: Any) -> Any:
    return tuple(argument) if type(argument) is list else argument


def _holds_tensor(arguments: tuple[Any, ...]) -> bool:
    """A tensor hashes by identity while its value may change."""
    return any(
        _holds_tensor(each) if isinstance(each, tuple) else isinstance(each, Tensor)
        for each in arguments
    )
