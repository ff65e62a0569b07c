"""What torch lacks, beside the nearest plain call and the hand-made version around our own pool.

`python -m benchmarks.extras OUT`
"""

import json
import sys
from functools import partial
from math import inf
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

import flashpool as fp
from flashpool.timing import compare, copies_needed, first, step

DEVICE = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
SHAPE, DTYPE = (
    ((64, 64, 112, 112), torch.float16)
    if DEVICE.type == "cuda"
    else ((4, 64, 112, 112), torch.float32)
)
RGB = "average of RGB in channels-last, reflect"


def padded(mode, pool=fp.avg_pool2d, size=3, stride=1):
    return (
        lambda x: pool(x, size, stride, size // 2, padding_mode=mode),
        lambda x: pool(x, size, stride, size // 2),
        lambda x: pool(F.pad(x, (size // 2,) * 4, mode), size, stride),
    )


# name: the feature, the plain call, the hand-made version
CALLS = {
    'padding="same"': (
        lambda x: fp.max_pool2d(x, 3, 2, "same"),
        lambda x: fp.max_pool2d(x, 3, 2, 1),
        lambda x: fp.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-inf), 3, 2),
    ),
    "causal padding": (
        lambda x: fp.avg_pool1d(x.flatten(2), 5, 1, ((4, 0),)),
        lambda x: fp.avg_pool1d(x.flatten(2), 5, 1, 2),
        lambda x: fp.avg_pool1d(F.pad(x.flatten(2), (4, 0)), 5, 1),
    ),
    "max with zeros": (
        lambda x: fp.max_pool2d(x, 3, 2, 1, padding_mode="zeros"),
        lambda x: fp.max_pool2d(x, 3, 2, 1),
        lambda x: fp.max_pool2d(F.pad(x, (1,) * 4), 3, 2),
    ),
    "average, replicate": padded("replicate"),
    "average, reflect": padded("reflect"),
    "max, reflect": padded("reflect", fp.max_pool2d),
    "average of 25x25, replicate": padded("replicate", size=25),
    "average of 25x25, reflect": padded("reflect", size=25),
    "max of 25x25, reflect": padded("reflect", fp.max_pool2d, 25),
    "max of 63x63, reflect": padded("reflect", fp.max_pool2d, 63),
    "average of 25x25 at stride 12, reflect": padded("reflect", size=25, stride=12),
    RGB: padded("reflect"),
    "dilated average": (
        lambda x: fp.avg_pool2d(x, 3, 1, 2, dilation=2),
        lambda x: fp.avg_pool2d(x, 3, 1, 1),
        None,
    ),
    "min": (
        lambda x: fp.min_pool2d(x, 3, 1, 1),
        lambda x: fp.max_pool2d(x, 3, 1, 1),
        lambda x: -fp.max_pool2d(-x, 3, 1, 1),
    ),
    "sum": (
        lambda x: fp.sum_pool2d(x, 3, 1, 1),
        lambda x: fp.avg_pool2d(x, 3, 1, 1),
        lambda x: fp.avg_pool2d(x, 3, 1, 1) * 9,
    ),
    "int32 indices": (
        lambda x: fp.max_pool2d_with_indices(x, 2, index_dtype=torch.int32),
        lambda x: fp.max_pool2d_with_indices(x, 2),
        lambda x: (pair := fp.max_pool2d_with_indices(x, 2), pair[1].int())[0],
    ),
}


def typical(calls):
    """A CPU drifts by more than the differences sought, so it gets many turns."""
    turns = [compare(calls, DEVICE) for _ in range(1 if DEVICE.type == "cuda" else 15)]
    plain = median(turn["plain"] for turn in turns)
    return {who: plain * median(turn[who] / turn["plain"] for turn in turns) for who in calls}


def main():
    count = copies_needed(DEVICE, torch.Size(SHAPE).numel() * DTYPE.itemsize)
    inputs = [torch.randn(SHAPE, dtype=DTYPE, device=DEVICE) for _ in range(count)]
    images = [torch.randn(SHAPE[0], 512, 512, 3).to(x).permute(0, 3, 1, 2) for x in inputs]
    results = {}
    for name, functions in CALLS.items():
        contenders = {
            who: f for who, f in zip(("feature", "plain", "hand-made"), functions, strict=True) if f
        }
        for label, trains in ((name, False), (f"{name}, training", True)):
            calls = {
                who: [
                    partial(step, f, (x,), torch.randn_like(first(f(x))) if trains else None)
                    for x in (images if name == RGB else inputs)
                ]
                for who, f in contenders.items()
            }
            results[label] = typical(calls)
    grow, masks = (
        partial(fp.max_pool2d, kernel_size=3, stride=1, padding=1),
        [x > 1 for x in inputs],
    )
    calls = {
        "feature": [partial(grow, mask) for mask in masks],
        "plain": [partial(grow, x) for x in inputs],
        "hand-made": [lambda mask=mask: grow(mask.to(DTYPE)).bool() for mask in masks],
    }
    results["bool max"] = typical(calls)
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
