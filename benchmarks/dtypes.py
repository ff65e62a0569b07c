"""Each call in four dtypes side by side, on a CPU: `python -m benchmarks.dtypes OUT`."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from flashpool import functional
from flashpool.bench import cases
from flashpool.bench.run import PASSES
from flashpool.cli import FULL_BYTES
from flashpool.floor import DEPTHS, floor_calls
from flashpool.timing import compare, first, step

CPU = torch.device("cpu")
DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}
CASES = [case for case in cases.load() if case.op != "max_unpool"]


def measure(case):
    record = {"name": case.name}
    function, inputs = case.bound(functional), {n: case.input(d, CPU) for n, d in DTYPES.items()}
    for name in PASSES[: 1 + case.backward]:
        calls = {}
        for dtype, input in inputs.items():
            gradient = torch.randn_like(first(function(input))) if name == "training" else None
            calls[dtype] = [partial(step, function, (input,), gradient)]
        floors = {}
        for dtype in ("float32", "float64"):
            inference, *training = case.traffic(DTYPES[dtype].itemsize)
            for depth, each in floor_calls(
                training if name == "training" else [inference], CPU
            ).items():
                floors[dtype, depth] = each
        times = compare(calls | floors, CPU, 0.03)
        record[name] = {dtype: times[dtype] for dtype in DTYPES}
        for dtype in ("float32", "float64"):
            record[name][f"{dtype} floor"] = min(times[dtype, depth] for depth in DEPTHS)
    return record


def main():
    results, measured = {}, {}  # a batch that is cut to one sample is the same in both
    for name in ("float64", "float32"):
        results[name] = []
        for whole in CASES:
            case = whole.cut(FULL_BYTES // DTYPES[name].itemsize, False)
            if (key := (case.name, case.layout, case.shape)) not in measured:
                measured[key] = measure(case)
            results[name].append(measured[key])
    Path(sys.argv[1]).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
