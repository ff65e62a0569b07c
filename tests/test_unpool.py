import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from calls import FLOATS, LAYOUTS, laid_out

import flashpool as fp


@pytest.fixture(params=["shortcut", "shortcut in 64 bits", "table in steps", "table"])
def either_path(request, target, monkeypatch):
    """A GPU takes its shortcut only for large outputs, and fills a tiny table in one launch."""
    if request.param != "table" and target.name == "cpu":
        pytest.skip("a CPU has one path")
    if "steps" in request.param:
        monkeypatch.setattr("flashpool.gpu.unpooling.TINY_SLABS", 0)
    if "shortcut" in request.param:
        monkeypatch.setattr("flashpool.gpu.unpooling.SHORTCUT_FROM", 0)
    if "64" in request.param:
        monkeypatch.setattr("flashpool.unpooling.NARROW", 0)


def expected_of(input, indices, upstream, rank):
    """One assignment after the other."""
    values, named = (
        t.detach().cpu().flatten(0, -rank - 1).flatten(1) for t in (input, indices.long())
    )
    upstream = upstream.cpu().flatten(0, -rank - 1).flatten(1)
    output, gradient = torch.zeros_like(upstream), torch.zeros_like(values)
    for plane, row in enumerate(named.tolist()):
        for place, source in {
            place: source for source, place in enumerate(row) if place != -1
        }.items():
            output[plane, place], gradient[plane, source] = (
                values[plane, source],
                upstream[plane, place],
            )
    return output.flatten(), gradient.flatten()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("either_path")
def test_the_last_of_equal_indices_wins_and_alone_gets_the_gradient(target, seed):
    rng, rank = random.Random(seed), seed % 3 + 1
    shape = rng.choice([(2, 3), (1, 40), (5,)]) + tuple(rng.choice([3, 4]) for _ in range(rank))
    input = laid_out(torch.randn(shape).to(target.device, FLOATS[seed % 4]), LAYOUTS[seed % 5], rng)
    plane = torch.Size(shape[-rank:]).numel() * 2**rank
    indices = torch.randint(
        -1, plane, shape, device=target.device, dtype=rng.choice([torch.int64, torch.int16])
    )
    output = getattr(fp, f"max_unpool{rank}d")(input.requires_grad_(), indices, 2)
    upstream = torch.randn(output.shape).to(output)
    actual = output, *torch.autograd.grad(output, input, upstream)
    assert target.launched
    for ours, theirs in zip(actual, expected_of(input, indices, upstream, rank), strict=True):
        assert torch.equal(ours.cpu().flatten(), theirs)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("stray", [-1, 0, 62])
@pytest.mark.parametrize("window", [(2, 2), (3, 2), (3, 1)])
@pytest.mark.usefixtures("either_path")
def test_indices_of_a_pool_but_for_one(target, layout, stray, window):
    plane = laid_out(torch.randn(2, 4, 7, 9, device=target.device), layout, None)
    input, indices = F.max_pool2d(plane, *window, return_indices=True)
    input = torch.randn_like(input)  # so that equal indices bring different values
    indices[1, 2, 1, 1] = stray or indices[1, 2, 0, 0]
    output = fp.max_unpool2d(input.requires_grad_(), indices, *window, output_size=(7, 9))
    actual = output, *torch.autograd.grad(output, input, plane)
    for ours, theirs in zip(actual, expected_of(input, indices, plane, 2), strict=True):
        assert torch.equal(ours.cpu().flatten(), theirs)


def test_a_repeated_call_still_checks_its_indices(cpu):
    input, indices = torch.ones(1, 2), torch.tensor([[0, 3]])
    assert fp.max_unpool1d(input, indices, 2).tolist() == [[1, 0, 0, 1]]
    assert fp.max_unpool1d(input, indices.flip(1) // 2, 2).tolist() == [[1, 1, 0, 0]]
    with pytest.raises(fp.PoolError, match="indices must have the input's shape"):
        fp.max_unpool1d(input, indices[:, :1], 2)
    assert fp.max_unpool1d(input.requires_grad_(), indices, 2).requires_grad


def test_it_undoes_a_pool_as_torch_does(target):
    input = torch.randn(2, 3, 9, 11, device=target.device)
    pooled = F.max_pool2d(input, 3, 2, 1, return_indices=True)
    for size in (None, input.shape, (10, 12)):
        assert torch.equal(
            fp.max_unpool2d(*pooled, 3, 2, 1, size), F.max_unpool2d(*pooled, 3, 2, 1, size)
        )


@pytest.mark.parametrize("index", [4, -2, 2**32 + 1])
def test_an_index_out_of_range_is_an_error(cpu, index):
    with pytest.raises(fp.PoolError, match=f"max_unpool1d: indices must be -1 or below 4.*{index}"):
        fp.max_unpool1d(torch.ones(1, 2), torch.tensor([[0, index]]), 2)


@pytest.mark.parametrize("index", [4, -2, 2**32 + 1])
@pytest.mark.usefixtures("either_path")
def test_an_index_out_of_range_fails_the_kernels_assertion(target, index):
    if target.name != "interpreter":
        pytest.skip("a CPU has no assertion, and a GPU would be lost to this process")
    from triton.runtime.errors import InterpreterError

    with pytest.raises(InterpreterError, match="max_unpool: indices must be -1 or below"):
        fp.max_unpool1d(torch.ones(1, 2), torch.tensor([[0, index]]), 2)


@pytest.mark.parametrize("length", [4, 1 << 20], ids=["table", "shortcut"])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_index_out_of_range_stops_the_gpu(length):
    code = (
        f"import torch, flashpool; indices = torch.arange({length}, device='cuda')[None] * 2\n"
        "indices[0, -1] += 2; flashpool.max_unpool1d(indices.float(), indices, 2).cpu()"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ended.returncode and "max_unpool: indices must be -1 or below" in ended.stderr


def test_derivatives_in_every_mode(hardware):
    input = torch.randn(2, 4, dtype=torch.float64, device=hardware.device, requires_grad=True)
    indices = torch.tensor([[1, 1, -1, 7], [0, 5, 2, 5]], device=hardware.device)
    function = lambda x: fp.max_unpool1d(x, indices, 2)  # noqa: E731
    assert torch.autograd.gradcheck(function, input, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, input)
