"""The layer under the functions, for people who build frameworks and tune kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool.backend import ALIGNMENT
from flashpool.buffers import Expected, check_apart, delivered, usable
from flashpool.eager import runner
from flashpool.entry import PARSERS
from flashpool.errors import PoolError, in_context
from flashpool.floor import beside_floor, traffic
from flashpool.layout import strides_in_format
from flashpool.passes import ALGORITHMS
from flashpool.pool import Pool
from flashpool.repeats import forget_schedules
from flashpool.routing import check_strided
from flashpool.schedule import Schedule, is_ready
from flashpool.timing import Call, compare, copies_needed
from flashpool.variants import Custom, CustomKernel, FromIndices

_LAYOUTS: dict[object, bool] = {
    "contiguous": False,
    "channels_last": True,
    torch.contiguous_format: False,
    torch.channels_last: True,
    torch.channels_last_3d: True,
}
_INDEX_KINDS = (
    torch.int64,
    torch.int32,
    torch.uint32,
    torch.int16,
    torch.uint16,
    torch.int8,
    torch.uint8,
)


class Measurement(NamedTuple):
    microseconds: float
    floor: float  # what only moving the bytes takes

    @property
    def over_floor(self) -> float:
        return self.microseconds / self.floor


def plan(
    operator: str | Callable[..., Any],
    input: Tensor | Sequence[int],
    *args: Any,
    dtype: torch.dtype | None = None,
    layout: str | torch.memory_format | None = None,
    device: torch.device | str | None = None,
    algorithm: str | None = None,
    kernel: CustomKernel | None = None,
    **kwargs: Any,
) -> Plan:
    """Checks a call and chooses its kernels, without running or compiling anything.

    `operator` is a pooling function or its name, and `args` and `kwargs` are its arguments. `input`
    is an example tensor, or a shape with a `dtype`, `layout` and `device`. `algorithm` overrides
    the rules: "tile", "reduce" or "slide". `kernel(input, output, offsets)` replaces the forward.
    """
    name = getattr(operator, "__name__", operator)
    try:
        if name not in PARSERS:
            raise PoolError(f"operator must be a pooling function or its name, got {operator!r}")
        if algorithm not in (None, *ALGORITHMS):
            raise PoolError(f"algorithm must be one of {ALGORITHMS}, got {algorithm!r}")
        pool = PARSERS[name](*args, **kwargs)
        return Plan(
            name, pool, _describe(input, pool.rank, dtype, layout, device), algorithm, kernel
        )
    except (PoolError, TypeError) as error:
        raise in_context("plan", error) from None


def _describe(input: Any, rank: int, dtype: Any, layout: Any, device: Any) -> tuple[Any, ...]:
    """Shape, strides, dtype, device, and whether the address is aligned."""
    if isinstance(input, Tensor):
        if (dtype, layout, device) != (None, None, None):
            raise PoolError("dtype, layout and device go with a shape, not with an example tensor")
        check_strided(input)
        aligned = input.data_ptr() % ALIGNMENT == 0
        return tuple(input.shape), input.stride(), input.dtype, input.device, aligned
    if not isinstance(input, Sequence) or not all(type(n) is int and n >= 0 for n in input):
        raise TypeError(f"input must be a tensor or a shape, got {input!r}")
    if (last := _LAYOUTS.get(layout or "contiguous")) is None or (last and len(input) != rank + 2):
        raise PoolError(
            f"layout must be 'contiguous' or, with a batch, 'channels_last', got {layout!r}"
        )
    device = torch.device(device or "cpu")
    if device.index is None and device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    return tuple(input), strides_in_format(input, last), dtype or torch.float32, device, True


class Plan:
    """One pooling call on one kind of input. `flashpool.plan` makes it."""

    def __init__(
        self,
        name: str,
        pool: Pool,
        input: tuple[Any, ...],
        algorithm: str | None,
        kernel: CustomKernel | None,
    ) -> None:
        self._name, self._pool, self._input = name, pool, input
        self._algorithm, self._kernel = algorithm, kernel
        self.input_shape: tuple[int, ...] = input[0]
        self.dtype: torch.dtype = input[2]
        self.device: torch.device = input[3]
        self._schedules: dict[tuple[bool, bool], Schedule] = {}
        self._by_index_dtype: dict[torch.dtype, FromIndices] = {}
        self.output_shape = self._schedule(False).output_shape
        self._inputs = Expected(self.input_shape, (self.dtype,), self.device, pool.rank)
        self._outputs = self._inputs._replace(shape=self.output_shape)

    @property
    def flops(self) -> int:
        """Additions or comparisons of the forward as defined, and a division for each average."""
        if not prod(self.output_shape):
            return 0
        windows, _ = self._pool.windows(self.input_shape[-self._pool.rank :])
        taps = prod(window.size for window in windows)
        return prod(self.output_shape) * (taps - (self._pool.reduction not in ("avg", "lp")))

    @property
    def bytes_moved(self) -> int:
        """What the forward must read and write."""
        return sum(self._traffic()[0])

    @property
    def algorithms(self) -> tuple[str, ...]:
        """Of each pass of the forward, in order."""
        stager = self._schedule(False).stager
        if self._kernel:
            return ("custom",)
        return tuple(step.algorithm for step in stager.passes) if stager else ()

    def __call__(self, input: Tensor) -> Any:
        """The function, with autograd."""
        self._inputs.check("input", input)
        trains = input.requires_grad and torch.is_grad_enabled()
        return runner(self._schedule(trains, input), trains)(input)

    def new_offsets(self) -> Tensor | None:
        """A buffer in which `forward` records what `backward` needs; None if it needs nothing."""
        return self._schedule(True).new_saved()

    def forward(
        self,
        input: Tensor,
        out: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Any:
        """The output, with the indices if the call returns them. Autograd does not see it."""
        self._inputs.check("input", input)
        schedule, index_dtype = self._schedule(offsets is not None, input), self._pool.index_dtype
        self._outputs.check("out", out, optional=True)
        self._check_offsets(offsets)
        if indices is not None and index_dtype is None:
            raise PoolError("indices can be filled only by a plan with return_indices=True")
        self._outputs._replace(dtypes=(index_dtype,)).check("indices", indices, optional=True)
        check_apart({"out": out, "offsets": offsets, "indices": indices}, {"input": input})
        strides = schedule.output_strides
        results = schedule.forward(input, offsets, usable(out, strides), usable(indices, strides))
        if index_dtype is None:
            return delivered(results, out)
        return tuple(map(delivered, results, (out, indices)))

    def backward(
        self,
        gradient: Tensor,
        out: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        indices: Tensor | None = None,
        input: Tensor | None = None,
    ) -> Tensor:
        """The input's gradient.

        Max and min need `offsets` or flat `indices`; lp needs `offsets` and `input`.
        """
        if not self.dtype.is_floating_point:
            raise PoolError(f"backward needs a floating dtype, and the plan's is {self.dtype}")
        schedule = self._schedule(True)
        self._outputs.check("gradient", gradient)
        self._inputs.check("out", out, optional=True)
        self._inputs.check("input", input, optional=not schedule.keeps_input)
        self._check_offsets(offsets)
        sources = {"gradient": gradient, "offsets": offsets, "indices": indices, "input": input}
        check_apart({"out": out}, sources)
        if indices is not None:
            self._check_indices(indices, offsets)
            schedule = self._from_indices(indices.dtype)
            offsets = schedule.offsets(indices)
        elif offsets is None and schedule.saved_bytes:
            raise PoolError(f"the backward of {self._name} needs the offsets that forward filled")
        into = usable(out, schedule.gradient_strides)
        return delivered(schedule.backward(gradient, offsets, input, into), out)

    def measure(self, training: bool = False) -> Measurement:
        """Times the forward, or forward and backward, on random data beside the floor."""
        moved = self._traffic()[1:] if training else self._traffic()[:1]
        times = beside_floor({"plan": self._calls(training)}, moved, self.device)
        return Measurement(times["plan"], times["floor"])

    def tune(self) -> Plan:
        """Tries other launch settings on this GPU, and keeps the fastest for this process.

        The functions use them too. A sum may round differently afterwards.
        """
        for training in (False, True)[: 1 + self.dtype.is_floating_point]:
            schedule, calls = self._schedule(training), self._calls(training)

            def time(calls: list[Call] = calls) -> float:
                self._schedules.clear()
                return compare({"plan": calls}, self.device)["plan"]

            stages = schedule.forward_stages() + (schedule.backward_stages() if training else [])
            for request in filter(None, (stage.request for stage in stages)):
                schedule.backend.tune(request, time)
        self._schedules.clear()
        forget_schedules()
        return self

    def __repr__(self) -> str:
        schedule = self._schedule(False)
        layout = "channels_last" if schedule.channels_last else "contiguous"
        lines = [
            f"{self._name}: {self.input_shape} -> {self.output_shape}",
            f"{self.dtype}, {layout}, on {self.device}",
            f"{self.flops:,} FLOPs, {self.bytes_moved:,} bytes moved",
        ]
        if self._kernel:
            lines.append(
                f"custom: {getattr(self._kernel, '__name__', self._kernel)}, given by the caller"
            )
        elif schedule.stager:
            for step, stage in zip(schedule.stager.passes, schedule.forward_stages(), strict=True):
                window = "x".join(str(w.size) for w in step.windows if w.pooled) or "1"
                lines.append(
                    f"{step.algorithm} over {window}: {step.reason} ({stage.kernel.settings()})"
                )
        return "Plan(" + "\n     ".join(lines) + ")"

    def _schedule(self, trains: bool, input: Tensor | None = None) -> Schedule:
        """An input with other strides than were planned is copied into the planned layout."""
        strides, aligned = self._input[1], self._input[4]
        fits = (
            input is None or is_ready(input, strides) or (not aligned and input.stride() == strides)
        )
        if (trains, fits) not in self._schedules:
            kind: Any = partial(Custom, kernel=self._kernel) if self._kernel else Schedule
            described = list(self._input)
            if not fits:
                described[1], described[4] = self._schedule(trains).gradient_strides, True
            schedule = kind(self._pool, *described, trains, self._algorithm)
            schedule.copies |= not fits
            self._schedules[trains, fits] = schedule
        return self._schedules[trains, fits]

    def _from_indices(self, dtype: torch.dtype) -> FromIndices:
        if dtype not in self._by_index_dtype:
            pool = self._pool._replace(index_dtype=dtype)  # which checks that the plane fits
            self._by_index_dtype[dtype] = FromIndices(pool, *self._input, True)
        return self._by_index_dtype[dtype]

    def _traffic(self) -> list[tuple[int, int]]:
        return traffic(
            self._pool, self.input_shape, self._schedule(False).channels_last, self.dtype.itemsize
        )

    def _calls(self, training: bool) -> list[Call]:
        def call(input: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
            schedule = self._schedule(training, input)
            if not training:
                return runner(schedule, False)(input)
            saved, kept = schedule.new_saved(), input if schedule.keeps_input else None
            return schedule.forward(input, saved), schedule.backward(gradient, saved, kept)

        def random(shape: Sequence[int], strides: Sequence[int]) -> Tensor:
            span = sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + 1
            values = torch.randn(max(span, 0), generator=generator, device=self.device)
            return values.to(self.dtype).as_strided(shape, strides)

        generator, schedule = torch.Generator(self.device), self._schedule(training)
        return [
            partial(
                call,
                random(self.input_shape, schedule.strides),
                random(self.output_shape, schedule.output_strides),
            )
            for _ in range(copies_needed(self.device, self._traffic()[0][0]))
        ]

    def _check_offsets(self, offsets: Tensor | None) -> None:
        if offsets is not None:
            size = self._schedule(True).saved_bytes
            Expected((size,), (torch.uint8,), self.device, 1).check("offsets", offsets)
            if not is_ready(offsets, (1,)):
                raise PoolError(
                    "offsets must be contiguous and aligned, as new_offsets() makes them"
                )

    def _check_indices(self, indices: Tensor, offsets: Tensor | None) -> None:
        if not self._pool.extreme or offsets is not None:
            raise PoolError("indices are for the backward of a max or min, in place of offsets")
        self._outputs._replace(dtypes=_INDEX_KINDS).check("indices", indices)
