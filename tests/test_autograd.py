"""Gradients of every order, function transforms, and torch's modes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import flashpool as fp

CALLS = {
    "max": ("max_pool2d", (3, 2, 1)),
    "large max": ("max_pool2d", (7, 1, 3)),
    "avg": ("avg_pool2d", (3, 2, 1, True, False)),
    "lp": ("lp_pool2d", (2, 2)),
    "overlapping lp": ("lp_pool2d", (2, 3, 2)),
    "adaptive avg": ("adaptive_avg_pool2d", ((3, 4),)),
    "adaptive max": ("adaptive_max_pool2d", ((3, 4),)),
}
each_call = pytest.mark.parametrize("kind", CALLS)


def pair(kind):
    name, arguments = CALLS[kind]
    return [lambda x, library=each: getattr(library, name)(x, *arguments) for each in (fp, F)]


def sample(target, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape or (2, 2, 7, 6), dtype=dtype, generator=generator)
    return values.to(target.device).requires_grad_()


@each_call
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_first_and_second_derivatives_in_every_mode(hardware, kind, layout):
    ours, input = pair(kind)[0], sample(hardware).to(memory_format=layout)
    assert gradcheck(
        ours,
        input,
        check_forward_ad=True,
        check_batched_grad=True,
        fast_mode=True,
        nondet_tol=1e-12,
    )
    assert gradgradcheck(ours, input, check_fwd_over_rev=True, fast_mode=True, nondet_tol=1e-12)


def test_derivatives_of_what_torch_lacks(hardware):
    for function in (
        partial(fp.min_pool2d, kernel_size=3, stride=1, padding="same", padding_mode="reflect"),
        partial(
            fp.avg_pool2d,
            kernel_size=2,
            padding=((0, 1), (2, 0)),
            dilation=2,
            padding_mode="replicate",
        ),
        partial(fp.sum_pool2d, kernel_size=3, stride=2, padding="same"),
    ):
        assert gradcheck(
            function, sample(hardware), check_forward_ad=True, fast_mode=True, nondet_tol=1e-12
        )
        assert gradgradcheck(function, sample(hardware), fast_mode=True, nondet_tol=1e-12)


@each_call
def test_function_transforms(hardware, kind):
    def results(f):
        input, stack = sample(hardware).detach(), sample(hardware, 3, 2, 2, 7, 6).detach()
        loss = lambda x: f(x).square().sum()  # noqa: E731
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(input, input.cos()))).tangent
        return (
            tangent,
            torch.vmap(f)(stack),
            torch.vmap(torch.func.grad(loss))(stack),
            torch.func.jacrev(f)(input),
        )

    torch.testing.assert_close(*map(results, pair(kind)))


@each_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(hardware, kind, reentrant):
    (ours, theirs), input = pair(kind), sample(hardware)
    checkpoint(lambda x: ours(x.sin()), input, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close(
        input.grad, torch.autograd.grad(theirs(input.sin()).square().sum(), input)[0]
    )


def kept_bytes(function, input):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
        output = function(input)
    return sum(sizes) / output.numel()


def test_what_is_kept_for_backward(hardware):
    input = sample(hardware, 2, 4, 64, 64, dtype=torch.float32)
    assert kept_bytes(pair("max")[0], input) == 1
    assert kept_bytes(partial(fp.max_pool2d, kernel_size=31, stride=1, padding=15), input) == 2
    assert kept_bytes(pair("avg")[0], input) == 0
    assert kept_bytes(pair("lp")[0], input) == 4 * input.itemsize  # the input alone
    assert kept_bytes(pair("max")[0], input.detach()) == 0


def test_the_output_and_the_indices_may_be_changed_in_place(hardware):
    input = sample(hardware)
    output, indices = fp.max_pool2d(input, 2, return_indices=True)
    indices.zero_()
    output.relu_().sum().backward()
    torch.testing.assert_close(
        input.grad, torch.autograd.grad(F.max_pool2d(input, 2).relu().sum(), input)[0]
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_autocast_gives_torchs_dtypes(hardware, rank):
    input = torch.rand(1, 2, *[4] * rank, device=hardware.device, dtype=torch.bfloat16)
    calls = [
        (name, (2,)) for name in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    ]
    calls += [("lp_pool", (2, 2)), ("max_unpool", (torch.zeros_like(input, dtype=torch.int64), 2))]
    with torch.autocast(hardware.device, torch.bfloat16):
        for name, arguments in calls:
            ours, theirs = (
                getattr(library, f"{name}{rank}d")(input, *arguments) for library in (fp, F)
            )
            assert ours.dtype == theirs.dtype, name


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("name", "size"), [("adaptive_avg_pool", 1), ("avg_pool", 5)])
def test_a_global_average_broadcasts_its_gradient_only_where_torch_does(hardware, name, size, rank):
    input = torch.randn(2, 3, *[5] * rank, device=hardware.device, requires_grad=True)
    outputs = [getattr(library, f"{name}{rank}d")(input, size) for library in (fp, F)]
    upstream = torch.randn_like(outputs[0])
    gradients = [torch.autograd.grad(output, input, upstream)[0] for output in outputs]
    torch.testing.assert_close(*gradients, check_stride=True)
    assert any(kernel.job.backward for kernel in hardware.launched) == gradients[0].is_contiguous()


def test_a_known_call_notices_what_has_changed_around_it(cpu):
    def pool(x):
        return fp.max_pool3d(x, 2)

    known, other = torch.randn(2, 1, 2, 4, 4, 4).bfloat16()
    expected = F.max_pool3d(other, 2)
    pool(known)
    assert torch.equal(make_fx(pool)(known)(other), expected)
    assert torch.equal(torch.vmap(pool)(other[None])[0], expected)
    assert torch.equal(pool((-other)._neg_view()), expected)
    assert torch.equal(pool(other.mT), expected.mT)
    assert pool(other.detach().requires_grad_()).requires_grad
    with torch.autocast("cpu"):
        assert pool(other).dtype == torch.float32
    with forward_ad.dual_level():
        dual = pool(forward_ad.make_dual(other, other))
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, expected)


@each_call
def test_a_gradient_of_zeros_that_has_no_memory(hardware, kind):
    input = sample(hardware)
    pair(kind)[0](input).sgn().sum().backward()
    assert not input.grad.any()


def test_inference_mode_does_not_spoil_later_training(hardware):
    input = sample(hardware)
    with torch.inference_mode():
        assert fp.max_pool2d(input, 2).is_inference()
    fp.max_pool2d(input, 2).sum().backward()
    assert input.grad.sum() == 2 * 2 * 3 * 3


@pytest.mark.parametrize(
    "function",
    [
        partial(fp.adaptive_avg_pool3d, output_size=5),
        partial(fp.adaptive_max_pool3d, output_size=5),
        partial(fp.avg_pool3d, kernel_size=3, stride=1),
        partial(fp.max_pool3d, kernel_size=(1, 1, 19), stride=1),
    ],
)
def test_backward_gives_the_same_bits_in_deterministic_mode(hardware, function):
    input = sample(hardware, 2, 8, 12, 24, 48, dtype=torch.float32)
    torch.use_deterministic_algorithms(True)
    try:
        upstream = torch.randn_like(function(input))
        first, *others = (
            torch.autograd.grad(function(input), input, upstream)[0] for _ in range(100)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)


def test_a_subclass_is_kept_and_runs_our_kernels(hardware):
    class Tagged(torch.Tensor):
        pass

    input = sample(hardware)
    output = fp.max_pool2d(input.as_subclass(Tagged), 2)
    assert type(output) is Tagged and hardware.launched
    assert torch.equal(output, F.max_pool2d(input, 2))
    assert torch.autograd.grad(output.sum(), input)[0].sum() == output.numel()
