"""The GPU kernels and rules on CPU tensors, in Triton's interpreter."""

import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from flashpool.gpu.compiler import trace
from flashpool.gpu.launch import programs
from flashpool.gpu.rules import GpuRules
from flashpool.trace import evaluate


def splat(builder, kind, scalar, original=InterpreterBuilder.create_splat):
    """The interpreter gives a comparison its operands' type, and then refuses it as a mask."""
    if scalar.data.dtype == np.bool_:
        scalar = TensorHandle(scalar.data, tl.int1)
    return original(builder, kind, scalar)


InterpreterBuilder.create_splat = splat
# That of Triton 3.6 also lets a NaN win these two, which a GPU does not.
InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)


def extreme(name, a, b, nan):
    """The interpreter would compare the bits of bfloat16."""
    dtype = tl.float32 if a.dtype == tl.bfloat16 else a.dtype
    return getattr(tl, name)(a.to(dtype), b.to(dtype), nan).to(a.dtype)


def require(condition, message):
    assert condition.handle.data.all(), message


# The names of `flashpool.gpu.dialect`. The interpreter has no threads to lay a tensor out on.
WITHOUT_LAYOUTS = {
    "tl": tl,
    "arange": lambda start, end, layout: tl.arange(start, end),
    "barrier": lambda: None,
    "convert": lambda value, layout: value,
    "maximum": functools.partial(extreme, "maximum"),
    "minimum": functools.partial(extreme, "minimum"),
    "require": require,
    "sum_of": InterpretedFunction(tl.sum.fn),
    "NAN_WINS": tl.PropagateNan.ALL,
    "NAN_LOSES": tl.PropagateNan.NONE,
    **dict.fromkeys(["ROWS", "DOWN", "ACROSS"]),
}


@functools.lru_cache(256)
def interpreted(template):
    traced = trace(template, WITHOUT_LAYOUTS)
    # The interpreter restores only the modules that a kernel names, and `tl.sum` has it patch this.
    traced.function.__globals__["core"] = tl.core
    return InterpretedFunction(traced.function), traced.parameters


class InterpreterBackend(GpuRules):
    device = torch.device("cpu")

    def allocate(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    def prepare(self, kernel):
        template, integers = kernel.template()
        function, parameters = interpreted(template)
        values = evaluate(parameters, integers, 64 if kernel.wide else 32)

        def launch(*operands):
            # An unused operand is 0, which the interpreter would take for a 32-bit integer.
            addresses = [address or 1 << 40 for address in operands]
            with np.errstate(all="ignore"):
                function[(programs(kernel),)](*addresses, *values)

        return launch
