"""New sizes must not need new kernels, and GPU kernels must compile well for every target."""

import random
import re
import subprocess
from itertools import product

import pytest
import torch
from conftest import OTHER_HOSTS, build

from flashpool import backend as backends
from flashpool.entry import PARSERS
from flashpool.layout import strides_in_format
from flashpool.schedule import Schedule
from flashpool.unpooling import UnpoolCall

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from flashpool.gpu.compiler import compile_kernel  # noqa: E402

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
TARGETS = [*(GPUTarget("cuda", arch, 32) for arch in (80, 90, 100)), GPUTarget("hip", "gfx942", 64)]


def schedule(name, shape, arguments, device, last=False, trains=False, **keywords):
    dtype = torch.float16 if device == GPU else torch.float32
    pool = PARSERS[name](*arguments, **keywords)
    return Schedule(pool, shape, strides_in_format(shape, last), dtype, device, True, trains)


LAYERS = {
    "max 3x3/2": lambda size: ("max_pool2d", (3, 2, 1)),
    "max 2x2": lambda size: ("max_pool2d", (2,)),
    "avg 3x3/1": lambda size: ("avg_pool2d", (3, 1, 1)),
    "adaptive 7": lambda size: ("adaptive_avg_pool2d", (7,)),
    "global mean": lambda size: ("avg_pool2d", (size,)),
    "global max": lambda size: ("max_pool2d", (size,)),
}


@pytest.mark.parametrize("rules", ["cpu", "cuda", *OTHER_HOSTS])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_200_image_sizes_need_at_most_12_kernels(rules, last, layer, monkeypatch):
    device, backend = GPU if rules == "cuda" else CPU, build(rules)
    monkeypatch.setattr(backends, "backend_for", lambda _: backend)
    rng, templates = random.Random(0), set()
    for _ in range(200):
        size = tuple(rng.randint(*((2, 100) if "global" in layer else (32, 512))) for _ in range(2))
        name, arguments = LAYERS[layer](size)
        stages = schedule(name, (4, 32, *size), arguments, device, last).forward_stages()
        templates |= {stage.kernel.template()[0] for stage in stages}
    assert len(templates) <= 12


def one_of_each_kernel():
    kernels = {}
    for name, shape, arguments, keywords in [
        ("max_pool2d_with_indices", (2, 8, 16, 16), (2,), {}),
        ("max_pool2d_with_indices", (2, 8, 16, 16), (9, 1), {}),
        ("max_pool2d", (2, 8, 15, 15), (2,), {}),
        ("avg_pool2d", (2, 8, 3, 15), (3, 1, 1), {}),
        ("avg_pool2d", (2, 8, 16, 16), (3, 2, 1), {"padding_mode": "reflect"}),
        ("max_pool1d", (2, 8, 16), (3, 2, 2), {"padding_mode": "reflect"}),
        ("adaptive_max_pool2d", (1, 8, 64, 64), (1,), {}),
        ("lp_pool2d", (2, 8, 7, 7), (1.7, 7), {}),
        ("lp_pool2d", (2, 8, 8, 8), (4, 2), {}),
        ("max_pool1d", (2, 8, 600), (300, 1), {}),
        ("avg_pool1d", (2, 8, 600), (300, 1), {}),
    ]:
        each = schedule(name, shape, arguments, GPU, trains=True, **keywords)
        stages = each.forward_stages() + each.backward_stages()
        stages += each.locate_stages() if "indices" in name else []
        if "indices" in name and len(each.stager.passes) == 1:
            stages += [each.stager.relabel([False, False, True, True], True)]
        kernels |= {stage.kernel.name: stage.kernel for stage in stages}
    for dtype, trains in product((torch.float16, torch.bfloat16), (False, True)):
        pool, shape = PARSERS["min_pool2d"](3, 2, 1), (2, 8, 15, 15)
        each = Schedule(pool, shape, strides_in_format(shape, False), dtype, GPU, True, trains)
        kernels[dtype, trains] = each.forward_stages()[0].kernel
    return kernels


@pytest.mark.parametrize("gpu", TARGETS, ids=lambda gpu: str(gpu.arch))
def test_every_kernel_cross_compiles(gpu, monkeypatch):
    kernels, backend = one_of_each_kernel(), backends.backend_for(GPU)
    monkeypatch.setattr(backend, "prepare", lambda kernel: kernels.setdefault(kernel, kernel))
    for batch in (2, 1 << 12, 1 << 20):
        described = (9,), ((3,), (2,), (0,)), True, torch.float16, torch.int64
        backend.unpooling(UnpoolCall((batch, 8, 4), *described), backend)
    kinds = {type(kernel).__name__ for kernel in kernels.values()}
    assert kinds >= {
        "Tile",
        "StagedTile",
        "RealignedTile",
        "Reduce",
        "Spread",
        "Sparse",
        "Slide",
        "FoldBorders",
        "BySlab",
        "Contest",
        "IfNeeded",
        "Place",
    }
    assert all(compile_kernel(kernel.template()[0], gpu)[0].kernel for kernel in kernels.values())


@pytest.mark.parametrize("gpu", TARGETS, ids=lambda gpu: str(gpu.arch))
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"), [("max_pool2d", (3, 2, 1)), ("avg_pool2d", (3, 1, 1))]
)
def test_the_main_tiles_move_128_bits_and_spill_nothing(gpu, last, name, arguments, tmp_path):
    layer = schedule(name, (8, 64, 112, 112), arguments, GPU, last, trains=True)
    for stage, verb in ((layer.forward_stages()[0], "ld"), (layer.backward_stages()[0], "st")):
        compiled, traced = compile_kernel(stage.kernel.template()[0], gpu)
        assert compiled.metadata.shared == 0
        if gpu.backend == "hip":
            assert {"ld": "load_dwordx4", "st": "store_dwordx4"}[verb] in compiled.asm["amdgcn"]
            assert re.search(r"ScratchSize: 0\b", compiled.asm["amdgcn"])
            continue
        assert f"{verb}.global.v4.b32" in compiled.asm["ptx"]
        # The launcher passes the operands, the parameters and Triton's two scratch pointers.
        assert (
            len(re.findall(r"^\s*\.param ", compiled.asm["ptx"], re.M))
            == len(traced.parameters) + 6
        )
        (tmp_path / "kernel").write_bytes(compiled.kernel)
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel"
        assert (
            "STACK:0 " in subprocess.run(command, capture_output=True, text=True, check=True).stdout
        )
