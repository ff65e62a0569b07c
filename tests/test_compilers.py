"""torch.compile, export, ONNX, TorchScript, FX, and tensors without data."""

import warnings
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from calls import Call, check
from conftest import needs_torchscript
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import flashpool as fp
from flashpool.entry import PARSERS


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Network(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 1)
        self.pool = library.nn.MaxPool2d(3, 2, 1)
        self.average = library.nn.AvgPool2d(3, 1, 1, count_include_pad=False)

    def forward(self, x):
        return self.average(self.pool(self.conv(x)))


def networks(device="cpu"):
    ours, theirs = Network(fp).to(device), Network(torch).to(device)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def image(side=16, device="cpu"):
    return torch.randn(2, 3, side, side + 2, device=device)


def recording(graphs):
    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    return aot_autograd(fw_compiler=keep, bw_compiler=keep)


def several(library, x):
    peaks, indices = library.max_pool2d(x, 2, return_indices=True)
    pools = [
        library.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        library.max_pool2d(x, 7, 1, 3),
        library.avg_pool2d(x, 3, 2, ceil_mode=True),
        library.avg_pool2d(x, x.shape[2:]),
        library.lp_pool2d(x, 2, 2),
        library.adaptive_max_pool2d(x, (3, None)),
        library.adaptive_avg_pool2d(x, 5),
        library.max_unpool2d(peaks, indices, 2, output_size=x.shape[2:]),
    ]
    return sum(pool.sin().sum() for pool in pools)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_one_dynamic_graph_serves_every_size(hardware, layout):
    graphs = []
    compiled = torch.compile(several, backend=recording(graphs), fullgraph=True, dynamic=True)
    for side in (16, 21, 30):
        input = image(side, hardware.device).double().to(memory_format=layout).requires_grad_()
        results = [
            (loss, *torch.autograd.grad(loss, input))
            for loss in (compiled(fp, input), several(F, input))
        ]
        torch.testing.assert_close(*results)
    forward, backward = graphs
    assert "flashpool.pool." in forward and "flashpool.pool_backward." in backward
    assert hardware.launched


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_trains_and_infers(hardware, mode):
    if mode != "default" and hardware.name != "cuda":
        pytest.skip("it differs only on a GPU")
    ours, theirs = (network.double() for network in networks(hardware.device))
    compiled = torch.compile(ours, fullgraph=True, mode=mode)
    for _ in range(3):
        input = image(device=hardware.device).double()
        gradients = [
            torch.autograd.grad(n(input).square().sum(), n.conv.weight)[0].clone()
            for n in (compiled, theirs)
        ]
        torch.testing.assert_close(*gradients)
        with torch.no_grad():
            torch.testing.assert_close(compiled(input), theirs(input))
    assert hardware.launched


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("arguments", [(2,), (3, 2, 1), (5, 1, 2)])
def test_only_pools_that_fuse_well_are_left_to_the_compiler(hardware, arguments, last, trains):
    graphs, layout = [], torch.channels_last if last else torch.contiguous_format
    input = image(device=hardware.device).to(memory_format=layout).requires_grad_(trains)
    compiled = torch.compile(
        lambda x: fp.avg_pool2d(x, *arguments), backend=recording(graphs), fullgraph=True
    )
    torch.testing.assert_close(compiled(input), F.avg_pool2d(input, *arguments), check_stride=True)
    largest = {(True, False): 3, (False, True): 0}.get((last, trains), 2)
    fuses = hardware.name == "cuda" and arguments[0] <= largest
    assert ("flashpool.pool" in graphs[0]) != fuses


@pytest.mark.parametrize(
    "call",
    [
        Call("min_pool2d", (2, 3, 9, 8), {"kernel_size": 3, "stride": 2, "padding": "same"}),
        Call("sum_pool1d", (2, 3, 20), {"kernel_size": 4, "stride": 1, "padding": ((3, 0),)}),
        Call(
            "avg_pool2d",
            (3, 9, 8),
            {"kernel_size": 3, "padding": 2, "dilation": 2, "padding_mode": "reflect"},
        ),
        Call(
            "max_pool2d",
            (2, 3, 9, 8),
            {"kernel_size": 3, "stride": 1, "padding": 1, "padding_mode": "reflect"},
            values="ties",
        ),
        Call(
            "max_pool2d",
            (2, 2, 2),
            {
                "kernel_size": (40, 3),
                "stride": (40, 1),
                "padding": (39, 2),
                "padding_mode": "zeros",
            },
        ),
        Call("avg_pool1d", (3, 9), {"kernel_size": 3, "divisor_override": 2}),
        Call(
            "max_pool1d",
            (3, 90),
            {"kernel_size": 41, "stride": 1, "padding": 20, "padding_mode": "zeros"},
        ),
        Call(
            "max_pool2d",
            (2, 3, 9, 8),
            {"kernel_size": 3, "padding": 1, "padding_mode": "replicate"},
            torch.bool,
        ),
        Call(
            "max_pool2d",
            (3, 9, 8),
            {"kernel_size": 3, "return_indices": True, "index_dtype": torch.int8},
        ),
    ],
    ids=lambda call: call.name,
)
def test_what_torch_lacks_compiles(hardware, call):
    check(
        call, hardware, torch.compile(getattr(fp, call.name), backend="aot_eager", fullgraph=True)
    )
    assert hardware.launched


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("max_pool2d", (3, 2, 1)),
        ("max_pool2d_with_indices", (7, 1, 3)),
        ("max_pool2d", (5, 1, 2)),
        ("avg_pool2d", (3, 2, 1, True)),
        ("lp_pool2d", (2, 2)),
        ("lp_pool2d", (2, 3, 2)),
        ("adaptive_max_pool2d", (3,)),
    ],
)
@pytest.mark.parametrize("last", [False, True])
def test_opcheck(hardware, name, arguments, last):
    layout = torch.channels_last if last else torch.contiguous_format
    input, pool = image(device=hardware.device).to(memory_format=layout), PARSERS[name](*arguments)
    fields = [list(field) if isinstance(field, tuple) else field for field in pool]
    for trains in (False, True):
        operands = input.clone().requires_grad_(trains), trains, last
        torch.library.opcheck(torch.ops.flashpool.pool.default, (*operands, *fields))
    output, _, saved = torch.ops.flashpool.pool(input, True, last, *fields)
    operands = output, saved, input, list(input.shape), last
    torch.library.opcheck(torch.ops.flashpool.pool_backward.default, (*operands, *fields))


