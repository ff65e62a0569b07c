"""The names that a recorded kernel uses. They are from Gluon, Triton with explicit layouts.

Left to infer the layouts, Triton would visit the whole kernel for each load and store, which takes
it up to a minute.
"""

from __future__ import annotations

from typing import Any

from triton.experimental.gluon import language as gl
from triton.language import PropagateNan, debug_barrier
from triton.language.core import builtin


def _without_widening(name: str) -> Any:
    """Triton's `maximum` or `minimum`, less the step to float32 that bfloat16 takes before 3.9."""
    return builtin(lambda a, b, nan, _semantic: getattr(_semantic, name)(a, b, nan.value))


def names_for(warps: int, warp_size: int) -> dict[str, Any]:
    rows = gl.BlockedLayout([1, 1], [warp_size, 1], [warps, 1], [1, 0])  # one for each thread
    return {
        "tl": gl,
        "arange": gl.arange,
        "barrier": debug_barrier,
        "convert": gl.convert_layout,
        "maximum": _without_widening("maximum"),
        "minimum": _without_widening("minimum"),
        "require": gl.device_assert,
        "sum_of": gl.sum,
        "ROWS": gl.constexpr(rows),
        "DOWN": gl.constexpr(gl.SliceLayout(1, rows)),
        "ACROSS": gl.constexpr(gl.SliceLayout(0, rows)),
        "NAN_WINS": gl.constexpr(PropagateNan.ALL),
        "NAN_LOSES": gl.constexpr(PropagateNan.NONE),
    }
