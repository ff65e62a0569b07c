"""Long and large runs: `pytest -m stress`."""

import gc
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from calls import (
    batched_call,
    check,
    forced,
    image_call,
    narrow_call,
    padded_call,
    random_call,
    sliding_call,
    variants,
    widely_padded_call,
)

import flashpool as fp
from flashpool.passes import ALGORITHMS

pytestmark = pytest.mark.stress


def many_calls(shard, layers):
    """Five calls of each layer, and whether they are to have a gradient."""
    for number in range(layers):
        rng = random.Random(f"stress {shard} {number}")
        draw = rng.choice(
            [
                sliding_call,
                padded_call,
                widely_padded_call,
                narrow_call,
                image_call,
                batched_call,
                *[partial(random_call, budget=20000)] * 6,
            ]
        )
        gradient = rng.random() < 0.75
        yield from ((call, gradient) for call in variants(draw(rng), 5))


@pytest.mark.parametrize("shard", range(100))
def test_many_random_calls(hardware, shard):
    """20,000 calls on a CPU and 5,000 on a GPU, by the rules and by each algorithm."""
    for call, gradient in many_calls(shard, 40 if hardware.name == "cpu" else 10):
        others = filter(None, (forced(call, hardware, algorithm) for algorithm in ALGORITHMS))
        check(call, hardware, getattr(fp, call.name), *others, gradient=gradient)
        assert hardware.launched
        hardware.launched.clear()


@pytest.mark.parametrize(
    ("name", "shape", "arguments", "axis"),
    [
        ("max_pool2d", (190, 64, 64, 2933), (2,), 0),
        ("adaptive_avg_pool2d", (190, 64, 64, 2933), (3,), 0),
        ("max_pool1d", (1, 1, 2**31 + 2**20), (2,), 2),
    ],
)
def test_more_than_2_to_the_31_elements(hardware, name, shape, arguments, axis):
    def step(library, input):
        output = getattr(library, name)(input.requires_grad_(), *arguments)
        return output.detach(), *torch.autograd.grad(output, input, output.detach())

    input = torch.empty(shape, dtype=torch.float16, device=hardware.device)
    input.view(torch.int16).random_(0x3000, 0x4000)
    results = step(fp, input)
    for part, *ours in list(
        zip(*(t.chunk(64, axis) for t in (input.detach(), *results)), strict=True)
    )[::-9]:
        torch.testing.assert_close(
            ours, step(F, part.float()), check_dtype=False, rtol=2e-3, atol=1e-6
        )


def test_indices_beyond_2_to_the_31(hardware):
    input = torch.zeros(1, 2**31 + 9, dtype=torch.uint8, device=hardware.device)
    input[0, -2] = 1
    assert fp.adaptive_max_pool1d(input, 1, True)[1].item() == 2**31 + 7


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_kernels_pass_the_sanitizer(tool, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # torch's cache hides overruns
    files = [Path(__file__).with_name(name) for name in ("test_values.py", "test_unpool.py")]
    chosen = "cuda and (each_kind_of_kernel or are_split or test_unpool.py)"
    sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"
    command = *sanitizer, sys.executable, "-m", "pytest", "-k", chosen, *files
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout


def test_memory_stays_flat_over_ever_new_shapes(hardware):
    def resident_after(numbers):
        for number in numbers:
            fp.max_pool2d(storage[:, : 8 + number // 400, : 8 + number % 400], 2)
            hardware.launched.clear()
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    storage = torch.zeros(1, 260, 408, device=hardware.device)
    settled = resident_after(range(20000))
    assert resident_after(range(20000, 100000)) - settled < 20e6


def test_eight_processes_start_cold_at_once(hardware, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = (
        f"import torch, flashpool; x = torch.randn(4, 8, 32, 32, device='{hardware.device}')\n"
        "assert torch.equal(flashpool.max_pool2d(x, 3, 2), torch.max_pool2d(x, 3, 2))"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(8)]
    assert [rank.wait(300) for rank in ranks] == [0] * 8