@torch.no_grad()
@pytest.mark.parametrize("arguments", [(3, 2, 1), (5, 1, 2), (7, 1, 3)])
def test_a_graphs_repeated_calls_follow_each_tensors_layout(hardware, arguments):
    operators, pool = torch.ops.flashpool, PARSERS["max_pool2d"](*arguments)
    layouts = torch.contiguous_format, torch.channels_last
    for of_input, of_saved, of_gradient in [*product(layouts, repeat=3)] * 2:
        input = image(device=hardware.device).double().contiguous(memory_format=of_input)
        output, _, saved = operators.pool.default(input, True, False, *pool)
        saved = saved.contiguous(memory_format=of_saved) if saved.dim() > 1 else saved
        upstream = torch.randn_like(output, memory_format=of_gradient)
        gradient = operators.pool_backward.default(upstream, saved, _, input.shape, False, *pool)
        with torch.enable_grad():
            expected = F.max_pool2d(input.requires_grad_(), *arguments)
        wanted = expected, *torch.autograd.grad(expected, input, upstream)
        torch.testing.assert_close((output, gradient), wanted)


def test_export_with_a_dynamic_batch_and_a_later_backward(cpu):
    ours, theirs = networks()
    with torch.no_grad():
        program = torch.export.export(
            ours, (image(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )
    assert "flashpool.pool" in program.graph_module.code
    input = torch.randn(5, 3, 16, 18, requires_grad=True)
    outputs = program.module()(input), theirs(input)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), input)] for y in outputs))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_has_standard_nodes(tmp_path, dynamo):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    (ours, theirs), input, path = networks(), image(), tmp_path / "model.onnx"
    torch.onnx.export(ours.eval(), (input,), path, dynamo=dynamo, input_names=["x"])
    assert {"MaxPool", "AveragePool"} <= {node.op_type for node in onnx.load(path).graph.node}
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": input.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), theirs(input).detach())


@needs_torchscript
def test_a_known_call_notices_a_trace():
    def pool(x):
        return fp.max_pool3d(x, 2)

    known, other = torch.randn(2, 1, 2, 4, 4, 4).bfloat16()
    pool(known)
    assert torch.equal(torch.jit.trace(pool, known)(other), F.max_pool3d(other, 2))


@needs_torchscript
def test_a_trace_follows_new_inputs_and_sizes():
    ours, theirs = networks()
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(ours, image())
    input = image(23)
    torch.testing.assert_close(traced(input), theirs(input))


def uses_functions(x: torch.Tensor) -> torch.Tensor:
    return fp.lp_pool2d(fp.avg_pool2d(fp.max_pool2d(x, 2), 2), 2.0, 2)


@needs_torchscript
def test_script_modules_and_functions():
    (ours, theirs), input = networks(), image()
    torch.testing.assert_close(torch.jit.script(ours)(input), theirs(input))
    torch.testing.assert_close(torch.jit.script(uses_functions)(input), uses_functions(input))
    with pytest.raises(fp.PoolError, match="TorchScript"):
        torch.jit.script(fp.nn.MaxPool2d(3, padding=1, padding_mode="reflect"))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_a_pool_that_compile_leaves_to_inductor(strict):
    graphs, input, module = [], image(device="meta"), fp.nn.AvgPool2d(2)  # routed as on a GPU
    torch.compile(module, backend=recording(graphs), fullgraph=True)(input)
    assert "flashpool.pool" not in graphs[0]
    program = torch.export.export(module, (input,), strict=strict)
    assert "flashpool.pool" in program.graph_module.code


def test_an_exported_program_runs_on_meta_tensors():
    program = torch.export.export(fp.nn.MaxPool2d(3, 2), (image(),)).module()
    with torch.no_grad():
        assert program(image().to("meta")).shape == F.max_pool2d(image(), 3, 2).shape


def test_fx_records_our_functions():
    ours, theirs = networks()
    graph, input = torch.fx.symbolic_trace(ours), image()
    assert fp.max_pool2d in {node.target for node in graph.graph.nodes}
    torch.testing.assert_close(graph(input), theirs(input))
    replayed = make_fx(uses_functions)(image())
    torch.testing.assert_close(replayed(input), uses_functions(input))


def test_tensors_without_data_get_the_real_shape_and_strides():
    def described(x):
        return [(y.shape, y.stride(), y.dtype) for y in fp.max_pool2d(x, 3, 2, return_indices=True)]

    for input in (image(), image().to(memory_format=torch.channels_last)):
        assert described(input.to("meta")) == described(input)
        with FakeTensorMode() as mode:
            fake = described(mode.from_tensor(input))
        assert fake == described(input)
