"""The calls that are timed. `workloads.json` names the source file that each was read from."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from math import prod
from typing import Any

import torch
from torch import Tensor

from flashpool.entry import PARSERS
from flashpool.floor import traffic
from flashpool.layout import strides_in_format
from flashpool.pool import Pool


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    op: str
    shape: tuple[int, ...]
    args: dict[str, Any]
    layout: str
    backward: bool
    source: str = ""
    sliced: tuple[int, int] = (0, 0)  # an axis, and how much of it lies in front of the input

    @property
    def function(self) -> str:
        return f"{self.op}{len(self.shape) - 2}d"

    @property
    def pool(self) -> Pool:
        """For unpooling, the max pool whose indices it takes."""
        return PARSERS[self.function.replace("unpool", "pool")](**self.args)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.pool.output_shape(self.shape, torch.float32)

    @property
    def taps(self) -> int:
        """How many a kernel reads that shares nothing between windows."""
        windows, _ = self.pool.windows(self.shape[2:])
        return prod(self.output_shape) * prod(window.size for window in windows)

    def input(self, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        (axis, skipped), whole = self.sliced, list(self.shape)
        whole[axis] += skipped
        strides = strides_in_format(whole, self.layout == "channels_last")
        values = torch.randn(prod(whole), dtype=dtype, device=device).as_strided(whole, strides)
        return values.narrow(axis, skipped, self.shape[axis]).detach()

    def bound(self, library: Any) -> Callable[..., Any]:
        """The call, from any namespace that has torch's names."""
        sizes = {"output_size": self.shape[2:]} if self.op == "max_unpool" else {}
        return partial(getattr(library, self.function), **self.args, **sizes)

    def traffic(self, itemsize: int) -> list[tuple[int, int]]:
        """The bytes that must be read and written: by inference, by forward, and by backward."""
        if self.op == "max_unpool":
            inputs, outputs = prod(self.shape) * itemsize, prod(self.output_shape)
            return [(outputs * (itemsize + 8), inputs)] * 2 + [
                (inputs + outputs * 8, outputs * itemsize)
            ]
        return traffic(self.pool, self.shape, self.layout == "channels_last", itemsize)

    def cut(self, elements: int, channels: bool) -> Case:
        """With the batch, and if allowed the channels, cut to this many elements or the fewest."""
        batch, width, *lengths = self.shape
        batch = max(min(batch, elements // prod(self.shape[1:])), 1)
        if channels and width * prod(lengths) > elements:
            least = min(width, 16) if self.layout == "channels_last" else 1
            width = max(elements // prod(lengths) // least * least, least)
        return replace(self, shape=(batch, width, *lengths))

    def perturbed(self, rng: random.Random) -> Case:
        """The same layer on another input: sizes within 30%, and windows that follow the input."""

        def near(size: int, step: int = 1) -> int:
            return max(round(size * rng.uniform(0.7, 1.3) / step), 1) * step

        (batch, width, *lengths), pool, args = self.shape, self.pool, dict(self.args)
        changed = [near(length) for length in lengths]
        if not pool.adaptive:
            whole = [size == length for size, length in zip(pool.size, lengths, strict=True)]
            sizes = [n if w else size for n, w, size in zip(changed, whole, pool.size, strict=True)]
            changed = [
                max(n, min(size, old)) for n, size, old in zip(changed, sizes, lengths, strict=True)
            ]
            args["kernel_size"] = tuple(sizes)
        shape = near(batch), near(width, 8) if width >= 16 else width, *changed
        return replace(self, shape=shape, args=args)


def load(text: str | None = None) -> Iterator[Case]:
    """The built-in cases, or those of a file in their format; one for each layout."""
    for entry in json.loads(
        text or resources.files(__package__).joinpath("workloads.json").read_text()
    ):
        args = {name: tuple(x) if isinstance(x, list) else x for name, x in entry["args"].items()}
        known = {name: entry[name] for name in Case.__dataclass_fields__ if name in entry}
        known.update(shape=tuple(entry["shape"]), args=args)
        case = Case(**known)
        for layout in ("contiguous", "channels_last") if case.layout == "either" else [case.layout]:
            yield replace(case, layout=layout)
