"""Signatures, the forms that arguments take, and errors."""

import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flashpool as fp

X = torch.arange(2.0 * 3 * 8 * 8).view(2, 3, 8, 8)
FUNCTIONS = [name for name in fp.__all__ if "_pool" in name or "_unpool" in name]


@pytest.mark.parametrize(
    "size",
    [
        2,
        (2,),
        [2, 2],
        torch.Size([2, 2]),
        np.int32(2),
        torch.tensor(2),
        (np.int64(2), torch.tensor(2)),
        np.array([2, 2]),
    ],
)
@pytest.mark.parametrize("stride", [None, [], ()])
def test_every_spelling_of_a_size(size, stride):
    assert torch.equal(fp.max_pool2d(X, size, stride), F.max_pool2d(X, 2))
    assert torch.equal(fp.avg_pool2d(input=X, kernel_size=size, stride=stride), F.avg_pool2d(X, 2))


def test_a_size_that_changes_in_place_is_read_again():
    for size in (torch.tensor(2), [2]):
        assert fp.max_pool2d(X, size).shape[-1] == 4
        size[() if torch.is_tensor(size) else 0] = 4
        assert fp.max_pool2d(X, size).shape[-1] == 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_public_functions_have_torchs_parameters_and_documentation(name):
    function = getattr(fp, name)
    assert pickle.loads(pickle.dumps(function)) is function
    assert function.__doc__
    theirs = getattr(F, f"_{name}", None) or getattr(F, name, None)
    if inspect.isfunction(theirs):
        expected = [(p.name, p.default) for p in inspect.signature(theirs).parameters.values()]
        ours = [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
        assert ours[: len(expected)] == expected


@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "words"),
    [
        (fp.max_pool2d, (X, 0), {}, "kernel_size must be at least 1, got 0"),
        (
            fp.max_pool2d,
            (X, (2, 2, 2)),
            {},
            r"kernel_size must have 1 or 2 elements, got \(2, 2, 2\)",
        ),
        (fp.max_pool2d, (X, 2, -1), {}, "stride .* got -1"),
        (fp.max_pool2d, (X, 2, 2, -1), {}, "padding .* got -1"),
        (fp.max_pool2d, (X, 2, 2, 2), {}, "padding .* extent 2, got 2"),
        (fp.max_pool2d, (X, 2, 2, "full"), {}, "padding .* got 'full'"),
        (fp.max_pool2d, (X, 2, 2, 0, 0), {}, "dilation .* got 0"),
        (fp.max_pool2d, (X, 9), {}, r"kernel_size \(9, 9\) .* larger"),
        (fp.max_pool2d, (X, 2**70), {}, "kernel_size must be at most"),
        (fp.max_pool2d, (X[0, 0], 2), {}, r"input must have 3 or 4 dimensions, got shape \(8, 8\)"),
        (fp.max_pool2d, (X[..., :0], 2), {}, "input must not be empty"),
        (fp.max_pool2d, (X.cfloat(), 2), {}, "input dtype .* got torch.complex64"),
        (fp.max_pool2d, (X.to_sparse(), 2), {}, "input must be a dense tensor"),
        (fp.max_pool2d, (X, 2), {"padding_mode": "wrap"}, "padding_mode .* got 'wrap'"),
        (
            fp.max_pool2d,
            (X, 17, 1, 8),
            {"padding_mode": "reflect"},
            r"padding \(8, 8\) .* length 8",
        ),
        (fp.max_pool2d, (X, 2), {"index_dtype": torch.float32}, "index_dtype .* got torch.float32"),
        (
            fp.max_pool1d_with_indices,
            (X.view(2, 192), 2),
            {"index_dtype": torch.int8},
            "int8 cannot",
        ),
        (fp.avg_pool2d, (X, 2), {"divisor_override": 0}, "divisor_override must not be 0"),
        (fp.avg_pool2d, (X.int(), 2), {}, "input dtype .* got torch.int32"),
        (fp.lp_pool2d, (X, 0, 2), {}, "norm_type .* got 0"),
        (fp.lp_pool2d, (X, 1e300, 2), {}, r"norm_type .* got 1e\+300"),
        (fp.adaptive_avg_pool2d, (X, -1), {}, "output_size .* got -1"),
        (fp.adaptive_avg_pool2d, (X, 2**40), {}, "more than 2"),
        (fp.max_unpool2d, (X, X, 2), {}, "indices dtype .* got torch.float32"),
        (fp.max_unpool2d, (X, X[0].long(), 2), {}, "indices must have the input's shape"),
        (
            fp.max_unpool2d,
            (X, X.long(), 2),
            {"output_size": (9, 9)},
            r"output_size .* got \(9, 9\)",
        ),
    ],
)
def test_a_wrong_value_is_named_before_any_launch(cpu, function, arguments, keywords, words):
    with pytest.raises(fp.PoolError, match=f"^{function.__name__}: .*{words}") as caught:
        function(*arguments, **keywords)
    assert isinstance(caught.value, RuntimeError) and isinstance(caught.value, ValueError)
    assert not cpu.launched


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((X, 2.0), "kernel_size .* got 2.0"),
        ((X, (2.5, 2)), "kernel_size .* got 2.5"),
        ((X, True), "kernel_size .* got True"),
        ((X, None), "kernel_size .* got None"),
        ((X, 2, 2, 0, 1, "yes"), "ceil_mode .* got 'yes'"),
        (([[1.0]], 2), "input must be a tensor"),
        ((X,), "missing .*kernel_size"),
    ],
)
def test_a_wrong_type_is_a_type_error_even_after_an_equal_right_one(arguments, words):
    for size in (1, 2, (2, 2)):
        fp.max_pool2d(X, size)
    with pytest.raises(TypeError, match=f"^max_pool2d: .*{words}"):
        fp.max_pool2d(*arguments)


