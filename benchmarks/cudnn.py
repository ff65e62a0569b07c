"""cuDNN's pooling as an autograd function, through the library that torch has loaded."""

import ctypes
from functools import cache

import torch

_MAX, _AVERAGE, _AVERAGE_OF_REAL_TAPS = range(3)
_PROPAGATE_NAN = 1
_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
_ONE, _ZERO = (ctypes.byref(ctypes.c_float(number)) for number in (1, 0))


class RefusedError(RuntimeError):
    pass


@cache
def _library():
    return ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")


def _call(name, *arguments):
    if status := getattr(_library(), f"cudnn{name}")(*arguments):
        raise RefusedError(f"cudnn{name} returned {status}")


def _create(kind):
    handle = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(handle))
    return handle


def _integers(numbers):
    return (ctypes.c_int * len(numbers))(*numbers)


@cache
def _descriptor(dtype, shape, strides):
    descriptor = _create("TensorDescriptor")
    sizes = len(shape), _integers(shape), _integers(strides)
    _call("SetTensorNdDescriptor", descriptor, _DTYPES[dtype], *sizes)
    return descriptor


_handle = cache(lambda: _create(""))


def _run(name, window, *tensors):
    """The last tensor is written."""
    operands = [
        (_descriptor(t.dtype, t.shape, t.stride()), ctypes.c_void_p(t.data_ptr())) for t in tensors
    ]
    _call("SetStream", _handle(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    _call(name, _handle(), window, _ONE, *sum(operands[:-1], ()), _ZERO, *operands[-1])
    return tensors[-1]


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, window, like):
        output = _run("PoolingForward", window, input, torch.empty_like(like))
        ctx.window = window
        ctx.save_for_backward(input, output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        input, output = ctx.saved_tensors
        tensors = output, gradient, input, torch.empty_like(input)
        return _run("PoolingBackward", ctx.window, *tensors), None, None


def pooling(case, input):
    """The call, or None if cuDNN has no such window."""
    pool, flat = case.pool, len(case.shape) == 3
    windows, _ = pool.windows(case.shape[2:])
    plain = case.op.endswith(("max_pool", "avg_pool")) and not (pool.index_dtype or pool.divisor)
    if not plain or case.taps > 1e11 or any(w.period > 1 or w.dilation > 1 for w in windows):
        return None
    sizes, strides = pool.size, pool.stride
    if pool.adaptive:
        sizes = strides = [window.size for window in windows]
    pads = pool.padding[::2] or [0] * pool.rank
    # It has no 1-d pooling, so that gets a height of 1.
    geometry = [
        _integers([one] * flat + [*each]) for one, each in ((1, sizes), (0, pads), (1, strides))
    ]
    mode = _MAX if pool.extreme else _AVERAGE if pool.count_include_pad else _AVERAGE_OF_REAL_TAPS
    window, like = _create("PoolingDescriptor"), case.bound(torch.nn.functional)(input.detach())

    def call(x):
        if flat:
            return _Pooling.apply(x.unsqueeze(2), window, like.unsqueeze(2)).squeeze(2)
        return _Pooling.apply(x, window, like)

    try:
        _call("SetPoolingNdDescriptor", window, mode, _PROPAGATE_NAN, pool.rank + flat, *geometry)
        output = call(input)
        if input.requires_grad:
            torch.autograd.grad(output, input, like)
    except RefusedError:
        return None
    return call
