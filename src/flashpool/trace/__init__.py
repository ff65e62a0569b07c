"""The small vector language that kernels are written in.

A kernel is ordinary Python, run once with `Value`s in place of numbers. Python's own loops, lists
and caches unroll; what is done to a `Value` is recorded by a `Machine`, as Triton for a GPU or as
LLVM IR for a CPU. Plain numbers mix freely with values, so the same window arithmetic serves the
planner and the kernels.
"""

from flashpool.trace.machine import Machine, evaluate
from flashpool.trace.values import (
    Formula,
    Number,
    Pointer,
    State,
    Value,
    Variable,
    ceil_div,
    ceil_power,
    chosen,
    dot,
    every,
    floor_power,
    is_one,
    maximum,
    minimum,
    stepping_back,
    unravel,
    weave,
    where,
    within,
)

__all__ = [
    "Formula",
    "Machine",
    "Number",
    "Pointer",
    "State",
    "Value",
    "Variable",
    "ceil_div",
    "ceil_power",
    "chosen",
    "dot",
    "evaluate",
    "every",
    "floor_power",
    "is_one",
    "maximum",
    "minimum",
    "stepping_back",
    "unravel",
    "weave",
    "where",
    "within",
]
