import math
import random

import pytest
import torch
import torch.nn.functional as F
from calls import assert_close, random_call
from test_values import for_calls

import flashpool as fp

SHAPE, OUTPUT = (2, 3, 8, 8), (2, 3, 4, 4)


def test_a_plan_describes_itself_without_running(cpu):
    plan = fp.plan(fp.max_pool2d, SHAPE, 3, 2, 1, dtype=torch.float16, layout="channels_last")
    assert plan.output_shape == OUTPUT and plan.algorithms == ("tile",)
    assert plan.flops == 96 * 8 and plan.bytes_moved == (384 + 96) * 2
    assert "tile over 3x3: small windows" in repr(plan) and "channels_last" in repr(plan)
    assert not cpu.launched
    assert fp.plan("avg_pool2d", (1, 1, 99, 99), 41, 1).algorithms == ("slide", "slide")


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("max_pool2d_with_indices", (3, 2, 1)),
        ("avg_pool2d", (3, 2, 1)),
        ("lp_pool2d", (2, 2)),
        ("lp_pool2d", (2, 5, 1)),
    ],
)
def test_forward_and_backward_fill_the_callers_buffers(target, name, arguments, strided):
    def buffer(shape, dtype=torch.float32):
        whole = torch.full(
            (*shape[:-1], shape[-1] * (1 + strided)), 7, dtype=dtype, device=target.device
        )
        return whole[..., :: 1 + strided]

    plan = fp.plan(name, SHAPE, *arguments, device=target.device)
    input, upstream = (buffer(shape).normal_() for shape in (SHAPE, OUTPUT))
    out, into, offsets = buffer(OUTPUT), buffer(SHAPE), plan.new_offsets()
    indices = buffer(OUTPUT, torch.int64) if "indices" in name else None
    result = plan.forward(input, out, offsets=offsets, indices=indices)
    assert plan.backward(upstream, into, offsets=offsets, input=input) is into
    expected = getattr(F, name)(input.requires_grad_(), *arguments)
    torch.testing.assert_close(result if indices is None else (out, indices), expected)
    output = expected if indices is None else expected[0]
    torch.testing.assert_close((out, into), (output, *torch.autograd.grad(output, input, upstream)))


def test_backward_from_flat_indices_is_that_from_offsets(target):
    def draw(rng):
        while True:
            call = random_call(rng)
            if "return_indices" in call.options and call.dtype.is_floating_point:
                return call

    def test(call):
        input = call.input(target.device)
        plan = fp.plan(call.name, input, **call.options)
        output, indices = plan.forward(input, offsets=(offsets := plan.new_offsets()))
        small = math.prod(input.shape[-int(call.name[-2]) :]) <= 127
        indices = indices.to(
            random.Random(call.seed).choice([torch.int64, torch.uint8 if small else torch.int32])
        )
        upstream = torch.randint(-4, 5, output.shape).to(output)
        expected = plan.backward(upstream, offsets=offsets).cpu()
        assert_close(plan.backward(upstream, indices=indices), expected, 0, exact=True)

    for_calls(target, 0, draw, test)


def test_an_index_outside_its_window_gets_no_gradient(target):
    plan = fp.plan("max_pool1d", (1, 6), 2, device=target.device)
    indices = torch.tensor([[5, 2**32 + 2, 4]], device=target.device)
    assert plan.backward(torch.ones(1, 3, device=target.device), indices=indices).tolist() == [
        [0, 0, 0, 0, 1, 0]
    ]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: torch.ones(3, 4, 4), "wrong rank"),
        (lambda x: torch.ones(1, 3, 4, 4), "wrong batch"),
        (lambda x: torch.ones(2, 4, 4, 4), "wrong channels"),
        (lambda x: torch.ones(2, 3, 4, 5), "wrong size"),
        (lambda x: torch.ones(OUTPUT).double(), "wrong dtype"),
        (lambda x: torch.ones(OUTPUT, device="meta"), "wrong device"),
        (lambda x: x[..., 4:, 4:], "overlaps input"),
        (lambda x: torch.ones(1).expand(OUTPUT), "overlaps itself"),
    ],
)
def test_a_wrong_buffer_is_named_and_nothing_runs(cpu, make, words):
    input = torch.ones(SHAPE)
    with pytest.raises(fp.PoolError, match=f"out .*{words}"):
        fp.plan("max_pool2d", input, 2).forward(input, make(input))
    assert not cpu.launched


def test_other_mistakes():
    plan, gradient = fp.plan("max_pool2d", (1, 1, 32, 32), 2), torch.ones(1, 1, 16, 16)
    for words, mistake in {
        "needs the offsets": lambda: plan.backward(gradient),
        "offsets has the wrong": lambda: plan.backward(
            gradient, offsets=torch.zeros(3, dtype=torch.uint8)
        ),
        "int8 cannot index": lambda: plan.backward(gradient, indices=gradient.to(torch.int8)),
        "operator must": lambda: fp.plan("pool", SHAPE, 2),
        "algorithm must": lambda: fp.plan("max_pool2d", SHAPE, 2, algorithm="fast"),
        "'slide' does not take": lambda: fp.plan("max_pool2d", SHAPE, 2, algorithm="slide"),
        "layout must": lambda: fp.plan("max_pool2d", SHAPE, 2, layout="nhwc"),
        "device must": lambda: fp.plan("max_pool2d", SHAPE, 2, device="meta"),
    }.items():
        with pytest.raises(fp.PoolError, match=words):
            mistake()


def test_a_callers_kernel_replaces_the_forward_of_one_plan(cpu):
    def pairs(input, output, offsets):
        second = input[..., 1::2] > input[..., ::2]
        torch.where(second, input[..., 1::2], input[..., ::2], out=output)
        if offsets is not None:
            offsets.copy_(second)

    input = torch.randn(3, 10, requires_grad=True)
    plan = fp.plan("max_pool1d", input, 2, kernel=pairs)
    output, expected = plan(input), F.max_pool1d(input, 2)
    assert not cpu.launched and "custom: pairs" in repr(plan)
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.sum(), input)] for y in (output, expected))
    )


@pytest.mark.parametrize("size", [2, 5])
def test_a_callers_kernel_for_a_norm_gives_the_slope_of_its_root(cpu, size):
    def cubes(input, output, offsets):
        output.copy_(F.lp_pool1d(input, 3, size))
        if offsets is not None:
            offsets.copy_(output**-2)

    input = torch.rand(3, 10).add(1).requires_grad_()
    outputs = fp.plan("lp_pool1d", input, 3, size, kernel=cubes)(input), F.lp_pool1d(input, 3, size)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), input) for y in outputs))
    assert len(cpu.launched) == 1


def test_measuring_and_tuning_keep_the_result(hardware):
    input = torch.randn(8, 16, 32, 32, device=hardware.device)
    plan = fp.plan("max_pool2d", input, 2)
    assert plan.tune() is plan
    assert all(plan.measure(training).over_floor > 0 for training in (False, True))
    assert torch.equal(plan.forward(input), F.max_pool2d(input, 2))
    tuned = hardware.launched[-1]
    fp.max_pool2d(input, 2)
    assert hardware.launched[-1] == tuned
