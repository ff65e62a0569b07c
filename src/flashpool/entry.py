"""Makes a public function out of a parser of its arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from flashpool.arrays import from_array
from flashpool.errors import PoolError, in_context
from flashpool.pool import Pool
from flashpool.repeats import repeatable
from flashpool.routing import direct, route


class Function[**P](Protocol):
    __name__: str

    def __call__(self, input: Any, *args: P.args, **kwargs: P.kwargs) -> Any: ...


# By public name: from the arguments that follow the input to a `Pool`.
PARSERS: dict[str, Callable[..., Pool]] = {}


def pooling[**P](
    name: str, reduction: str, rank: int, parse: Callable[Concatenate[str, int, P], Pool]
) -> Function[P]:
    axes = [None] * rank  # dynamic shapes would make an integer in a closure symbolic

    def pool_of(*args: P.args, **kwargs: P.kwargs) -> Pool:
        return parse(reduction, len(axes), *args, **kwargs)

    def general(input: Any, *args: Any, **kwargs: Any) -> Any:
        if is_proxied(input, *args, *kwargs.values()):
            return handle_torch_function(public, (input, *args), input, *args, **kwargs)
        try:
            if isinstance(input, Tensor):
                return route(pool_of(*args, **kwargs), input)
            tensor, to_array = from_array(input)
        except (PoolError, TypeError) as error:
            raise in_context(name, error) from None
        results = public(tensor, *args, **kwargs)
        return tuple(map(to_array, results)) if isinstance(results, tuple) else to_array(results)

    PARSERS[name] = pool_of
    public: Any = repeatable(
        general, lambda input, *args, **kw: direct(pool_of(*args, **kw), input)
    )
    return publish(public, name, parse)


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
