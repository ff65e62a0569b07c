"""Modules, `convert`, `patch` and `profile`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from conftest import needs_torchscript
from torch import nn

import flashpool as fp
from flashpool.dropin import STAND_INS, TORCH

ARGUMENTS = {
    "MaxPool": (3, 2, 1),
    "AvgPool": (3, 2, 1, True, False),
    "LPPool": (2, 2),
    "AdaptiveAvgPool": (3,),
    "AdaptiveMaxPool": (3, True),
    "MaxUnpool": (2,),
}


def operands(kind, rank, device="cpu"):
    input = torch.rand(2, 4, *[6] * rank, device=device)
    indices = torch.arange(6**rank, device=device).view([6] * rank).expand_as(input)
    return (input, indices.contiguous()) if "npool" in kind else (input,)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ARGUMENTS)
def test_a_module_behaves_as_torchs(cpu, kind, rank):
    ours, theirs = (getattr(library, f"{kind}{rank}d")(*ARGUMENTS[kind]) for library in (fp.nn, nn))
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    inputs = operands(kind, rank)
    converted = fp.convert(copy.deepcopy(theirs))
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(converted))):
        cpu.launched.clear()
        torch.testing.assert_close(module(*inputs), theirs(*inputs))
        assert cpu.launched
    assert vars(fp.revert(converted)).keys() == vars(theirs).keys() and type(converted) is type(
        theirs
    )


@needs_torchscript
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", sorted(ARGUMENTS.keys() - {"MaxUnpool"}))  # torch's fails too
def test_a_module_scripts_as_torchs(kind, rank):
    ours, theirs = (getattr(library, f"{kind}{rank}d")(*ARGUMENTS[kind]) for library in (fp.nn, nn))
    (input,) = operands(kind, rank)
    torch.testing.assert_close(torch.jit.script(ours)(input), theirs(input))


def test_modules_take_the_options_that_torch_lacks():
    (x,) = operands("", 1)
    for module, expected in (
        (
            fp.nn.MinPool1d(3, 1, "same", padding_mode="reflect"),
            -F.max_pool1d(-F.pad(x, (1, 1), "reflect"), 3, 1),
        ),
        (fp.nn.SumPool1d(2), F.avg_pool1d(x, 2) * 2),
        (fp.nn.AvgPool1d(2, 1, "same", divisor_override=1), x + F.pad(x[..., 1:], (0, 1))),
        (fp.nn.AvgPool1d(2, 1, ((2, 0),), dilation=2), (x + F.pad(x[..., :-2], (2, 0))) / 2),
    ):
        torch.testing.assert_close(copy.deepcopy(module)(x), expected)
    assert fp.nn.AdaptiveMaxPool1d(2, True, index_dtype=torch.int16)(x)[1].dtype == torch.int16
    assert "padding_mode='zeros'" in repr(fp.nn.MaxPool2d(2, padding_mode="zeros"))


class Halving(nn.MaxPool2d):
    def __init__(self):
        super().__init__(2)


class Negating(nn.MaxPool2d):
    def forward(self, x):
        return -super().forward(-x)


def test_convert_keeps_hooks_sharing_and_own_forwards(cpu):
    shared, seen = nn.AvgPool2d(1), []
    shared.register_forward_hook(lambda *_: seen.append(1))
    model = nn.Sequential(shared, Halving(), Negating(2), shared)
    input = torch.randn(1, 2, 8, 8)
    expected = model(input)
    assert fp.convert(fp.convert(model)) is model
    assert model[0] is model[3] is shared and type(shared) is fp.nn.AvgPool2d
    assert isinstance(model[1], Halving) and isinstance(model[1], fp.nn.MaxPool2d)
    assert type(model[2]) is Negating
    assert torch.equal(model(input), expected) and len(seen) == 4 and len(cpu.launched) == 3
    assert type(pickle.loads(pickle.dumps(model[1]))) is type(model[1])
    assert [type(m) for m in fp.revert(model)] == [nn.AvgPool2d, Halving, Negating, nn.AvgPool2d]


def test_patches_nest_and_undo_in_any_order(cpu):
    input, before = torch.randn(1, 2, 8, 8), dict(vars(F))
    first, second = fp.patch(), fp.patch()
    first.undo()
    nn.MaxPool2d(2)(input)
    assert len(cpu.launched) == 1
    second.undo()
    second.undo()
    with pytest.raises(KeyError), fp.patch():
        F.adaptive_avg_pool2d(input, 1)
        raise KeyError
    assert len(cpu.launched) == 2 and dict(vars(F)) == before


def test_what_the_kernels_do_not_take_goes_to_torch(cpu):
    quantized = torch.quantize_per_tensor(torch.rand(1, 2, 8, 8), 0.1, 0, torch.quint8)
    expected = F.max_pool2d(quantized, 2)
    with fp.patch():
        assert torch.equal(F.max_pool2d(quantized, 2), expected)
        assert F.avg_pool2d(torch.rand(1, 2, 8, 8).to_mkldnn(), 2).is_mkldnn
        with pytest.raises(RuntimeError, match="too small"):
            F.max_pool2d(torch.rand(1, 2, 2, 2), 3)
    assert torch.equal(fp.convert(nn.MaxPool2d(2))(quantized), expected)
    assert not cpu.launched


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", TORCH)
def test_a_stand_in_has_torchs_layout(hardware, name, trains):
    input, *indices = operands(name, int(name.removesuffix("_with_indices")[-2]), hardware.device)
    input = input.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(trains)
    arguments = *indices, *[2] * (1 + ("lp" in name))
    ours, theirs = STAND_INS[name](input, *arguments), TORCH[name](input, *arguments)
    torch.testing.assert_close(ours, theirs, check_stride=True)


class Functional(nn.Module):
    def forward(self, x):
        return F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 3, 1), 3, 1), 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("compiled_before", [False, True])
def test_patched_code_compiles_and_traces(cpu, layout, compiled_before):
    from torch._dynamo.trace_rules import get_torch_obj_rule_map as known_functions

    known_functions.cache_clear()
    if compiled_before:
        known_functions()
    model, input = Functional(), torch.randn(2, 2, 8, 8).to(memory_format=layout)
    expected = model(input)
    with fp.patch():
        torch.compiler.reset()
        torch.testing.assert_close(
            torch.compile(model, backend="aot_eager", fullgraph=True)(input), expected
        )
        assert len(cpu.launched) == 3
        traced = torch.fx.symbolic_trace(model)
    for other in (traced, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(other(input), expected)


@needs_torchscript
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_patched_code_under_torchscript(layout):
    model, input = Functional(), torch.randn(2, 2, 8, 8).to(memory_format=layout)
    with fp.patch():
        others = torch.jit.script(model), torch.jit.trace(model, input)
    for other in others:
        torch.testing.assert_close(other(input), model(input))


def small_network(device):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(8, 4, 3),
    )
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device, torch.float64)


def test_a_converted_network_trains_to_the_same_loss(hardware):
    generator = torch.Generator().manual_seed(0)  # some draws take longer to learn
    inputs = torch.randn(16, 1, 16, 16, generator=generator).to(hardware.device, torch.float64)
    labels, losses = torch.arange(16, device=hardware.device) % 4, []
    for model in (small_network(hardware.device), fp.convert(small_network(hardware.device))):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(60):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs), labels)).backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-6) and losses[0] < 1


@pytest.mark.parametrize("prepare", [lambda model: model, fp.convert])
def test_profile_lists_each_call_and_changes_nothing(hardware, prepare):
    model, input = prepare(small_network(hardware.device)), torch.randn(4, 1, 16, 16).double()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = fp.profile(model, input.to(hardware.device))
    pool, mean = report
    assert (pool.function, pool.shape, mean.function) == (
        "max_pool2d",
        (4, 8, 14, 14),
        "adaptive_avg_pool2d",
    )
    assert pool.torch_us > 0 and pool.flashpool_us > 0
    assert pool.bytes_saved == 4 * 8 * (14 * 14 * 8 + 6 * 6 * 7)
    assert "4x8x14x14" in str(report)
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state) and F.max_pool2d is TORCH["max_pool2d"]
