"""Small inputs on which pooling libraries go wrong."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import flashpool as fp

CHANNELS_LAST = torch.channels_last

# name, input, arguments, and any of: output, indices, upstream, gradient
ROWS = [
    ("max", [1, nan, nan, 9], (4,), {"output": [nan], "indices": [2]}),
    ("max", [1, 5, 5, 2], (4,), {"gradient": [0, 1, 0, 0]}),
    ("max", [-0.0, 0.0], (2,), {"indices": [0]}),
    ("max", [-inf] * 4, (3, 1, 1), {"indices": [0, 0, 1, 2]}),
    ("max", [1, 2], (2,), {"upstream": [inf], "gradient": [0, inf]}),
    ("max", [1, 2, 3, 4, 5], (2, 2, 1, 1, True), {"output": [1, 3, 5]}),
    ("max", [1, 9, 2, 8, 3], (2, 1, 1, 2), {"output": [9, 2, 9, 3, 8], "indices": [1, 2, 1, 4, 3]}),
    ("max", [1, 9, 2, 8, 3], (3, 1, 2, 2), {"output": [2, 9, 3, 9, 3]}),
    ("max", [7], (2, 1, 1, 2), {"output": [-inf], "indices": [-1], "gradient": [0]}),
    ("min", [7], (2, 1, 1, 2), {"output": [inf], "indices": [-1], "gradient": [0]}),
    ("avg", [1, 2, 3, 4, 5], (2, 2, 0, True), {"output": [1.5, 3.5, 5]}),
    ("avg", [1, 1, 1, 1], (3, 2, 0, True), {"gradient": [1 / 3, 1 / 3, 5 / 6, 1 / 2]}),
    ("avg", [1, 2, 3, 4, 5, 6], (3, 2, 1, True), {"output": [1, 3, 5, 3]}),
    ("avg", [1, 2, 3, 4, 5, 6], (3, 2, 1, True, False), {"output": [1.5, 3, 5, 6]}),
    ("avg", [inf, 1, 1, 1], (2, 1), {"output": [inf, 1, 1]}),
    ("avg", [inf] + [1] * 102, (101, 1), {"output": [inf, 1, 1]}),
    ("avg", [10, 20], (3, 2, ((0, 1),), False, False), {"output": [15]}),
    ("lp", [3, 4, 5], (2, 2, 2, True), {"output": [5, 50**0.5]}),
    ("lp", [-3, 2], (inf, 2), {"output": [3], "gradient": [-1, 0]}),
    ("lp", [0, 0], (2, 2), {"gradient": [0, 0]}),
]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize(("name", "values", "arguments", "expected"), ROWS)
def test_row(target, name, values, arguments, expected, channels, rank):
    """The row is the first pooled axis of a single channel, or of several that are last."""
    if target.name == "cuda" and (rank, channels) not in ((1, 1), (3, 4)):
        pytest.skip("ranks compile to the same kernels")

    def tensor(row):
        column = torch.tensor(row, dtype=torch.float32, device=target.device).view(
            1, -1, *[1] * rank
        )
        return column.repeat(*[1] * (rank + 1), channels).movedim(-1, 1)

    fills = {"lp": [None, 1, 1], "avg": [1, 1, 0]}.get(name, [1, 1, 0, 1]) + [None] * 3
    arguments = [
        x if fill is None else (*(x if isinstance(x, tuple) else (x,)), *[fill] * (rank - 1))
        for x, fill in zip(arguments, fills, strict=False)
    ]
    keywords = {"return_indices": True} if name in ("max", "min") else {}
    input = tensor(values).requires_grad_()
    result = getattr(fp, f"{name}_pool{rank}d")(input, *arguments, **keywords)
    output, indices = result if keywords else (result, None)
    output.backward(
        tensor(expected["upstream"]) if "upstream" in expected else torch.ones_like(output)
    )
    actual = {"output": output, "indices": indices, "gradient": input.grad}
    for key in actual.keys() & expected.keys():
        torch.testing.assert_close(actual[key].float(), tensor(expected[key]), equal_nan=True)
    assert target.launched


def ones(target, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=target.device)


def test_ceil_mode_drops_a_window_that_starts_at_the_end(target):
    assert fp.max_pool2d(ones(target, 1, 6, 7), 1, 2, ceil_mode=True).shape == (1, 3, 4)


def test_divisor_override_beats_count_include_pad(target):
    input = torch.tensor([[[1.0, 2], [3, 4]]], device=target.device)
    assert fp.avg_pool2d(input, 2, 2, 1, False, False, 2).flatten().tolist() == [0.5, 1, 1.5, 2]


def test_channels_last_average_gradient_with_padding(target):
    input = ones(target, 1, 2, 4, 4).to(memory_format=CHANNELS_LAST).requires_grad_()
    fp.avg_pool2d(input, 2, 1, 1).sum().backward()
    assert (input.grad == 1).all()


def test_a_3d_window_may_exceed_the_unpadded_input(target):
    output = fp.avg_pool3d(ones(target, 1, 2, 2, 2), 3, 1, 1)
    torch.testing.assert_close(output, torch.full_like(output, 8 / 27))


def test_the_mean_of_ones_is_one(target):
    assert (fp.avg_pool2d(ones(target, 2, 14, 14), 7) == 1).all()


@pytest.mark.parametrize("size", [5000, 5001])
def test_a_huge_sum_stays_accurate(hardware, size):
    output = fp.avg_pool2d(ones(hardware, 1, size, size) * 1.1, 5000, 1)
    torch.testing.assert_close(output, torch.full_like(output, 1.1), rtol=5e-6, atol=0)


def test_bfloat16_sums_are_rounded_once(hardware):
    volume = ones(hardware, 1, 2, 32, 16, 16, dtype=torch.bfloat16)
    assert (fp.adaptive_avg_pool3d(volume, (2, 1, 1)) == 1).all()
    plane = ones(hardware, 1, 61, 61, dtype=torch.bfloat16).requires_grad_()
    fp.avg_pool2d(plane, 31, 1, 15).sum().backward()
    assert plane.grad[0, 30, 30] == 1
    peak = ones(hardware, 1, 33, 33, dtype=torch.bfloat16)
    peak[0, 16, 16] = 2
    fp.max_pool2d(peak.requires_grad_(), 17, 1, 8).sum().backward()
    assert peak.grad[0, 16, 16] == 288


def test_indices_of_ties_do_not_depend_on_strides(target):
    view = torch.randint(2, (2, 3, 9, 8), device=target.device).float().transpose(2, 3)
    expected = F.max_pool2d(view.contiguous(), 3, 2, return_indices=True)
    torch.testing.assert_close(fp.max_pool2d(view, 3, 2, return_indices=True), expected)


def test_a_float16_norm_does_not_overflow(target):
    assert fp.lp_pool1d(ones(target, 1, 2, dtype=torch.float16) * 300, 2, 2).item() == 424.25


def test_uint8_channels_last(target):
    input = torch.randint(256, (1, 3, 12, 12), dtype=torch.uint8, device=target.device)
    output = fp.max_pool2d(input.to(memory_format=CHANNELS_LAST), 2)
    assert torch.equal(output, F.max_pool2d(input.float(), 2).byte())


def test_one_channel_with_the_strides_of_channels_last(target):
    input = torch.arange(18.0, device=target.device).as_strided((2, 1, 3, 3), (9, 1, 3, 1))
    assert fp.adaptive_max_pool2d(input, 1).flatten().tolist() == [8, 17]


def test_a_misaligned_view_after_an_aligned_call(target):
    storage = torch.randn(257, device=target.device)
    for input in (storage[:256].view(1, 16, 16), storage[1:].view(1, 16, 16)):
        assert torch.equal(fp.max_pool2d(input, 2), F.max_pool2d(input, 2))


def test_a_lazily_negated_view(hardware):
    input = torch.randn(2, 8, 8, dtype=torch.complex64, device=hardware.device).conj().imag
    assert input.is_neg()
    assert torch.equal(fp.max_pool2d(input, 2), F.max_pool2d(input.resolve_neg(), 2))


def test_bin_edges_beyond_32_bits(hardware):
    input = torch.randn(1, 100000, dtype=torch.float64, requires_grad=True)
    upstream, results = torch.randn(1, 70001, dtype=torch.float64), []
    for output in (
        fp.adaptive_avg_pool1d(input.to(hardware.device), 70001),
        F.adaptive_avg_pool1d(input, 70001),
    ):
        results.append((output.cpu(), *torch.autograd.grad(output.cpu(), input, upstream)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("shape", [(65536, 1, 2, 2), (1, 65536, 2, 2)])
def test_many_samples_or_channels(hardware, shape):
    input = torch.randn(shape, device=hardware.device)
    assert torch.equal(fp.max_pool2d(input, 2), input.amax((2, 3), keepdim=True))


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8)])
def test_nothing_to_pool(target, shape):
    input = ones(target, *shape).requires_grad_()
    output, indices = fp.max_pool2d(input, 2, return_indices=True)
    (output.sum() + fp.avg_pool2d(input, 2).sum()).backward()
    assert output.shape == indices.shape == (*shape[:2], 4, 4)
    assert input.grad.shape == shape


def test_no_bins(target):
    input = ones(target, 2, 3, 8, 8).requires_grad_()
    output = fp.adaptive_avg_pool2d(input, (0, None))
    output.sum().backward()
    assert output.shape == (2, 3, 0, 8)
    assert not input.grad.any()


def test_a_copy_is_a_fresh_tensor(target):
    input = ones(target, 1, 2, 3, 3)
    assert fp.max_pool2d(input, 1).data_ptr() != input.data_ptr()


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_output_keeps_the_layout(target, rank):
    last = ones(target, 2, *[4] * rank, 3).movedim(-1, 1)
    pool = getattr(fp, f"max_pool{rank}d")
    assert all(each.movedim(1, -1).is_contiguous() for each in pool(last, 2, return_indices=True))
    assert pool(last.contiguous().transpose(0, 1), 2).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int16, torch.int8])
def test_index_dtype(target, dtype):
    input = torch.randn(2, 8, 16, device=target.device)
    _, indices = fp.max_pool2d(input, 3, 2, return_indices=True, index_dtype=dtype)
    assert indices.dtype == dtype
    assert torch.equal(indices.long(), F.max_pool2d(input, 3, 2, return_indices=True)[1])
    _, none = fp.max_pool1d_with_indices(input[0, :, :1], 2, 1, 1, 2, index_dtype=dtype)
    assert (none.long() == (-1 if dtype.is_signed else 2**32 - 1)).all()
