"""Host time of a repeated tiny call, and of a first call: `python -m benchmarks.overheads OUT`."""

import json
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F

import flashpool

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def first_call_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments).sum().item()
    return time.perf_counter() - start


def microseconds(*calls):
    """The least of several rounds in which the calls take turns."""
    rounds = [[timeit.timeit(call, number=500) * 2000 for call in calls] for _ in range(15)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main():
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
    x = torch.randn(1, 4, 8, 8, device=DEVICE)
    large = torch.randn(8, 64, 112, 112, device=DEVICE)
    odd = torch.randn(8, 288, 35, 35, device=DEVICE, dtype=torch.float16)
    large.sum().item(), odd.sum().item()
    first = {
        "the first of a process, with no cache": first_call_seconds(flashpool.max_pool2d, x, 2),
        "a further kernel": first_call_seconds(flashpool.max_pool2d, large, 3, 2, 1),
        "a large kernel": first_call_seconds(flashpool.avg_pool2d, odd, 3, 1, 1),
    }
    leaf, repeated = x.clone().requires_grad_(), {}
    for name, arguments in (
        ("max_pool2d", (2,)),
        ("avg_pool2d", (2,)),
        ("adaptive_avg_pool2d", (1,)),
    ):
        for label, input in ((name, x), (f"{name}, recording a gradient", leaf)):
            functions = getattr(flashpool, name), getattr(F, name)
            repeated[label] = microseconds(
                *(lambda f=f, a=(input, *arguments): f(*a) for f in functions)
            )
    theirs = torch.nn.MaxPool2d(2)
    converted, ours = flashpool.convert(torch.nn.MaxPool2d(2)), flashpool.nn.MaxPool2d(2)
    # In the same rounds as the modules: the functions, with the arguments that those pass on.
    *functions, module, converted_module, our_module = microseconds(
        *(lambda f=f: f.max_pool2d(x, 2, 2, 0, 1, False, False) for f in (flashpool, F)),
        *(lambda m=m: m(x) for m in (theirs, converted, ours)),
    )
    repeated["max_pool2d, given all arguments"] = functions
    repeated["MaxPool2d, converted"] = converted_module, module
    repeated["flashpool.nn.MaxPool2d"] = our_module, module
    pooled = F.max_pool2d(x, 2, return_indices=True)
    repeated["max_unpool2d"] = microseconds(
        *(lambda f=f: f.max_unpool2d(*pooled, 2) for f in (flashpool, F))
    )
    Path(sys.argv[1]).write_text(json.dumps({"first": first, "repeated": repeated}, indent=1))


if __name__ == "__main__":
    main()
