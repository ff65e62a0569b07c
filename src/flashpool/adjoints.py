"""The algorithm for the backward of a pass, and the form that its job takes there."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from flashpool.backend import Backend
from flashpool.kernels.access import widened
from flashpool.kernels.edges import FEW_PADS
from flashpool.kernels.gradients import Fold, Reflected, Renorm, Replicated, Route, Runs
from flashpool.kernels.jobs import Job
from flashpool.layout import dense_strides
from flashpool.passes import Pass, slides
from flashpool.windows import TILE_TAPS, Window

_SPARSE_FROM = 256  # inputs per window


def backward_jobs(
    forward: str, job: Job, backend: Backend, own_offsets: bool
) -> list[tuple[str, Job]]:
    """One algorithm and job. Two where only a padded gradient has room for the edge's copies."""
    usual = _algorithm(forward, job, backend)
    if not any(window.copies_edge for window in job.windows):
        return [(usual, _in_form(usual, job))]
    if own_offsets and (algorithm := _adding_copies(forward, usual, job)):
        return [(algorithm, _in_form(algorithm, job))]
    windows, borders = zip(*(window.over_padded() for window in job.windows), strict=True)
    padded = replace(job, windows=windows, writes=widened(job.writes))  # rounded once, when folded
    fold = Fold(borders, dense_strides(padded.target.extents), padded.writes, job.writes)
    return [*backward_jobs(forward, padded, backend, own_offsets), ("fold", fold)]


def names_originals(step: Pass) -> bool:
    """Whether a max must turn a winning copy's label into its input's; a tile has done so."""
    named = (_can_name_original(step.algorithm, window) for window in step.windows)
    return step.algorithm != "tile" and any(named)


def _can_name_original(forward: str, window: Window) -> bool:
    """A long slide cannot, as its backward needs winners that never move back."""
    return window.holds_its_copies and (forward != "slide" or window.size <= TILE_TAPS)


def _algorithm(forward: str, job: Job, backend: Backend) -> str:
    if isinstance(job, Renorm):
        return "tile"
    if forward == "slide" and isinstance(job, Route):
        short = job.first_pooled()[1].size <= backend.route_taps
        return "tile" if short else "spread" if job.absolute else "slide"
    if forward == "slide":
        return "slide"
    # A tile of wide windows side by side would store each thread's results far apart.
    wide = len(job.windows) == 1 and 4 < job.windows[0].stride == job.windows[0].size
    # It also asks all the windows that could hold an input, however few there are.
    few = prod(w.most_covers() * w.stride / w.reach for w in job.windows if w.period == 1) < 0.25
    if forward == "tile" and not (wide or few):
        return "tile"
    rare = prod(job.source.extents) * _SPARSE_FROM <= prod(job.target.extents)
    return "sparse" if isinstance(job, Route) and rare else "spread"


def _adding_copies(forward: str, usual: str, job: Job) -> str | None:
    """An algorithm that gives the copies' gradients to their inputs, the usual one if it can."""
    copying = [window for window in job.windows if window.copies_edge]
    if isinstance(job, Route):
        named = all(_can_name_original(forward, window) for window in copying)
        return None if not named else "tile" if forward == "slide" else usual
    held = all(window.holds_its_copies for window in copying)
    if usual == "spread" and held:
        return "spread"
    if forward == "tile" and all(map(_tile_adds_copies, copying)):
        return "tile"
    if slides(job.windows) and _slide_adds_copies(copying[0]):
        return "slide"
    return "spread" if held and prod(window.most_covers() for window in job.windows) <= 9 else None


def _tile_adds_copies(window: Window) -> bool:
    covered = window.dilation == 1 and window.size >= window.stride
    return covered and window.before + window.after <= FEW_PADS


def _slide_adds_copies(window: Window) -> bool:
    centred = window.before == window.after and window.count == window.length
    return window.size <= window.length and (centred or window.mode == "replicate")


def _in_form(algorithm: str, job: Job) -> Job:
    if algorithm != "slide":
        return job
    if isinstance(job, Route):
        return _runs(job)
    kind = {"reflect": Reflected, "replicate": Replicated}.get(job.first_pooled()[1].mode)
    return kind(**vars(job)) if kind else job


def _runs(job: Route) -> Runs:
    axis, window = job.first_pooled()
    trailing = Window.sliding(window.count, window.count, window.size, 1, 1, window.size - 1)
    windows = (*job.windows[:axis], trailing, *job.windows[axis + 1 :])
    shared = job.strides, job.reads, job.writes, job.saved
    return Runs(windows, *shared, axis, window.before, tuple(job.target.extents))
