"""Living in someone else's process: imports, threads, forks, streams and raw memory."""

import ctypes
import mmap
import multiprocessing
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from calls import check, random_call, sliding_call
from test_values import KERNELS

import flashpool as fp
from flashpool.cpu import compiler

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)


def test_importing_loads_no_compiler_and_patches_nothing():
    result = python(
        "import sys, torch; before = dict(vars(torch.nn.functional)); loaded = set(sys.modules)\n"
        "import flashpool\n"
        "assert dict(vars(torch.nn.functional)) == before\n"
        "assert not {'triton', 'llvmlite', 'torch._dynamo'} & (set(sys.modules) - loaded)"
    )
    assert result.returncode == 0, result.stderr


def test_kernels_link_where_free_pages_are_gigabytes_apart():
    result = python(
        "import ctypes as c, torch, flashpool\n"
        "libc, x = c.CDLL(None), flashpool.avg_pool2d(torch.ones(1, 80, 140), 2)\n"
        "libc.mmap.restype = c.c_void_p\n"
        "reserve = lambda size: libc.mmap(None, c.c_size_t(size), 0, 0x22, -1, c.c_long(0))\n"
        "base = reserve(50 << 32)\n"
        "while reserve(4096) > base: pass\n"
        "for i in range(1, 50): libc.munmap(c.c_void_p(base + (i << 32)), c.c_size_t(4096))\n"
        "assert all(flashpool.max_pool2d(x, size, 2, 1).min() == 1 for size in range(2, 8))"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("arguments", [(3, 1, 1), (3, 2), (41, 1), (200,)])
def test_the_bits_do_not_depend_on_the_number_of_threads(arguments):
    input, before, results = (
        torch.randn(1, 3, 203, 301, requires_grad=True),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            output = fp.avg_pool2d(input, *arguments)
            results.append((output, *torch.autograd.grad(output, input, output.detach())))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_threads_compile_and_run_at_once(hardware):
    def agrees(size):
        input = torch.randn(4, 8, 64, 64, device=hardware.device)
        return all(
            torch.equal(fp.max_pool2d(input, size, 3), F.max_pool2d(input, size, 3))
            for _ in range(5)
        )

    compiler.compile_kernel.cache_clear()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, [2, 3, 4, 2] * 2))


def pooled(input):
    return fp.max_pool2d(input, 5, 3)


def test_forked_data_loader_workers():
    inputs = torch.randn(4, 8, 128, 128)
    expected = pooled(inputs)
    loader = torch.utils.data.DataLoader(
        inputs, None, collate_fn=pooled, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.stack(list(loader)), expected)


def pool_in_child():
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    sys.exit(int(fp.sum_pool1d(torch.ones(1, 70), 7, 5)[0, 0] != 7))


def test_a_fork_while_another_thread_compiles():
    compiler.compile_kernel.cache_clear()
    input = torch.ones(1, 40, 40)
    busy = threading.Thread(
        target=lambda: [fp.max_pool2d(input, (3, size), 2) for size in range(2, 12)]
    )
    busy.start()
    children = [
        multiprocessing.get_context("fork").Process(target=pool_in_child, daemon=True)
        for _ in range(4)
    ]
    for child in children:
        child.start()
    for each in (*children, busy):
        each.join(20)
    assert [child.exitcode for child in children] == [0] * 4


def test_the_next_call_works_after_an_interrupt_or_a_failed_allocation(hardware, monkeypatch):
    from flashpool.kernels.tile import Tile

    def interrupt(*_):
        raise KeyboardInterrupt

    input = torch.randn(1, 30, 30, device=hardware.device)
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Tile, "work", interrupt)
        fp.max_pool2d(input, (2, 5), (5, 3), (1, 2), (4, 1))
    with pytest.raises(RuntimeError, match="allocate"):
        fp.adaptive_avg_pool2d(input, 1 << 24)
    arguments = (2, 5), (5, 3), (1, 2), (4, 1)
    assert torch.equal(fp.max_pool2d(input, *arguments), F.max_pool2d(input, *arguments))


def against_guard_page(shape, strides, dtype, at_end):
    """A tensor that starts or ends at a page that faults."""
    size = (
        sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + 1
    ) * dtype.itemsize
    page, room = mmap.PAGESIZE, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), page, 0) == 0
    first = page + (room - size) * at_end
    return memory[first : first + size].view(dtype).as_strided(shape, strides)


@pytest.mark.parametrize("at_end", [False, True])
def test_cpu_kernels_stay_inside_their_tensors(any_target, at_end, monkeypatch):
    if any_target.name in ("cuda", "interpreter"):
        pytest.skip("compute-sanitizer checks the GPU kernels")
    from flashpool import backend as backends

    backend = backends.backend_for(torch.device("cpu"))
    monkeypatch.setattr(
        backend, "allocate", lambda *described: against_guard_page(*described, at_end)
    )
    drawn = [(random_call if seed % 5 else sliding_call)(random.Random(seed)) for seed in range(40)]
    for seed, call in enumerate([*drawn, *(call for call in KERNELS.values() for _ in range(2))]):
        call = replace(call, layout=["contiguous", "channels_last"][seed % 2])

        def guarded(input, name=call.name, **options):
            copy = against_guard_page(input.shape, input.stride(), input.dtype, at_end)
            return getattr(fp, name)(Passing.apply(input, copy), **options)

        check(call, any_target, guarded)


class Passing(torch.autograd.Function):
    """The input in other memory."""

    @staticmethod
    def forward(ctx, input, memory):
        return memory.copy_(input).detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@needs_gpu
def test_a_call_runs_on_the_current_stream_without_waiting():
    input, stream = torch.zeros(64, 1024, 1024, device="cuda"), torch.cuda.Stream()
    fp.max_pool2d(input, 2)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            for _ in range(50):
                input += 1
            output = fp.max_pool2d(input, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert (output == 50).all()


@needs_gpu
def test_forward_and_backward_replay_in_a_cuda_graph():
    def step(library):
        leaf = input.detach().requires_grad_()
        output = library.max_pool2d(library.avg_pool2d(leaf, 3, 2), 19, 1, 9)
        return output, *torch.autograd.grad(output.sum(), leaf)

    input, graph = (
        torch.randn(2, 8, 65, 65, device="cuda", dtype=torch.float64),
        torch.cuda.CUDAGraph(),
    )
    step(fp)
    with torch.cuda.graph(graph):
        results = step(fp)
    input.normal_()
    graph.replay()
    torch.testing.assert_close(results, step(F))


@needs_gpu
@pytest.mark.parametrize("rows", [1, 1 << 20])
def test_an_index_out_of_range_is_an_assertion_on_the_gpu(rows):
    result = python(
        "import torch, flashpool\n"
        f"indices = torch.tensor([[0, 2**32 + 1]], device='cuda').repeat({rows}, 1)\n"
        "flashpool.max_unpool1d(indices.float(), indices, 2).cpu()"
    )
    assert "device-side assert" in result.stderr
