"""One line to adopt: converting a model's modules, or patching torch's functions."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch.nn import Module

from flashpool import nn
from flashpool.dropin import STAND_INS

_OURS: dict[type, type] = {
    getattr(torch.nn, name): ours
    for name, ours in vars(nn).items()
    if "pool" in name.lower() and hasattr(torch.nn, name)
}


def convert[Model: Module](model: Model) -> Model:
    """Makes the model's pooling modules run flashpool's kernels, in place, and returns the model.

    Only their class changes, so hooks and shared instances stay as they are. A module with a
    `forward` of its own is left alone.
    """
    for module in _modules(model):
        original: type = type(module)
        if (ours := _converted_class(original)) and "forward" not in vars(module):
            module.__class__, module.converted = ours, 1  # type: ignore[assignment]
    return model


def revert[Model: Module](model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    for module in _modules(model):
        if isinstance(module, nn._Pooling) and module.converted:
            del module.converted
            module.__class__ = type(module).__bases__[-1]
    return model


def _modules(model: Module) -> list[Module]:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model)}")
    return list(model.modules())


@cache
def _converted_class(original: Any) -> type | None:
    """Ours for one of torch's classes; for a subclass of one, a class that has both as bases."""
    base: Any = next((each for each in original.__mro__ if each in _OURS), None)
    if base is None or original.forward is not base.forward:
        return None
    if original is base:
        return _OURS[base]

    def reduce(module: Module, protocol: int) -> tuple[Any, ...]:
        return _new_converted, (original,), module.__getstate__()  # it has no name to pickle by

    members = {"__module__": original.__module__, "__reduce_ex__": reduce}
    members |= {name: getattr(original, name) for name in ("__init__", "extra_repr")}
    return type(original.__name__, (_OURS[base], original), members)


def _new_converted(original: type) -> Any:
    converted: Any = _converted_class(original)
    return converted.__new__(converted)


class Patch:
    """Replaces functions of `torch.nn.functional` until it is undone. Patches may overlap."""

    _lock = threading.Lock()
    _active: list[Patch] = []  # noqa: RUF012
    _unpatched: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions
        with self._lock:
            if not self._active:
                self._unpatched.update({n: getattr(torch.nn.functional, n) for n in STAND_INS})
            self._active.append(self)
            vars(torch.nn.functional).update(functions)

    def undo(self) -> None:
        with self._lock:
            if self in self._active:
                self._active.remove(self)
                remaining = self._active[-1]._functions if self._active else self._unpatched
                vars(torch.nn.functional).update(remaining)
        # Dynamo looks up torch's functions by name once, and may have found ours.
        if rules := sys.modules.get("torch._dynamo.trace_rules"):
            rules.get_torch_obj_rule_map.cache_clear()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Sends `torch.nn.functional`'s pooling, and so torch's modules, through flashpool.

    It applies to the whole process at once. Leave a `with` block, or call `undo()`, to end it.
    """
    return Patch(STAND_INS)
