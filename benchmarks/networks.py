"""Step time and peak memory of whole networks on a GPU, without and with `flashpool.patch()`.

`python -m benchmarks.networks OUT [--compile] [--batch N] [--training] [NETWORK ...]`; it needs
timm and torchvision.
"""

import argparse
import contextlib
import json
import statistics
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import flashpool


class UNet3d(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                nn.Conv3d(inputs, outputs, 3, padding=1), nn.BatchNorm3d(outputs), nn.ReLU()
            )

        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.up = nn.ModuleList(
            block(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1], strict=False)
        )

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool3d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1))
        return x


NETWORKS = {
    "ResNet-50": (torchvision.models.resnet50, (128, 3, 224, 224)),
    "VGG-16": (torchvision.models.vgg16, (64, 3, 224, 224)),
    "Inception v3": (lambda: timm.create_model("inception_v3"), (128, 3, 299, 299)),
    "PoolFormer-S12": (lambda: timm.create_model("poolformer_s12"), (128, 3, 224, 224)),
    "3-d U-Net": (UNet3d, (2, 1, 96, 96, 96)),
}


def steps(name, compiled, batch=None):
    """For each pass and library, a call that does one step in bfloat16, channels-last."""
    build, shape = NETWORKS[name]
    shape = batch or shape[0], *shape[1:]
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    model = build().to("cuda", torch.bfloat16, memory_format=layout)
    input = torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(memory_format=layout)
    # Two functions, so that each is compiled by itself.
    forwards = {"torch": lambda: model(input), "flashpool": lambda: model(input)}

    def step(trains, library):
        forward = torch.compile(forwards[library]) if compiled else forwards[library]

        def run():
            patch = flashpool.patch() if library == "flashpool" else contextlib.nullcontext()
            with patch, torch.set_grad_enabled(trains):
                output = forward()
                if trains:
                    torch.autograd.grad(output.float().square().mean(), list(model.parameters()))

        return run

    for label, trains in (("inference", False), ("training", True)):
        model.train(trains)
        yield label, {library: step(trains, library) for library in forwards}


def kernel_milliseconds(run):
    """What the step would take if the host never kept the GPU waiting."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages()) / 1e3


def measure(runs, rounds):
    """Median milliseconds over rounds in which the libraries take turns, and peak megabytes."""
    times, peaks = {library: [] for library in runs}, {}
    for _ in range(rounds):
        for library, run in runs.items():
            run()
            torch.cuda.reset_peak_memory_stats()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run(), run()
            end.record()
            end.synchronize()
            times[library].append(start.elapsed_time(end) / 2)
            peaks[library] = torch.cuda.max_memory_allocated() / 1e6
    return {library: [statistics.median(times[library]), peaks[library]] for library in runs}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--training", action="store_true", help="leave inference out")
    options, results = parser.parse_intermixed_args(), {}
    for name in options.networks:
        torch.compiler.reset()  # or Dynamo would take a second network for new sizes of the first
        for label, runs in steps(name, options.compile, options.batch):
            if options.training and label != "training":
                continue
            results[f"{name}, {label}"] = figures = measure(runs, 21 if options.compile else 7)
            for library, run in runs.items() if options.compile else ():
                figures[library].append(kernel_milliseconds(run))
    options.out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
