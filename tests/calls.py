"""Random pooling calls, and the check that every test of values goes through."""

import math
import random
from dataclasses import dataclass, replace

import reference
import torch

import flashpool

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
LAYOUTS = ["contiguous", "channels_last", "sliced", "misaligned", "permuted", "expanded", "stepped"]
# One unit in the last place of the narrow types; a few for those that sums are accumulated in.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 4e-6, torch.float64: 1e-12}
MODES = ["zeros", "replicate", "reflect"]


@dataclass
class Call:
    name: str
    shape: tuple
    options: dict
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    values: str = "normal"
    seed: int = 0

    def input(self, device):
        return laid_out(self.dense().to(device), self.layout, random.Random(self.seed))

    def dense(self):
        generator = torch.Generator().manual_seed(self.seed)
        values = torch.randn(self.shape, generator=generator, dtype=torch.float64)
        if self.dtype == torch.bool:
            return values > 1
        if not self.dtype.is_floating_point:
            return (values * (2 if self.values == "ties" else 60)).long().to(self.dtype)
        if self.values != "normal":
            values = values.round()
        if self.values == "special":
            chance = torch.rand(self.shape, generator=generator)
            values[chance < 0.3] = -math.inf
            values[chance < 0.04] = math.inf
            values[chance < 0.02] = math.nan
        if "lp" in self.name and self.options["norm_type"] not in (2, 4, math.inf, -math.inf):
            values = values.abs() + 0.25
        return values.to(self.dtype)


