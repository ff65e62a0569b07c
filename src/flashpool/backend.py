"""What a plan needs from a kind of device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import torch

from flashpool.errors import PoolError
from flashpool.kernels.base import Kernel, Runtime
from flashpool.kernels.fold import FoldBorders
from flashpool.kernels.jobs import Job
from flashpool.kernels.specialise import with_fixed_windows, with_free_windows
from flashpool.kernels.spread import Sparse
from flashpool.windows import Window

if TYPE_CHECKING:
    from flashpool.unpooling import Unpooling

ALIGNMENT = 16  # bytes; fresh tensors have at least this
DEVICE_TYPES = ("cpu", "cuda")

# Runs a kernel on the addresses of its source, target, saved and input operands.
type Launch = Callable[[int, int, int, int], object]


class Request(NamedTuple):
    """What a kernel is chosen for."""

    algorithm: str
    job: Job
    alignment: int  # of the source's address, in bytes


class Backend(ABC):
    device: torch.device
    unpooling: type[Unpooling]
    needs_dense_rows: bool  # whether a source's fastest axis must have stride 1
    scratch_bytes: int | None = None  # if set, passes work through a large batch in slabs
    ahead_bytes = 0  # how far ahead kernels prefetch, if they do
    stream_bytes = ALIGNMENT  # the access with which a plain copy is fastest
    tile_taps: int  # the most that a tile's window may have
    route_taps: int  # up to which a max's backward asks each window, and does not follow runs
    splits_crowds = False  # whether small windows that overlap along several axes get more passes

    @abstractmethod
    def allocate(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor: ...

    @abstractmethod
    def prepare(self, kernel: Kernel) -> Launch:
        """Compiles the kernel, unless one that differs only in run-time integers has been."""

    @abstractmethod
    def slide_sizes(self, along_rows: bool) -> range:
        """The window sizes for which `slide` is the best kernel."""

    @abstractmethod
    def most_taps(self, outputs: int, along_rows: bool) -> int | None:
        """Where so few windows would leave the device idle: the taps to split them into."""

    def takes_rows_apart(self, windows: Sequence[Window], offsets: bool) -> bool:
        """Whether these windows, too large for a tile, are faster with a pass for the last axis."""
        return False

    def takes_rows_last(self, windows: Sequence[Window]) -> bool:
        """Whether they are faster with that pass after the others, where the order is free."""
        row = windows[-1]
        return row.period == 1 and (row.size > row.stride or row.copies_edge)

    def choose(self, request: Request) -> Kernel:
        return getattr(self, request.algorithm)(request.job, request.alignment)

    def tune(self, request: Request, time: Callable[[], float]) -> None:  # noqa: B027
        """Makes `choose` give the kernel with which `time` is least, if there is any choice."""

    # Each of these chooses a kernel's settings. The source's address is a multiple of `alignment`.

    @abstractmethod
    def tile(self, job: Job, alignment: int) -> Kernel: ...

    @abstractmethod
    def reduce(self, job: Job, alignment: int) -> Kernel: ...

    @abstractmethod
    def spread(self, job: Job, alignment: int) -> Kernel: ...

    def fold(self, job: Job, alignment: int) -> Kernel:
        width = self.row_width(job.windows[-1].length, job.reads)
        return FoldBorders(with_fixed_windows(job), width)

    def sparse(self, job: Job, alignment: int) -> Kernel:
        covers = tuple(Runtime(window.most_covers()) for window in job.windows)
        return Sparse(with_free_windows(job), 1, covers)

    @abstractmethod
    def slide(self, job: Job, alignment: int) -> Kernel: ...

    @abstractmethod
    def row_width(self, length: int, dtype: torch.dtype) -> int:
        """Elements per access along dense rows of this length."""


@cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        from flashpool.cpu.backend import CpuBackend

        return CpuBackend()
    if device.type == "cuda":
        from flashpool.gpu.backend import GpuBackend

        return GpuBackend(device)
    raise PoolError(f"device must be a CPU or a CUDA device, got {device}")
