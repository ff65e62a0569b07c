"""Which of a job's integers are compiled in. A new image size must not need a new kernel."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from flashpool.kernels.base import Runtime
from flashpool.kernels.gradients import Runs
from flashpool.kernels.jobs import Job
from flashpool.kernels.reductions import Indexed, Linear
from flashpool.kernels.trail import Trail
from flashpool.windows import Window


def with_fixed_windows(job: Job) -> Job:
    """Only extents and strides are left for run time."""
    taps = prod(window.size for window in job.windows)
    return _specialise(job, [_with_free_extents(window) for window in job.windows], {1, taps})


def with_free_windows(job: Job) -> Job:
    windows = [free_window(window) for window in job.windows]
    if any(w.period > 1 or (w.counted == (0, 0) and w.before == 0) for w in windows):  # bins
        windows = [replace(w, period=Runtime(w.period)) if w.pooled else w for w in windows]
    return _specialise(job, windows, {1})


def free_window(window: Window) -> Window:
    """Only the absence of padding, dilation and uneven bins is compiled in."""
    if not window.pooled:
        return _with_free_extents(window)
    counted = window.counted and (_unless(0, window.counted[0]), _unless(0, window.counted[1]))
    return replace(
        _with_free_extents(window),
        size=Runtime(window.size),
        stride=Runtime(window.stride),
        reach=Runtime(window.reach),
        dilation=_unless(1, window.dilation),
        before=_unless(0, window.before),
        period=_unless(1, window.period),
        counted=counted,
        after=_unless(0, window.after),
    )


def free_trail(trail: Trail) -> Trail:
    earlier = tuple((tuple(map(free_window, windows)), Runtime(n)) for windows, n in trail.earlier)
    return replace(
        trail, inner=_unless(1, trail.inner), plane=Runtime(trail.plane), earlier=earlier
    )


def _specialise(job: Job, windows: list[Window], fixed_divisors: set[int]) -> Job:
    *outer, last = job.strides
    job = replace(job, windows=tuple(windows), strides=(*map(Runtime, outer), _unless(1, last)))
    if isinstance(job, Linear):
        divisor, gain = (n if n in fixed_divisors else Runtime(n) for n in (job.divisor, job.gain))
        return replace(job, divisor=divisor, gain=gain)
    if isinstance(job, Indexed):
        return replace(job, trail=free_trail(job.trail))
    if isinstance(job, Runs):
        return replace(job, lengths=tuple(map(Runtime, job.lengths)))
    return job


def _with_free_extents(window: Window) -> Window:
    return replace(window, length=Runtime(window.length), count=Runtime(window.count))


def _unless(usual: int, number: int) -> int:
    return usual if number == usual else Runtime(number)