HUGE = 2**40


@pytest.mark.parametrize(
    ("function", "keywords", "expected"),
    [
        (fp.max_pool1d, {"kernel_size": HUGE, "ceil_mode": True}, [5]),
        (fp.avg_pool1d, {"kernel_size": HUGE, "ceil_mode": True}, [3]),
        (fp.max_pool1d, {"kernel_size": HUGE + 1, "stride": 1, "padding": HUGE // 2}, [5] * 5),
        (fp.avg_pool1d, {"kernel_size": HUGE, "stride": 4, "padding": HUGE // 2}, [15 / HUGE] * 2),
        (fp.max_pool1d, {"kernel_size": 2, "stride": HUGE}, [2]),
        (
            fp.max_pool1d,
            {"kernel_size": 3, "stride": 1, "padding": HUGE, "dilation": HUGE},
            [1, 2, 3, 4, 5],
        ),
        (fp.avg_pool1d, {"kernel_size": 2, "divisor_override": -HUGE}, [-3 / HUGE, -7 / HUGE]),
        (fp.max_pool1d, {"kernel_size": HUGE, "stride": 1, "padding": HUGE - 1}, None),
        (fp.max_pool1d, {"kernel_size": HUGE, "padding": HUGE - 1}, None),
        (fp.max_pool1d, {"kernel_size": HUGE, "padding": HUGE // 2, "padding_mode": "zeros"}, None),
        (fp.adaptive_max_pool1d, {"output_size": HUGE}, None),
    ],
)
def test_absurd_arguments_get_the_answer_or_an_error(hardware, function, keywords, expected):
    input = torch.arange(1.0, 6, device=hardware.device, dtype=torch.float64)[None].requires_grad_()
    if expected is None:
        with pytest.raises(RuntimeError, match=r"too large|allocate"):
            function(input, **keywords)
        return
    output = function(input, **keywords)
    output.sum().backward()
    assert output[0].tolist() == pytest.approx(expected)
    assert (input.grad * input).sum().item() == pytest.approx(sum(expected))


def test_an_output_far_beyond_memory_is_refused_even_if_the_system_grants_it(cpu, monkeypatch):
    monkeypatch.setattr("flashpool.cpu.launch.MOST_BYTES", 1 << 23)
    with pytest.raises(torch.OutOfMemoryError, match="cannot allocate 16777216 bytes"):
        fp.adaptive_avg_pool1d(torch.ones(1, 5), 1 << 22)
    assert not cpu.launched
