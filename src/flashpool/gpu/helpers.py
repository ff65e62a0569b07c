"""Triton functions that the recorded source calls.

For each access, Triton's coalescing pass visits all that its address is connected to, and visits
the kernel again from each of those: a hundred accesses take it a minute. It skips an address that a
loop carries, and LLVM removes a loop of one trip. So these two give the code of a plain access.

The loop carries each operand that is not a constant. Triton converts an operand's layout inside the
loop, and for one from outside it would reuse that in the next loop, out of scope.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def load_one(address, mask=None, other=None):  # type: ignore[no-untyped-def]
    value, trip = tl.zeros(address.shape, address.dtype.element_ty), 0
    while trip < 1:
        value = tl.load(address, mask, other)
        if mask is not None:
            mask = ~mask
        address, trip = address + 1, trip + 1
    return value


@triton.jit
def store_one(address, value, mask):  # type: ignore[no-untyped-def]
    trip = 0
    while trip < 1:
        tl.store(address, value, mask)
        address, value, mask, trip = address + 1, value + value, ~mask, trip + 1


HELPERS = {"load_one": load_one, "store_one": store_one, "sum_of": tl.sum}
