"""Other libraries' pooling, for `flashpool bench --peer benchmarks.peers:NAME`.

Each takes a case and an example input, and returns the call, or None if the library has none.
The benchmark checks every result before it times it.
"""

import torch
import torch.nn.functional as F


def inductor(case, input):
    if case.taps > 1e9 * (20 if input.is_cuda else 1) or max(case.pool.size) > 1024:
        return None  # Inductor hands large windows to torch's kernel, or takes minutes
    torch.compiler.reset()
    return torch.compile(case.bound(F), dynamic=False, fullgraph=True)


def cudnn(case, input):
    from benchmarks.cudnn import pooling

    return pooling(case, input)


def reduction(case, input):
    """`mean` or `amax`, where the window is the whole plane."""
    if case.family != "global":
        return None
    reduce = torch.amax if case.pool.extreme else torch.mean
    return lambda x: reduce(x, tuple(range(2, x.dim())), keepdim=True)


def _onnx_model(case, input):
    """One pooling node. Channels-last input comes and goes through free transposed views."""
    from onnx import TensorProto, helper

    pool, kind = case.pool, "Max" if case.pool.extreme else "Average"
    plain = case.op in ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
    if input.requires_grad or input.dtype != torch.float32 or not plain or pool.index_dtype:
        return None
    windows, _ = pool.windows(case.shape[2:])
    if case.taps > 3e9 or pool.divisor or any(window.period > 1 for window in windows):
        return None
    if all(window.is_whole() for window in windows):
        op, attributes = f"Global{kind}Pool", {}
    elif pool.adaptive:
        sizes = [window.size for window in windows]
        op, attributes = f"{kind}Pool", {"kernel_shape": sizes, "strides": sizes}
    else:
        op = f"{kind}Pool"
        attributes = {"kernel_shape": pool.size, "strides": pool.stride}
        attributes |= {"pads": pool.padding[::2] * 2, "ceil_mode": int(pool.ceil_mode)}
        if not pool.extreme:
            attributes["count_include_pad"] = int(pool.count_include_pad)
    last = case.layout == "channels_last"
    to_memory = [0, *range(2, input.dim()), 1] if last else list(range(input.dim()))
    to_logical = [to_memory.index(axis) for axis in range(input.dim())]
    nodes = [helper.make_node(op, ["x"], ["y"], **attributes)]
    if last:
        nodes = [
            helper.make_node("Transpose", ["x"], ["a"], perm=to_logical),
            helper.make_node(op, ["a"], ["b"], **attributes),
            helper.make_node("Transpose", ["b"], ["y"], perm=to_memory),
        ]
    shapes = {"x": input.permute(to_memory).shape, "y": None}
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items())
    graph = helper.make_graph(nodes, case.name, [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)

    def around(run):
        return lambda x: run(x.permute(to_memory).contiguous().numpy()).transpose(to_logical)

    return model.SerializeToString(), around


def onnxruntime(case, input):
    import onnxruntime

    if not (built := _onnx_model(case, input)):
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Its threads spin while it runs, but must not take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(built[0], options, ["CPUExecutionProvider"])
    return built[1](lambda array: session.run(None, {"x": array})[0])


def openvino(case, input):
    import openvino

    if not (built := _onnx_model(case, input)):
        return None
    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(built[0]), "CPU", config).create_infer_request()
    return built[1](lambda array: request.infer(array, share_inputs=True, share_outputs=True)[0])


def _same_size_filter(case, input):
    pool = case.pool
    sliding = pool.stride == (1, 1) and pool.padding[::2] == tuple(n // 2 for n in pool.size)
    return sliding and input.is_contiguous() and not input.requires_grad and not input.is_cuda


def scipy(case, input):
    from scipy import ndimage

    if not _same_size_filter(case, input):
        return None
    size = (1, 1, *case.pool.size)
    if case.pool.extreme:
        return lambda x: ndimage.maximum_filter(x.numpy(), size, mode="nearest")
    return lambda x: ndimage.uniform_filter(x.numpy(), size, mode="constant")


def opencv(case, input):
    import cv2
    import numpy

    if not _same_size_filter(case, input):
        return None
    cv2.setNumThreads(torch.get_num_threads())
    size = case.pool.size

    def run(x):
        output = numpy.empty(x.shape, numpy.float32)
        for plane, into in zip(
            x.flatten(0, 1).numpy(), output.reshape(-1, *x.shape[2:]), strict=True
        ):
            if case.pool.extreme:
                cv2.dilate(plane, numpy.ones(size, numpy.uint8), into)
            else:
                cv2.blur(plane, size[::-1], into, borderType=cv2.BORDER_CONSTANT)
        return output

    return run
