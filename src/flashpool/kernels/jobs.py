"""Jobs: what a kernel computes, apart from the order in which it visits the taps.

A kernel loads fields, enters them as states, combines states in the order of their taps, lets the
result leave as fields, and stores those. A tap's label is its row-major number in the window, give
or take a constant that the kernel passes to `leave`.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import ClassVar, NamedTuple

import torch

from flashpool.kernels.access import Access, start_of, widened
from flashpool.kernels.base import Kernel
from flashpool.layout import dense_strides
from flashpool.trace import (
    Machine,
    Number,
    State,
    Value,
    dot,
    stepping_back,
)
from flashpool.windows import Window

# Folds a value over those lanes and threads with an operation, and gives each the result.
type Across = Callable[[Value, Callable[[Value, Value], Value]], Value]


class View(NamedTuple):
    extents: Sequence[Number]
    strides: Sequence[Number]

    @property
    def span(self) -> Number:
        """Elements from the first to past the last."""
        return dot([extent - 1 for extent in self.extents], self.strides) + 1


@dataclass(frozen=True)
class Job(ABC):
    """One pass over memory. A backward job's source is shaped like the windows' outputs."""

    backward: ClassVar[bool] = False
    idempotent: ClassVar[bool] = False  # whether a tap may be combined twice
    reads_saved: ClassVar[bool] = False

    windows: tuple[Window, ...]
    strides: tuple[int, ...]  # of the source; the target is dense
    reads: torch.dtype
    writes: torch.dtype
    saved: torch.dtype | None = None  # of what forward keeps for backward, one per output

    def first_pooled(self) -> tuple[int, Window]:
        """That axis and its window; a slide has no other."""
        return next(pair for pair in enumerate(self.windows) if pair[1].pooled)

    @property
    def source(self) -> View:
        return View([w.count if self.backward else w.length for w in self.windows], self.strides)

    @property
    def target(self) -> View:
        extents = [w.length if self.backward else w.count for w in self.windows]
        return View(extents, dense_strides(extents))

    @property
    def dtype(self) -> torch.dtype:
        return widened(self.reads)

    @property
    def neutral(self) -> float:
        """The value of a tap that is not there."""
        return 0

    @property
    def index_dtype(self) -> torch.dtype | None:
        """Of the flat indices that a forward writes to the operand "input", if it does."""
        return None

    @property
    def reads_padding(self) -> bool:
        """Whether the source is read as if the windows' padding lay around it."""
        return not self.backward

    @property
    def reads_input(self) -> bool:
        """Whether a backward needs the forward's input."""
        return False

    @property
    def place_values(self) -> tuple[Number, ...]:
        """What one tap along each axis adds to a label."""
        return dense_strides([window.size for window in self.windows])

    def lead(self, axis: int) -> Number:
        """At stride 1: how far in front of a result its first tap lies."""
        window = self.windows[axis]
        return window.size - 1 - window.before if self.backward else window.before

    @abstractmethod
    def load(self, access: Access) -> State: ...

    def enter(self, fields: State, positions: Sequence[Number], label: Number) -> State:
        return fields

    def nothing(self, machine: Machine, width: int) -> State:
        """The state of a window before its first tap."""
        return (machine.constant(self.neutral, self.dtype, width),)

    def combine(self, earlier: State, later: State) -> State:
        return (earlier[0] + later[0],)

    def merge(self, one: State, other: State) -> State:
        """Like `combine`, for states whose taps are interleaved."""
        return self.combine(one, other)

    def merge_all(self, state: State, across: Across) -> State:
        """Merges the lanes and threads that have shared a window."""
        return (across(state[0], operator.add),)

    def relabel(self, state: State, shift: Number) -> State:
        return state

    def leave(self, state: State, positions: Sequence[Number], first_label: Number) -> State:
        return state

    def narrowed(self, fields: State) -> State:
        """The fields in the dtypes that they are stored in, unless `store` still computes."""
        if self.reads_input:
            return fields
        dtypes = (torch.uint8 if self.writes == torch.bool else self.writes, self.saved)
        return tuple(value.to(dtype) for value, dtype in zip(fields, dtypes, strict=False) if dtype)

    def store(self, access: Access, fields: State) -> None:
        access.store("target", self.writes, fields[0])
        if self.saved is not None and not self.backward:
            access.store("saved", self.saved, fields[1])


@dataclass(frozen=True)
class JobKernel(Kernel):
    job: Job
    # Whether to fetch a dense source at once: reads that trickle in among writes slow them all.
    preloads: bool = field(default=False, kw_only=True)
    ahead: tuple[int, int] = field(default=(0, 0), kw_only=True)  # for source and target `Access`
    streams: bool = field(default=False, kw_only=True)  # whether the target bypasses the caches
    # Whether a row's last vector overlaps the one before, so that none needs a mask.
    steps_back: bool = field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return f"{super().name}_{type(self.job).__name__.lower()}"

    def cost(self) -> int:
        windows = self.job.windows
        return prod(max(w.length, w.count * min(w.size, 4)) for w in windows)

    def first_lane(self, number: Number, lanes: int) -> Number:
        """Where a vector starts in a row of the target."""
        length = self.job.target.extents[-1]
        return stepping_back(number, lanes, length) if self.steps_back else number * lanes

    def in_row(self, machine: Machine, first: Number, lanes: int) -> Number:
        return self.steps_back or machine.inside(first, lanes, self.job.target.extents[-1])

    def begin(self, machine: Machine) -> None:
        job = self.job
        if self.streams:
            machine.bypass_caches(start_of(machine, "target", job.writes))
        span = job.source.span
        for operand, dtype in (
            ("source", job.reads),
            ("saved", job.saved if job.reads_saved else None),
        ):
            if dtype:
                start = start_of(machine, operand, dtype)
                machine.spans(start, span)
                if self.preloads:
                    machine.touch(start, span)