def laid_out(tensor, layout, rng):
    """The same values (but for "expanded") with other strides."""
    axes = list(range(tensor.dim()))
    if layout in ("channels_last", "permuted"):
        order = [0, *axes[2:], 1] if layout == "channels_last" else rng.sample(axes, len(axes))
        return tensor.permute(order).contiguous().permute([order.index(axis) for axis in axes])
    if layout == "expanded":
        return tensor.narrow(axis := rng.choice(axes), 0, min(tensor.shape[axis], 1)).expand_as(
            tensor
        )
    if layout == "misaligned":
        return tensor.new_ones(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    if layout in ("sliced", "stepped"):
        axis, size = rng.choice(axes), list(tensor.shape)
        size[axis] *= 2
        whole = laid_out(tensor.new_ones(size), rng.choice(LAYOUTS[:2]), rng)
        part = slice(size[axis] // 2, None) if layout == "sliced" else slice(None, None, 2)
        return whole[(slice(None),) * axis + (part,)].copy_(tensor)
    return tensor


def random_call(rng, plain=False, budget=6000):
    """`plain`: only what torch takes too. `budget` bounds the taps in a plane's windows."""
    while True:
        call = _draw(rng, plain)
        rank = int(call.name[-2])
        axes = reference.windows_of(call.name, call.shape[-rank:], call.options)
        if all(axes) and math.prod(sum(map(len, axis)) for axis in axes) <= budget:
            return call


def sliding_call(rng):
    """A long window at stride 1 along one axis, and perhaps a short one along another."""
    kind, size = (
        rng.choice(["max", "max", "avg", "min"]),
        rng.choice([17, 24, 31, 32, 33, 47, 64, 129]),
    )
    length = rng.choice([size + rng.randint(1, 100), (size // 8 + rng.randint(1, 12)) * 8])
    padding = rng.choice([0, size // 2, (size - 1, 0), (rng.randrange(size), rng.randrange(size))])
    axes = [(length, size, padding), (rng.choice([3, 8]), rng.choice([1, 3]), 0)][
        : rng.choice([1, 2])
    ]
    lengths, sizes, paddings = zip(*rng.sample(axes, len(axes)))
    options = {"kernel_size": sizes, "stride": 1, "padding": paddings}
    options["count_include_pad" if kind == "avg" else "return_indices"] = rng.random() < 0.5
    if rng.random() < 0.4:
        options["padding_mode"] = rng.choice(MODES)
    shape = rng.choice([1, 2]), rng.choice([1, 3, 4]), *lengths
    draws = (rng.choice(each) for each in (FLOATS, LAYOUTS[:4], ["normal", "ties", "special"]))
    return Call(f"{kind}_pool{len(axes)}d", shape, options, *draws, rng.getrandbits(30))


def padded_call(rng):
    """Small windows over padding that holds values."""
    rank = rng.choice([1, 2, 2, 3])
    sizes = [rng.randint(2, 5 if rank < 3 else 3) for _ in range(rank)]
    lengths = [rng.choice([size, 8, rng.randint(size, 40 if rank < 3 else 9)]) for size in sizes]
    options = {
        "kernel_size": sizes,
        "stride": [rng.choice([1, 1, 2, size]) for size in sizes],
        "padding": [
            rng.choice([size // 2, (rng.randrange(size), rng.randrange(size))]) for size in sizes
        ],
        "padding_mode": rng.choice(MODES),
    }
    shape, name = (
        (2, rng.choice([1, 4]), *lengths),
        f"{rng.choice(['avg', 'max'])}_pool{rank}d",
    )
    draws = (rng.choice(each) for each in (FLOATS, LAYOUTS[:3], ["normal", "ties", "special"]))
    return Call(name, shape, options, *draws, rng.getrandbits(30))


def widely_padded_call(rng):
    """Windows of any size, stride and dilation over padding that holds values."""
    rank, block, axes = rng.choice([1, 2]), rng.choice([1, 1, 4]), []
    for _ in range(rank):
        size = rng.choice([2, 3, 5, 12, rng.randint(4, 50 // rank**2)])
        gap = rng.choice([1, 1, 1, 2]) if block == 1 else 1
        reach = (size - 1) * gap + 1
        stride = rng.choice([1, 2, 3, size, size // 2, rng.randint(1, 20)])
        pads = rng.choice([(reach // 2,) * 2, (rng.randrange(reach), rng.randrange(reach)), (0, 0)])
        length = reach * block + rng.choice([0, rng.randint(0, 40), -reach * block % 8 + 8])
        axes.append((length, size * block, stride * block, gap, tuple(n * block for n in pads)))
        block = 1
    lengths, *geometry = zip(*rng.sample(axes, rank))
    options = dict(zip(("kernel_size", "stride", "dilation", "padding"), geometry))
    options |= {"padding_mode": rng.choice(MODES), "ceil_mode": rng.random() < 0.5}
    if (kind := rng.choice(["avg", "max", "min", "sum"])) in ("max", "min"):
        options["return_indices"] = rng.random() < 0.5
    shape = rng.choice([1, 2]), rng.choice([1, 4, 20]), *lengths
    draws = (rng.choice(each) for each in (FLOATS, LAYOUTS[:4], ["normal", "ties", "special"]))
    return Call(f"{kind}_pool{rank}d", shape, options, *draws, rng.getrandbits(30))


def batched_call(rng):
    """Any call, on enough samples of a few channels to fill the lanes with samples."""
    call = rng.choice([padded_call, widely_padded_call, sliding_call, random_call, random_call])(
        rng
    )
    shape = rng.choice([8, 9, 17, 35]), rng.randint(1, 5), *call.shape[-int(call.name[-2]) :]
    return replace(call, shape=shape, layout=rng.choice(LAYOUTS[:3] + LAYOUTS[1:2] * 2))


def image_call(rng):
    """Windows at stride 1 along rows of a few interleaved channels, with any padding."""
    kind, size, gap = (
        rng.choice(["avg", "sum", "max", "min"]),
        rng.randint(2, 7),
        rng.choice([1, 1, 2]),
    )
    reach, height = (size - 1) * gap + 1, rng.choice([1, 2, 3])
    pads = rng.choice([(reach // 2,) * 2, (rng.randrange(reach), rng.randrange(reach))])
    options = {
        "kernel_size": (height, size),
        "stride": (rng.choice([1, 2]), 1),
        "dilation": (1, gap),
        "padding": ((height // 2,) * 2, pads),
        "padding_mode": rng.choice(MODES),
    }
    if kind != "sum":
        options["count_include_pad" if kind == "avg" else "return_indices"] = rng.random() < 0.5
    width = 16 * max(sum(pads), 1) + rng.choice([0, 8, rng.randint(-3, 20)])
    shape = rng.choice([1, 2]), rng.randint(2, 7), rng.randint(3, 5), width
    dtype, values = rng.choice(FLOATS), rng.choice(["normal", "ties", "special"])
    return Call(
        f"{kind}_pool2d", shape, options, dtype, "channels_last", values, rng.getrandbits(30)
    )


def narrow_call(rng):
    """Small strided windows over a few channels, or over an image that is a few elements wide."""
    kind, stride = rng.choice(["max", "min", "avg", "lp"]), rng.choice([2, 2, 3])
    size, long, few = rng.choice([1, 2, stride, 3]), rng.randint(50, 90), rng.randint(2, 4)
    options = {"kernel_size": size, "stride": stride, "ceil_mode": rng.random() < 0.3}
    if kind == "lp":
        options["norm_type"] = rng.choice([2, 3, math.inf])
    else:
        options["padding"] = rng.choice([0, size // 2])
        options["count_include_pad" if kind == "avg" else "return_indices"] = rng.random() < 0.5
    shape, layout = rng.choice(
        [((2, few, 5, long), "channels_last"), ((2, 3, long, max(few, size)), "contiguous")]
    )
    values = rng.choice(["normal"] if kind == "lp" else ["normal", "ties", "special"])
    dtype = rng.choice(FLOATS + INTEGERS * (kind == "min"))
    return Call(f"{kind}_pool2d", shape, options, dtype, layout, values, rng.getrandbits(30))


def _draw(rng, plain):
    kinds = ["max", "max", "avg", "avg", "adaptive_avg", "adaptive_max", "lp"]
    kind, rank = rng.choice(kinds + ([] if plain else ["min", "sum"])), rng.choice([1, 2, 2, 3])
    longest = {1: 160, 2: 40, 3: 10}[rank]
    lengths = [
        rng.choice([rng.randint(1, longest), 8 * rng.randint(1, longest // 8)]) for _ in range(rank)
    ]
    leading = [rng.choice([1, 2, 3]), rng.choice([1, 2, 3, 8, 16, 24, 70])][rng.random() < 0.15 :]
    if "adaptive" in kind:
        counts = [rng.choice([None, 1, 1, 2, 3, 7, rng.randint(1, 2 * n)]) for n in lengths]
        options = {"output_size": tuple(1 if n is None and rank == 1 else n for n in counts)}
    else:
        options = _fixed(rng, kind, lengths, plain)
    dtype = rng.choice(FLOATS)
    if not plain and kind != "lp" and rng.random() < 0.15:
        dtype = rng.choice(INTEGERS) if "max" in kind or kind == "min" else torch.int64
    if kind in ("max", "min", "adaptive_max") and rng.random() < 0.5:
        options["return_indices"] = True
    values = rng.choice(["normal", "ties"] + ["special"] * (kind != "lp"))
    layout = rng.choice(LAYOUTS[:2] * 3 + LAYOUTS)
    name = f"{kind}_pool{rank}d"
    return Call(name, (*leading, *lengths), options, dtype, layout, values, rng.getrandbits(30))


def _fixed(rng, kind, lengths, plain):
    sizes = [rng.choice([1, 2, 2, 3, 3, 3, 4, 5, 7, n, rng.randint(1, n + 3)]) for n in lengths]
    strides = [rng.choice([1, 1, 2, 2, 3, size, size, rng.randint(1, 20)]) for size in sizes]
    options = {
        "kernel_size": tuple(sizes),
        "stride": tuple(strides),
        "ceil_mode": rng.random() < 0.3,
    }
    if kind == "lp":
        options["kernel_size"] = (
            sizes[0] if len(sizes) == 1 else tuple(sizes)
        )  # as torch must have it
        return options | {
            "norm_type": rng.choice([1, 2, 2, 3, 4, 1.5, 0.7, -2, math.inf, -math.inf])
        }
    gaps = [1] * len(sizes)
    if rng.random() < 0.25 and not (plain and kind == "avg"):
        options["dilation"] = gaps = tuple(rng.randint(1, 3) for _ in sizes)
    options["padding"] = tuple(
        rng.choice([0, size // 2, rng.randint(0, size // 2)]) for size in sizes
    )
    if not plain and rng.random() < 0.4:
        reaches = [(size - 1) * gap for size, gap in zip(sizes, gaps)]
        if mode := rng.choice([None, *MODES]):
            options["padding_mode"] = mode
        most = [min(r, n - 1) if mode == "reflect" else r for r, n in zip(reaches, lengths)]
        pairs = tuple((rng.randint(0, n), rng.randint(0, n)) for n in most)
        options["padding"] = "same" if rng.random() < 0.3 and most == reaches else pairs
    if kind == "avg":
        options["count_include_pad"] = rng.random() < 0.5
        if rng.random() < 0.15 and not (plain and len(sizes) == 1):
            options["divisor_override"] = rng.choice([1, 3, -2])
    return options


def variants(call, count):
    """The call, and then the same layer on other values and batches."""
    yield call
    for number in range(1, count):
        rng = random.Random(call.seed + number)
        values = rng.choice(["normal", "ties"] + ["special"] * ("lp" not in call.name))
        shape = (call.shape[0] + number % 2 * (call.shape[0] > 1), *call.shape[1:])
        yield replace(call, shape=shape, values=values, seed=rng.getrandbits(30))


def forced(call, target, algorithm):
    """The call as a function that uses this algorithm, or None if that refuses it."""
    try:
        input = call.input(target.device)
        plan = flashpool.plan(call.name, input, **call.options, algorithm=algorithm)
        if call.dtype.is_floating_point:
            plan.new_offsets()
    except flashpool.PoolError as error:
        assert "does not take" in str(error)
        return None
    assert algorithm in plan.algorithms
    return lambda input, **_: plan(input)


def check(call, target, *functions, gradient=True):
    """Compares each function's values, indices and gradients with the reference."""
    input = call.input(target.device).detach()
    original = input.cpu().clone()
    gradient &= call.dtype.is_floating_point
    expected_input = (original.double() if gradient else original).detach().requires_grad_(gradient)
    expected, expected_indices = reference.pool(call.name, expected_input, call.options)
    exact = expected_indices is not None or not call.dtype.is_floating_point
    scale = 0 if exact else reference.pool(call.name, finite(original).abs(), call.options)[0].abs()
    if expected.requires_grad:
        layout = LAYOUTS[call.seed % len(LAYOUTS)]
        upstream = Call("", expected.shape, {}, call.dtype, layout, seed=call.seed + 1)
        upstream = upstream.input(target.device)
        wanted, terms = (
            torch.autograd.grad(expected, expected_input, each.cpu().double(), retain_graph=True)[0]
            for each in (upstream, upstream.abs())
        )
    for function in functions or [getattr(flashpool, call.name)]:
        result = function(input.requires_grad_(gradient), **call.options)
        output, indices = result if isinstance(result, tuple) else (result, None)
        assert output.dtype == call.dtype
        assert_close(output, expected, scale, exact)
        if call.options.get("return_indices"):
            assert torch.equal(indices.cpu().long(), expected_indices)
        if expected.requires_grad:
            assert_close(torch.autograd.grad(output, input, upstream)[0], wanted, terms.abs())
    assert_close(input, original, 0, exact=True)


def finite(tensor):
    return tensor.nan_to_num(0, 0, 0)


def assert_close(actual, expected, scale, exact=False):
    """Allows one rounding of the result, and that of the additions on terms of size `scale`."""
    dtype, actual, expected = actual.dtype, actual.detach().cpu(), expected.detach()
    assert actual.shape == expected.shape
    if exact:
        torch.testing.assert_close(actual, expected.to(dtype), rtol=0, atol=0, equal_nan=True)
        return
    rounded = expected.to(dtype)
    sums = TOLERANCE[torch.promote_types(dtype, torch.float32)]
    allowed = TOLERANCE[dtype] * expected.abs() + sums * scale + torch.finfo(dtype).tiny * 1e-3
    same = (actual == rounded) | (actual.isnan() & rounded.isnan())
    wrong = ~same & ~((actual.double() - expected).abs() <= finite(allowed))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} differ, first at {wrong.nonzero()[0].tolist()}: "
        f"{actual[wrong][:4].tolist()} instead of {expected[wrong][:4].tolist()}"
    )
