"""How many elements a GPU thread can move in one aligned access."""

from __future__ import annotations

from math import gcd

import torch

from flashpool.gpu.machine import ACCESS_BYTES
from flashpool.kernels.jobs import Job


def vector_of(dtype: torch.dtype) -> int:
    return min(ACCESS_BYTES // dtype.itemsize, 8)


def source_width(job: Job, alignment: int, widest: int) -> int:
    """The widest load that is aligned at the start of every row, and does not pass its end."""
    *outer, last = job.strides
    aligned = gcd(widest, alignment // job.reads.itemsize, job.source.extents[-1], *outer)
    return aligned if last == 1 else 1


def access_widths(job: Job, alignment: int) -> tuple[int, int]:
    widest = min(vector_of(job.reads), vector_of(job.writes))
    stores = gcd(widest, vector_of(job.index_dtype or job.writes), job.target.extents[-1])
    return source_width(job, alignment, widest), stores


def realigned_width(job: Job, alignment: int) -> int:
    """The widest aligned loads that cover the source, wherever its rows start, and no more."""
    return gcd(vector_of(job.reads), alignment // job.reads.itemsize, job.source.span)
