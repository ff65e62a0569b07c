"""Random calls against the reference and against torch, on every back end."""

import math
import random
from dataclasses import replace

import pytest
import reference
import torch
import torch.nn.functional as F
from calls import (
    FLOATS,
    LAYOUTS,
    MODES,
    Call,
    assert_close,
    batched_call,
    check,
    finite,
    forced,
    image_call,
    laid_out,
    narrow_call,
    padded_call,
    random_call,
    sliding_call,
    widely_padded_call,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import flashpool
from flashpool import stages
from flashpool.cpu import caches
from flashpool.cpu.backend import CpuBackend
from flashpool.cpu.host import Host
from flashpool.decompose import decomposed
from flashpool.entry import PARSERS
from flashpool.passes import ALGORITHMS
from flashpool.schedule import Schedule

SHARDS = range(4)  # so that the examples can run in parallel


def for_calls(target, shard, draw, test):
    """Runs the test on seeded random calls, as many as the back end can do in a few seconds."""

    @settings(max_examples={"cpu": 60, "interpreter": 25}.get(target.name, 10))
    @given(st.integers(0, 1 << 32))
    def run(seed):
        call = draw(random.Random(f"{shard} {seed}"))
        if target.name != "interpreter" or math.prod(call.shape) <= 6000:
            target.launched.clear()
            test(call)

    run()


def checked(target):
    def test(call):
        check(call, target, gradient=call.seed % 4 > 0)
        assert target.launched

    return test


@pytest.mark.parametrize("shard", SHARDS)
def test_random_calls_match_the_reference(any_target, shard):
    for_calls(any_target, shard, random_call, checked(any_target))


def test_long_windows_match_the_reference(any_target):
    for_calls(any_target, 0, sliding_call, checked(any_target))


@pytest.mark.parametrize("draw", [padded_call, widely_padded_call])
def test_padding_modes_match_the_reference(target, draw):
    for_calls(target, 0, draw, checked(target))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    ("name", "sizes"), [("avg_pool2d", (19, 25)), ("max_pool2d", (21, 17)), ("max_pool1d", (35,))]
)
def test_long_windows_need_no_padded_copy(target, name, sizes, layout, mode):
    pads = tuple(size // 2 for size in sizes)
    options = {"kernel_size": sizes, "stride": 1, "padding": pads, "padding_mode": mode}
    call = Call(name, (1, 2, 23, 40)[-2 - len(sizes) :], options, layout=layout, values="ties")
    check(call, target)
    folds = (name, mode) == ("max_pool1d", "reflect")  # too long for a tile to route
    assert len(target.launched) == 2 * len(sizes) + folds


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["avg_pool2d", "max_pool2d"])
@pytest.mark.parametrize(("size", "stride", "padding"), [(5, 3, 1), (19, 18, 4), (15, 8, 3)])
def test_strided_windows_need_no_padded_copy(target, name, mode, size, stride, padding):
    options = {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": True}
    check(Call(name, (1, 2, 24, 28), options | {"padding_mode": mode}, values="ties"), target)
    launched = len(target.launched)
    target.launched.clear()
    check(Call(name, (1, 2, 24, 28), options), target)
    assert launched == len(target.launched)


def test_a_max_over_reflections_of_which_only_some_are_in_the_window(target):
    options = {"kernel_size": 3, "stride": 1, "padding": (1, 2), "padding_mode": "reflect"}
    input = -1 - torch.rand(2, 4, 5, device=target.device)
    expected = F.max_pool2d(F.pad(input, (2, 2, 1, 1), "reflect"), 3, 1)
    assert torch.equal(flashpool.max_pool2d(input, **options), expected)


@pytest.mark.parametrize("width", [8, 9, 40])
def test_a_max_whose_rows_alone_need_their_reflections(target, width):
    input = -1 - torch.rand(2, 6, width, device=target.device)
    output = flashpool.max_pool2d(input, (3, 2), 1, ((1, 1), (1, 0)), padding_mode="reflect")
    assert torch.equal(output, F.max_pool2d(F.pad(input, (1, 0, 1, 1), "reflect"), (3, 2), 1))


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(("size", "dtype"), [(3, FLOATS[2]), (5, FLOATS[3]), (13, FLOATS[0])])
def test_copies_at_an_odd_stride(any_target, mode, size, dtype):
    options = {"kernel_size": size, "stride": 3, "padding": size // 2, "padding_mode": mode}
    for length in (size, 100):
        check(Call("avg_pool1d", (1, 2, length), options, dtype), any_target)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("power", [1, 4, 1.5, -2])
def test_a_norm_that_is_taken_again_ignores_what_no_window_holds(target, layout, power):
    input = Call("lp", (2, 8, 7, 18), {"norm_type": 3}, layout=layout).input(target.device)
    input[..., -1, :] = input[..., 3::4] = input[..., -1] = math.nan
    ours, theirs = (x.detach().requires_grad_() for x in (input, input.nan_to_num(1)))
    flashpool.lp_pool2d(ours, power, (2, 3), (2, 4)).sum().backward()
    F.lp_pool2d(theirs, power, (2, 3), (2, 4)).sum().backward()
    assert target.launched[-1].name.endswith("renorm")
    torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("name", ["adaptive_avg_pool2d", "adaptive_max_pool2d"])
def test_large_bins_of_many_planes_are_taken_down_columns_first(cpu, name):
    input = Call(name, (4, 64, 68, 76), {}, torch.float64, values="special").input("cpu")
    torch.testing.assert_close(
        getattr(flashpool, name)(input, 4), getattr(F, name)(input, 4), equal_nan=True
    )
    assert len(cpu.launched) >= 2 and not cpu.launched[0].job.windows[-1].pooled


def test_many_samples_of_few_channels_match_the_reference(cpu):
    for_calls(cpu, 0, batched_call, checked(cpu))
    rare_winners = Call("adaptive_max_pool2d", (17, 3, 20, 20), {"output_size": 1})
    check(replace(rare_winners, layout="channels_last"), cpu)


def test_narrow_rows_match_the_reference(any_target):
    names = set()

    def test(call):
        check(call, any_target)
        names.update(type(kernel).__name__ for kernel in any_target.launched)

    for_calls(any_target, 0, narrow_call, test)
    assert ("Packed" in names) == (any_target.name not in ("interpreter", "cuda"))


def test_images_of_a_few_channels_with_padding_modes(any_target):
    copying = []

    def test(call):
        check(call, any_target)
        rows = [kernel.job.windows[-1] for kernel in any_target.launched]
        copying.extend(row for row in rows if row.copies_edge and row.channels > 1)

    for_calls(any_target, 0, image_call, test)
    assert copying


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("skipped", [0, 8])  # elements in front of the buffer, off a cache line
def test_stores_that_bypass_the_caches(cpu, monkeypatch, dtype, layout, skipped):
    monkeypatch.setattr(caches, "_STREAMED_BYTES", range(1 << 30))
    monkeypatch.setattr(Host, "vector_bytes", 64)  # so that a store fills a line on any host
    call = Call("max_pool2d", (1, 96, 5, 192), {"kernel_size": 3, "stride": 2, "padding": 1})
    call = replace(call, dtype=dtype, layout=layout)
    check(call, cpu)
    input = call.input("cpu")
    expected = F.max_pool2d(input, **call.options)
    buffer = input.new_empty(skipped + expected.numel())[skipped:]
    buffer = buffer.as_strided(expected.shape, expected.stride())
    flashpool.plan(call.name, input, **call.options).forward(input, out=buffer)
    assert torch.equal(buffer, expected)
    half_lines = layout == "contiguous" and dtype.itemsize == 2
    assert [kernel.streams for kernel in cpu.launched] == [not half_lines, True, not half_lines]


def test_kernels_that_fetch_in_order_match_the_reference(cpu, monkeypatch):
    monkeypatch.setattr(caches, "_SWEPT_BYTES", 0)
    inner = set()

    def test(call):
        check(call, cpu)
        inner.update(type(k.inner).__name__ for k in cpu.launched if isinstance(k, caches.Swept))

    for_calls(cpu, 0, random_call, test)
    assert inner >= {"Tile", "Transposed"}


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("mode", [None, "reflect"])
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_dilated_windows_in_combs_match_the_reference(cpu, name, mode, layout):
    options = {
        "kernel_size": 3,
        "stride": 1,
        "padding": 2,
        "dilation": (3, 2),
        "padding_mode": mode,
    }
    for height in (23, 61):  # the last comb hangs over the end, or steps back
        cpu.launched.clear()
        check(Call(name, (1, 17, height, 45), options, layout=layout, values="ties"), cpu)
        assert 3 in cpu.launched[0].gaps()


def test_passes_in_slabs_match_the_reference(cpu, monkeypatch):
    monkeypatch.setattr(CpuBackend, "scratch_bytes", 10000)
    launches = []

    def draw(rng):
        kind = rng.choice(["max", "avg"])
        options = {"kernel_size": (rng.choice([5, 13]), 17), "stride": 1, "padding": 2}
        options |= {"return_indices": True} if kind == "max" else {}
        options["padding_mode"] = rng.choice([None, None, *MODES])
        shape = rng.choice([(7,), (1, 5), (5, 1), (3, 3)]) + (24, 50)  # noqa: RUF005
        return Call(
            f"{kind}_pool2d", shape, options, layout=rng.choice(LAYOUTS), seed=rng.getrandbits(30)
        )

    for_calls(cpu, 0, draw, lambda call: (check(call, cpu), launches.append(len(cpu.launched))))
    assert max(launches) > 10


def test_kernels_for_64_bit_positions_match_the_reference(target, monkeypatch):
    monkeypatch.setattr(stages, "NARROW", 0)

    def test(call):
        check(call, target)
        assert all(kernel.wide for kernel in target.launched)

    for_calls(target, 0, lambda rng: rng.choice([random_call, sliding_call])(rng), test)


def test_a_short_last_pass_gives_indices_beyond_32_bits():
    pool, shape = PARSERS["adaptive_max_pool1d"](1, True), (1, 1, 2**32)
    schedule = Schedule(
        pool, shape, (2**32, 2**32, 1), torch.uint8, torch.device("cpu"), True, False
    )
    *earlier, last = schedule.forward_stages()
    assert earlier and last.kernel.job.index_dtype and last.kernel.wide


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_forced_algorithm_matches_the_reference(target, algorithm):
    accepted = []

    def test(call):
        if function := forced(call, target, algorithm):
            check(call, target, function)
            accepted.append(call)

    for_calls(target, algorithm, sliding_call if algorithm == "slide" else random_call, test)
    assert accepted


@pytest.mark.parametrize("shard", SHARDS[:2])
def test_random_calls_match_torch(target, shard):
    def test(call):
        call = replace(call, dtype=torch.float64)
        ours = call.input(target.device).detach().requires_grad_()
        theirs = ours.detach().cpu().contiguous().requires_grad_()
        rank, sizes = int(call.name[-2]), call.options.get("kernel_size", ())
        too_short = rank == 3 and any(n < k for n, k in zip(call.shape[-3:], sizes, strict=False))
        if too_short or (
            max(call.options.get("dilation", [1])) > 1 and any(call.options["padding"])
        ):
            return  # torch refuses the first, and has no index for an empty window of the second
        if math.isinf(call.options.get("norm_type", 1)) and torch.__version__ < "2.13":
            return
        actual = getattr(flashpool, call.name)(ours, **call.options)
        expected = getattr(F, call.name)(theirs, **call.options)
        torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)
        actual, expected = (x[0] if isinstance(x, tuple) else x for x in (actual, expected))
        upstream = torch.randn_like(expected)
        actual.backward(upstream.to(target.device))
        expected.backward(upstream)
        known = ~theirs.grad.isnan()  # where lp's sum is zero
        torch.testing.assert_close(ours.grad.cpu()[known], theirs.grad[known])

    for_calls(target, shard, lambda rng: random_call(rng, plain=True), test)


def test_the_decomposition_matches_the_reference(cpu):
    def test(call):
        def function(input, **options):
            output, indices = decomposed(PARSERS[call.name](**options), input, True)
            return (output, indices) if options.get("return_indices") else output

        check(call, cpu, function)
        assert not cpu.launched

    options = {"kernel_size": (1, 1, 2), "stride": 1, "padding": (0, 0, 1)}
    test(Call("max_pool3d", (1, 70, 3, 4, 2), options, layout="channels_last", values="special"))
    for shard in SHARDS:
        for_calls(cpu, shard, random_call, test)


KERNELS = {
    "tile": Call("max_pool2d", (2, 8, 16, 16), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "odd rows": Call("max_pool2d", (3, 5, 13, 27), {"kernel_size": 3, "stride": 2}),
    "uneven divisors": Call(
        "avg_pool2d",
        (2, 4, 11, 35),
        {"kernel_size": 3, "stride": 1, "padding": 1, "count_include_pad": False},
    ),
    "periodic bins": Call("adaptive_avg_pool2d", (2, 4, 14, 14), {"output_size": 4}),
    "narrow offsets": Call("adaptive_max_pool2d", (2, 3, 16, 8), {"output_size": (7, None)}),
    "a later pass widens an axis": Call(
        "max_pool2d",
        (1, 2, 1, 40),
        {"kernel_size": (3, 27), "stride": 1, "padding": (2, 0), "return_indices": True},
    ),
    "planes": Call("adaptive_avg_pool2d", (2, 8, 7, 7), {"output_size": 1}),
    "planes, with a dense gradient": Call("avg_pool2d", (2, 8, 7, 7), {"kernel_size": 7}),
    "wrapping rows": Call("avg_pool1d", (2, 8, 150), {"kernel_size": 100, "ceil_mode": True}),
    "sparse": Call(
        "adaptive_max_pool2d", (1, 2, 50, 50), {"output_size": 3, "return_indices": True}
    ),
    "shared blocks": Call(
        "max_pool2d",
        (2, 3, 5, 203),
        {
            "kernel_size": (2, 48),
            "stride": (1, 8),
            "padding": (0, 12),
            "ceil_mode": True,
            "return_indices": True,
        },
    ),
    "stacked planes": Call("adaptive_max_pool2d", (5, 7, 13, 17), {"output_size": 4}),
    "stacked slabs": Call("avg_pool1d", (5, 8, 41), {"kernel_size": 17}),
    "few channels": Call(
        "avg_pool2d",
        (2, 3, 9, 16),
        {"kernel_size": (3, 5), "stride": 1, "padding": (1, 2), "count_include_pad": False},
    ),
    "few channels, reflected": Call(
        "avg_pool2d",
        (1, 3, 5, 40),
        {"kernel_size": 3, "stride": 1, "padding": 1, "padding_mode": "reflect"},
    ),
    "few channels, strided": Call(
        "max_pool2d", (1, 2, 5, 67), {"kernel_size": 3, "stride": 2, "padding": 1}
    ),
    "narrow image": Call("avg_pool2d", (2, 3, 35, 4), {"kernel_size": 2, "ceil_mode": True}),
    "narrow image, overhanging norm": Call(
        "lp_pool2d", (2, 3, 35, 3), {"norm_type": math.inf, "kernel_size": 2, "ceil_mode": True}
    ),
    "narrow image, negative norm": Call(
        "lp_pool2d", (2, 3, 35, 3), {"norm_type": -2, "kernel_size": 2, "ceil_mode": True}
    ),
    "mirrored vectors": Call(
        "max_pool2d",
        (1, 2, 20, 24),
        {"kernel_size": (17, 31), "stride": 1, "padding": (8, 15), "padding_mode": "reflect"},
    ),
    "few channels, max": Call(
        "max_pool2d",
        (2, 5, 9, 11),
        {"kernel_size": 3, "stride": (2, 1), "padding": 2, "dilation": 2, "return_indices": True},
    ),
    "small planes": Call(
        "max_pool2d", (3, 23, 7, 7), {"kernel_size": 3, "stride": 1, "padding": 1}
    ),
    "rows apart": Call(
        "adaptive_max_pool2d", (1, 2, 40, 90), {"output_size": (17, 29), "return_indices": True}
    ),
    "crowded": Call("max_pool2d", (2, 3, 9, 23), {"kernel_size": 5, "stride": 1, "padding": 2}),
    "crowded volume": Call(
        "avg_pool3d", (1, 3, 4, 5, 15), {"kernel_size": 3, "stride": 1, "padding": 1}
    ),
    "overlapping rows apart": Call("max_pool2d", (2, 6, 44, 45), {"kernel_size": 9, "stride": 4}),
    "stacked rows": Call("adaptive_max_pool2d", (3, 3, 28, 28), {"output_size": 2}),
    "odd stride": Call("avg_pool1d", (1, 2, 301), {"kernel_size": 7, "stride": 5, "padding": 3}),
    "one padded row": Call(
        "avg_pool1d",
        (1, 1, 99),
        {"kernel_size": 5, "padding": ((0, 2),), "padding_mode": "replicate"},
    ),
    "long reflected": Call(
        "avg_pool2d",
        (1, 2, 23, 40),
        {"kernel_size": (19, 25), "stride": 1, "padding": (9, 12), "padding_mode": "reflect"},
    ),
    "long replicated": Call(
        "sum_pool1d",
        (2, 3, 50),
        {"kernel_size": 20, "stride": 1, "padding": ((19, 0),), "padding_mode": "replicate"},
    ),
    "a wide border": Call(
        "avg_pool1d",
        (1, 2, 40),
        {"kernel_size": 90, "stride": 30, "padding": 60, "padding_mode": "replicate"},
    ),
    "rows of a plane": Call(
        "adaptive_max_pool3d",
        (1, 4, 10, 8, 7),
        {"output_size": (None, 6, 3), "return_indices": True},
    ),
    "small planes, indices": Call(
        "max_pool2d", (3, 23, 7, 7), {"kernel_size": 3, "stride": 2, "return_indices": True}
    ),
    "long rows": Call("max_pool2d", (1, 2, 5, 131), {"kernel_size": 3, "stride": 1, "padding": 1}),
    "few channels, many samples": Call(
        "max_pool2d", (17, 3, 9, 9), {"kernel_size": 5, "stride": 2, "padding": 2}
    ),
    "merged planes": Call("adaptive_max_pool3d", (2, 9, 8, 8, 8), {"output_size": 2}),
    "wide windows, many channels": Call("max_pool2d", (2, 72, 9, 9), {"kernel_size": 4}),
    "rows of many channels": Call("adaptive_max_pool2d", (2, 100, 5, 7), {"output_size": 1}),
    "rows of many channels, in bins": Call(
        "adaptive_avg_pool1d", (1, 2060, 53), {"output_size": 2}
    ),
    "overhanging zeros": Call(
        "max_pool2d",
        (1, 2, 24, 28),
        {
            "kernel_size": (19, 21),
            "stride": 18,
            "padding": 4,
            "ceil_mode": True,
            "padding_mode": "zeros",
        },
    ),
    "strided reflections": Call(
        "max_pool2d",
        (1, 2, 27, 45),
        {
            "kernel_size": 19,
            "stride": 17,
            "padding": 9,
            "return_indices": True,
            "padding_mode": "reflect",
        },
    ),
    "reflected blocks": Call(
        "avg_pool1d",
        (1, 2, 70),
        {"kernel_size": 48, "stride": 8, "padding": ((40, 4),), "padding_mode": "reflect"},
    ),
    "rows last": Call(
        "avg_pool2d",
        (1, 3, 45, 50),
        {"kernel_size": 25, "stride": 12, "padding": 12, "padding_mode": "reflect"},
    ),
    "rows last, norm": Call(
        "lp_pool3d", (1, 2, 9, 21, 30), {"norm_type": 2, "kernel_size": (3, 9, 11), "stride": 4}
    ),
    "box": Call("avg_pool3d", (1, 2, 9, 8, 12), {"kernel_size": 7, "stride": 1, "padding": 3}),
}


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("name", KERNELS)
def test_each_kind_of_kernel_with_special_values(target, name, layout, monkeypatch):
    if target.name != "cpu":
        monkeypatch.setattr("flashpool.gpu.rules.BUSY_THREADS", 64)  # as for a large input
    dtype = FLOATS[(len(name) + len(layout)) % len(FLOATS)]
    check(replace(KERNELS[name], dtype=dtype, layout=layout, values="special"), target)


ODD_ROWS = [
    Call("max_pool2d", (2, 2, 9, 15), {"kernel_size": 3, "stride": 2, "padding": 1}, torch.float16),
    Call("min_pool2d", (4, 1, 7, 13), {"kernel_size": 3, "stride": 2}, torch.bfloat16),
    Call("max_pool2d", (1, 4, 5, 11), {"kernel_size": 2, "ceil_mode": True}, torch.int16),
    Call("avg_pool2d", (2, 4, 17, 17), {"kernel_size": 5, "stride": 3}, torch.float16),
    Call("avg_pool2d", (2, 4, 6, 11), {"kernel_size": 2, "stride": 1}, torch.bfloat16),
    Call("lp_pool1d", (4, 3, 57), {"norm_type": math.inf, "kernel_size": 13}, torch.float16),
    Call("sum_pool3d", (1, 4, 3, 5, 7), {"kernel_size": 2, "padding": 1}, torch.float16),
]


@pytest.mark.parametrize("call", ODD_ROWS, ids=lambda call: call.name)
def test_each_kind_of_kernel_for_odd_rows_of_16_bits(target, call):
    check(
        replace(call, values="normal" if "lp" in call.name else "special"), target, gradient=False
    )
    assert target.name == "cpu" or "realigned" in target.launched[0].name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["max_pool1d", "min_pool1d"])
def test_16_bit_winners_among_all_triples_of_special_values(target, name, dtype):
    special = torch.tensor([math.nan, -math.inf, -1, -0.0, 0, 1, math.inf], dtype=dtype)
    triples = torch.cartesian_prod(*[special] * 3).repeat(8, 1)[None]
    options = {"kernel_size": 3, "return_indices": True}
    expected, indices = reference.pool(name, triples.double(), options)
    for layout in LAYOUTS[:2]:
        result = getattr(flashpool, name)(
            laid_out(triples.to(target.device), layout, None), **options
        )
        assert_close(result[0], expected, 0, exact=True)
        assert torch.equal(result[1].cpu(), indices)
    assert target.launched


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("name", ["adaptive_max_pool2d", "adaptive_avg_pool2d"])
def test_few_long_windows_are_split(hardware, name, layout):
    input = Call(name, (1, 2, 300, 401), {}, layout=layout, values="ties").input(hardware.device)
    results = []
    for library, x in ((flashpool, input), (F, input.double().contiguous())):
        keywords = {"return_indices": True} if "max" in name else {}
        result = getattr(library, name)(x.requires_grad_(), 1, **keywords)
        output, *indices = result if keywords else (result,)
        results.append([output, *indices, *torch.autograd.grad(output.sum(), x)])
    assert len(flashpool.plan(name, input, 1).algorithms) >= 2
    torch.testing.assert_close(*results, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_survives_and_means_round_to_even(any_target, dtype):
    if any_target.name == "interpreter":
        pytest.skip("the interpreter truncates to bfloat16")
    values = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype).to(any_target.device)
    twice = values.repeat_interleave(2)[None]
    assert_close(flashpool.max_pool1d(twice, 2)[0], values.cpu(), 0, exact=True)
    small = finite(values).clamp(-1e4, 1e4)
    expected = ((small[:-1].float() + small[1:].float()) / 2).cpu()
    assert_close(flashpool.avg_pool1d(small[None], 2, 1)[0], expected, 0, exact=True)
