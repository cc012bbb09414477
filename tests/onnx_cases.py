"""Small ONNX models, each with one sample of its inputs.

`CASES` maps a name to a function that gives the model and the arrays. Those in `ON_HOST` need the
host, and all others run on the chip alone. ONNX Runtime can run every one.
"""

from functools import partial
from itertools import product

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

CASES = {}
ON_HOST = set()


class Net:
    """`net.Relu(x)` adds a node. Values are names, None is left out, and the rest are constants."""

    def __init__(self, opset=18, prefix=""):
        self.opset, self.prefix = opset, prefix
        self.random = np.random.default_rng(len(prefix))
        self.nodes, self.inputs, self.weights, self.feed = [], [], [], {}

    def normal(self, *shape, scale=0.3):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def positive(self, *shape):
        return self.random.uniform(0.5, 1.5, shape).astype(np.float32)

    def bytes(self, *shape, dtype=np.int8):
        return self.random.integers(np.iinfo(dtype).min + 1, np.iinfo(dtype).max, shape, dtype)

    def input(self, *shape, value=None, declared=None, name=None):
        value = self.normal(*shape, scale=1.0) if value is None else np.asarray(value)
        name = name or f"{self.prefix}input{len(self.inputs)}"
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, declared or value.shape))
        self.feed[name] = value
        return name

    def constant(self, value):
        data = np.asarray(value)
        if data.dtype == np.float64 and not isinstance(value, np.ndarray):
            data = data.astype(np.float32)
        self.weights.append(numpy_helper.from_array(data, f"{self.prefix}w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, kind, *args, outputs=1, domain="", **attributes):
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in args]
        name = f"{self.prefix}{kind}{len(self.nodes)}"
        results = [f"{name}:{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def __getattr__(self, kind):
        return partial(self.node, kind)

    def conv(self, x, inputs, outputs, size=3, **attributes):
        weights = self.normal(outputs, inputs, size, size, scale=1 / (size * inputs**0.5))
        pads = {} if "auto_pad" in attributes else {"pads": [size // 2] * 4}
        return self.Conv(x, weights, self.normal(outputs), **pads | attributes)

    def requantized(self, x, scale, zero):
        return self.DequantizeLinear(self.QuantizeLinear(x, scale, zero), scale, zero)

    def graph(self, *outputs):
        ports = [ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, "net", self.inputs, ports, self.weights)

    def model(self, *outputs):
        imports = [helper.make_opsetid("", self.opset)]
        imports += [helper.make_opsetid(x, 1) for x in {node.domain for node in self.nodes} - {""}]
        return helper.make_model(self.graph(*outputs), opset_imports=imports, ir_version=10)


def case(opset=18, host=False, **variants):
    """Registers a function of a Net, once for each mix of the values of its other parameters."""

    def register(function):
        def build(**chosen):
            net = Net(opset)
            outputs = function(net, **chosen)
            return net.model(*([outputs] if isinstance(outputs, str) else outputs)), net.feed

        for values in product(*variants.values()):
            name = "-".join([function.__name__, *map(str, values)])
            CASES[name] = partial(build, **dict(zip(variants, values)))
            ON_HOST.update([name] if host else [])
        return function

    return register


# Convolutions and products


@case()
def residual_block(n):
    x = n.Relu(n.conv(n.input(1, 3, 9, 9), 3, 8))
    statistics = n.positive(8), n.normal(8), n.normal(8), n.positive(8)
    y = n.Clip(n.Add(x, n.BatchNormalization(n.conv(x, 8, 8), *statistics)), 0.0, 6.0)
    y = n.Flatten(n.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2]))
    return n.Softmax(n.Gemm(y, n.normal(5, 128, scale=0.05), n.normal(5), transB=1))


@case()
def grouped_dilated_conv(n):
    x, weights = n.input(1, 6, 11, 9), n.normal(4, 3, 3, 2)
    return n.Conv(x, weights, group=2, dilations=[2, 1], strides=[1, 2], pads=[2, 0, 1, 1])


@case(rank=(1, 3))
def conv_of_rank(n, rank):
    return n.Conv(n.input(1, 3, *[7] * rank), n.normal(4, 3, *[3] * rank), strides=[2] * rank)


@case(mode=("SAME_UPPER", "SAME_LOWER"))
def uneven_same_padding(n, mode):
    y = n.conv(n.input(1, 2, 8, 7), 2, 4, size=4, strides=[1, 2], auto_pad=mode)
    return n.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], auto_pad=mode)


@case(stride=(1, 2, 3), group=(1, 2))
def transposed_conv(n, stride, group):
    x, weights, extra = n.input(1, 4, 5, 4), n.normal(4, 3, 3, 4), [stride - 1, 0]
    y = n.ConvTranspose(
        x, weights, group=group, strides=[stride] * 2, pads=[1, 0, 2, 1], output_padding=extra
    )
    statistics = (n.positive(3 * group) for _ in range(4))
    return n.Relu(n.BatchNormalization(y, *statistics))


@case(mode=("SAME_UPPER", "SAME_LOWER"))
def transposed_conv_1d(n, mode):
    return n.ConvTranspose(
        n.input(1, 3, 6), n.normal(3, 2, 5), n.normal(2), strides=[2], auto_pad=mode
    )


@case()
def free_height_and_width(n):
    x = n.input(1, 3, 10, 6, declared=["batch", 3, "height", "width"])
    y = n.conv(x, 3, 4, strides=[2, 2])
    sizes = n.Concat(n.Shape(y, end=2), n.Shape(x, start=2), axis=0)
    return n.Resize(y, None, None, sizes, mode="linear")


@case()
def zero_weights(n):
    y = n.Conv(n.input(1, 3, 6, 6), np.zeros((4, 3, 3, 3), np.float32), n.normal(4))
    return n.conv(y, 4, 2)


@case()
def zero_activations(n):
    y = n.Conv(n.input(1, 3, 6, 6), n.normal(4, 3, 3, 3), np.full(4, -100, np.float32))
    return n.conv(n.Relu(y), 4, 2)


@case()
def half_precision_weights(n):
    y = n.Conv(
        n.Cast(n.input(1, 3, 6, 6), to=TensorProto.FLOAT16), np.float16(n.normal(4, 3, 3, 3))
    )
    return n.Cast(n.Relu(y), to=TensorProto.FLOAT)


@case()
def attention(n):
    x = n.input(1, 6, 8)
    q, k, v = (n.Reshape(n.MatMul(x, n.normal(8, 8)), [1, 6, 2, 4]) for _ in range(3))
    scores = n.MatMul(n.Transpose(q, perm=[0, 2, 1, 3]), n.Transpose(k, perm=[0, 2, 3, 1]))
    y = n.Einsum(n.Softmax(n.Div(scores, 2.0)), v, equation="bhqk,bkhd->bqhd")
    return n.Add(x, n.Reshape(y, [1, -1, 8]))


# Pools and normalisations


@case(ceil=(0, 1), padding=(0, 1))
def average_pool(n, ceil, padding):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 0]}
    return n.AveragePool(n.input(1, 3, 8, 7), ceil_mode=ceil, count_include_pad=padding, **window)


@case()
def max_pool_ceil(n):
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    return n.MaxPool(n.input(1, 3, 5, 6), ceil_mode=1, **window)


@case()
def pool_longer_than_its_input(n):
    return n.AveragePool(n.input(1, 3, 6, 6), kernel_shape=[7, 7], strides=[7, 7])


@case(axis=(0, 1, 2, -1))
def layer_norm(n, axis):
    shape = (2, 3, 4, 5)
    return n.LayerNormalization(
        n.input(*shape), n.positive(*shape[axis:]), n.normal(*shape[axis:]), axis=axis
    )


@case(opset=21)
def instance_and_group_norm(n):
    y = n.InstanceNormalization(n.conv(n.input(1, 3, 6, 6), 3, 6), n.positive(6), n.normal(6))
    y = n.GroupNormalization(n.conv(y, 6, 6), n.positive(6), n.normal(6), num_groups=2)
    return n.conv(y, 6, 2)


@case()
def group_norm_as_pytorch_writes_it(n):
    x = n.conv(n.input(1, 3, 6, 5), 3, 6)
    y = n.InstanceNormalization(n.Reshape(x, [0, 2, -1]), [1.0, 1.0], [0.0, 0.0])
    y = n.Add(n.Mul(n.Reshape(y, n.Shape(x)), n.positive(6, 1, 1)), n.normal(6, 1, 1))
    return n.conv(n.Relu(y), 6, 2)


@case(opset=11)
def layer_norm_in_steps(n):
    x = n.MatMul(n.input(1, 5, 8), n.normal(8, 8))
    x = n.Sub(x, n.ReduceMean(x, axes=[-1]))
    spread = n.Sqrt(n.Add(n.ReduceMean(n.Pow(x, 2.0), axes=[-1]), 1e-5))
    return n.MatMul(n.Div(x, spread), n.normal(8, 4))


@case(opset=11)
def softmax_over_trailing_axes(n):
    return n.Softmax(n.input(2, 3, 4), axis=1)


@case()
def squeeze_and_excite(n):
    x = n.HardSwish(n.conv(n.input(1, 3, 6, 6), 3, 8))
    gate = n.HardSigmoid(n.conv(n.ReduceMean(x, [2, 3]), 8, 8, size=1))
    y = n.PRelu(n.conv(n.Mul(x, gate), 8, 4), n.normal(4, 1, 1))
    return n.Mul(y, n.Sigmoid(y)), n.ReduceL2(y, [1], keepdims=0)


# Moves


@case(opset=11)
def squeeze_axes_attribute(n):
    return n.Relu(n.Unsqueeze(n.Squeeze(n.input(1, 3, 1, 4, 1), axes=[-1, 2]), axes=[3, 0]))


@case(opset=13)
def squeeze_axes_input(n):
    return n.Relu(n.Unsqueeze(n.Squeeze(n.input(1, 3, 1, 4, 1), [-1, 2]), [3, 0]))


@case(rounding=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
def resize_nearest_half_pixel(n, rounding):
    return n.Resize(n.input(1, 2, 6, 4), None, [1, 1, 0.5, 2.5], nearest_mode=rounding)


@case(opset=11, mode=("nearest", "linear", "cubic"))
def resize_by_sizes_with_empty_scales(n, mode):
    empty = np.zeros(0, np.float32)
    return n.Resize(n.input(1, 2, 5, 4), empty, empty, [1, 2, 8, 3], mode=mode)


@case(places=("align_corners", "asymmetric", "pytorch_half_pixel"))
def resize_linear(n, places):
    x, how = n.conv(n.input(1, 2, 5, 4), 2, 3), {"coordinate_transformation_mode": places}
    return n.conv(n.Resize(x, None, [1, 1, 2.0, 1.7], mode="linear", **how), 3, 2)


@case(opset=7, mode=("nearest", "linear"))
def upsample(n, mode):
    x = n.conv(n.input(1, 2, 4, 3), 2, 3)
    return n.conv(n.Upsample(x, scales=[1.0, 1.0, 2.0, 3.0], mode=mode), 3, 2)


@case(opset=19, mode=("constant", "reflect", "edge", "wrap"))
def pad(n, mode):
    y = n.Pad(n.conv(n.input(1, 2, 6, 5), 2, 3), [0, 0, 2, 1, 0, 0, 0, 3], 0.5, mode=mode)
    return n.conv(y, 3, 2)


@case()
def slice_and_split(n):
    x = n.Slice(n.conv(n.input(1, 2, 7, 6), 2, 7), [-1, 1], [-(2**63), 2**62], [2, 3], [-2, 2])
    x = n.Slice(x, [-1], [2**63 - 1], [3], [-1])
    first, second, third = n.Split(x, axis=1, num_outputs=3, outputs=3)
    return n.Concat(third, n.Add(first, second), axis=1)


@case(mode=("DCR", "CRD"))
def depth_to_space(n, mode):
    y = n.DepthToSpace(n.conv(n.input(1, 2, 4, 3), 2, 8), blocksize=2, mode=mode)
    return n.conv(n.SpaceToDepth(n.conv(y, 2, 2), blocksize=2), 8, 2)


@case()
def channel_shuffle(n):
    y = n.Reshape(n.conv(n.input(1, 2, 4, 5), 2, 6), [0, 2, 3, 4, 5])
    return n.conv(n.Reshape(n.Transpose(y, perm=[0, 2, 1, 3, 4]), [1, -1, 4, 5]), 6, 2)


@case()
def embedding(n):
    rows = n.Gather(n.normal(20, 8, scale=1.0), n.input(value=[[3, 19, 0, -2, 7]]))
    return n.MatMul(rows, n.normal(8, 4))


@case()
def assignment_to_a_slice(n):
    x = n.input(1, 4, 3)
    return n.ScatterND(x, [[0, 1], [0, 3]], n.Sigmoid(n.Gather(n.Squeeze(x, [0]), [1, 3])))


# Recurrent layers and control flow

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _recurrent(n, kind, directions, *rest, **attributes):
    width, x = 5 * _GATES[kind], n.input(4, 2, 3)
    weights = (n.normal(directions, width, inputs) for inputs in (3, 5))
    count, bias = 2 + (kind == "LSTM"), n.normal(directions, 2 * width)
    return n.node(kind, x, *weights, bias, *rest, hidden_size=5, outputs=count, **attributes)


@case(kind=_GATES, direction=("forward", "reverse", "bidirectional"))
def recurrent(n, kind, direction):
    count = 1 + (direction == "bidirectional")
    return _recurrent(n, kind, count, None, n.input(count, 2, 5), direction=direction)


@case()
def gru_reset_after_product(n):
    return _recurrent(n, "GRU", 1, linear_before_reset=1)


@case()
def lstm_with_every_option(n):
    rest = np.int32([4, 2]), n.normal(2, 2, 5), n.normal(2, 2, 5, scale=2), n.normal(2, 15)
    functions = {"activations": ["HardSigmoid", "Tanh", "Softsign"] * 2}
    functions |= {"activation_alpha": [0.3, 0.25], "activation_beta": [0.4, 0.5]}
    return _recurrent(n, "LSTM", 2, *rest, direction="bidirectional", clip=0.7, **functions)


def branches(n, flag, x):
    """Two products of `x`, which is [1, 4]."""
    bodies = {}
    for name in ("then_branch", "else_branch"):
        inner = Net(prefix=name + "_" * len(bodies))
        bodies[name] = inner.graph(inner.MatMul(x, inner.normal(4, 3)))
    return n.If(flag, **bodies)


@case()
def branch_on_a_shape(n):
    x = n.input(1, 4, declared=["batch", 4])
    return branches(n, n.Equal(n.Gather(n.Shape(x), 0), 1), x)


@case()
def branch_on_a_sample_rate(n):
    return branches(n, n.Equal(n.input(value=16000, name="rate"), 8000), n.input(1, 4))


@case()
def branch_on_the_data(n):
    x = n.input(1, 4)
    return branches(n, n.Greater(n.ReduceSum(x), 0.0), x)


@case()
def counted_loop(n):
    body, weights = Net(prefix="body"), n.constant(n.normal(4, 4))
    _, going, state = body.input(value=0), body.input(value=True), body.input(1, 4)
    state = body.Tanh(body.MatMul(state, weights))
    graph = body.graph(body.Identity(going), state, body.Neg(state))
    return n.Loop(3, True, n.input(1, 4), body=graph, outputs=2)


@case()
def sequence_of_tensors(n):
    parts = n.SplitToSequence(n.input(2, 7), 3, axis=1)
    parts = n.SequenceInsert(n.SequenceErase(parts, 0), n.Relu(n.SequenceAt(parts, 0)))
    return n.ConcatFromSequence(parts, axis=1)


# Quantized models


@case(ends=("float", "bytes"))
def qdq_conv(n, ends):
    if ends == "float":
        x = n.requantized(n.input(1, 3, 6, 6), 0.03, np.uint8(120))
    else:
        x = n.DequantizeLinear(
            n.input(value=n.bytes(1, 3, 6, 6, dtype=np.uint8)), 0.03, np.uint8(120)
        )
    scales = n.positive(4) / 400
    weights = n.DequantizeLinear(n.bytes(4, 3, 3, 3), scales, np.zeros(4, np.int8), axis=0)
    bias = n.DequantizeLinear(np.int32([900, -2000, 0, 77]), scales * np.float32(0.03), axis=0)
    y = n.QuantizeLinear(n.Relu(n.Conv(x, weights, bias, pads=[1] * 4)), 0.02, np.int8(-128))
    return n.DequantizeLinear(y, 0.02, np.int8(-128)) if ends == "float" else y


@case()
def qlinear_conv_1d(n):
    x = n.QuantizeLinear(n.input(1, 3, 12), 0.03, np.uint8(128)), 0.03, np.uint8(128)
    weights = n.bytes(4, 3, 3, dtype=np.uint8), 0.004, np.uint8(131)
    y = n.QLinearConv(
        *x, *weights, 0.025, np.uint8(110), np.int32([500, -90, 0, 2000]), pads=[1, 2]
    )
    return n.DequantizeLinear(n.MaxPool(y, kernel_shape=[2], strides=[2]), 0.025, np.uint8(110))


@case()
def dynamically_quantized_product(n):
    x, scale, zero = n.DynamicQuantizeLinear(n.input(2, 16), outputs=3)
    y = n.MatMulInteger(x, n.bytes(16, 4, dtype=np.uint8), zero, np.uint8(128))
    return n.Mul(n.Cast(y, to=TensorProto.FLOAT), n.Mul(scale, 0.01))


# ONNX Runtime's own operators


@case()
def fused_transformer_layers(n):
    own = partial(n.node, domain="com.microsoft")
    x = n.SimplifiedLayerNormalization(n.input(3, 2, 4), n.positive(4))
    x = own("BiasGelu", own("FastGelu", x, n.normal(4)), n.normal(4))
    y = own("QuickGelu", own("Gelu", x), alpha=1.5)
    return own("FusedMatMul", x, y, alpha=0.5, transB=1, transBatchA=1, transBatchB=1)


@case()
def quantized_choice_and_softmax(n):
    own, grid = partial(n.node, domain="com.microsoft"), (0.03, np.uint8(128))
    x = n.input(2, 6)
    q, other = own("QuantizeLinear", x, *grid), n.QuantizeLinear(n.Neg(x), 0.05, np.uint8(100))
    q = own("QLinearWhere", n.Less(x, 0.5), q, *grid, other, 0.05, np.uint8(100), *grid)
    q = own("QLinearSoftmax", q, *grid, 1 / 256, np.uint8(0), axis=1, opset=13)
    return own("DequantizeLinear", q, 1 / 256, np.uint8(0))


@case()
def products_with_integer_weights(n):
    own, weights = partial(n.node, domain="com.microsoft"), n.bytes(4, 3, dtype=np.uint8)
    x = n.input(value=np.float32([[0, 255, 17, 90]]) / 64)  # on the grid that it will be given
    scales, zero, bias = n.positive(3) / 200, np.uint8(128), n.normal(3)
    q = n.QuantizeLinear(x, 0.02, np.uint8(5))
    return (
        own("DynamicQuantizeMatMul", x, weights, scales, zero, bias),
        own("MatMulIntegerToFloat", q, weights, 0.02, scales, np.uint8(5), zero, bias),
    )


# The host


@case(host=True)
def top_k_between_layers(n):
    values, _ = n.TopK(n.MatMul(n.input(1, 6), n.normal(6, 9)), [4], outputs=2)
    return n.MatMul(values, n.normal(4, 2))


@case(host=True)
def top_k_of_a_computed_count(n):
    x = n.input(value=np.float32([2, -1, 0.7, 3, -2, 1.5]))
    count = n.ReduceSum(n.Cast(n.Greater(x, 0.0), to=TensorProto.INT64))
    return n.TopK(x, count, outputs=2)


@case(host=True)
def non_max_suppression(n):
    corners = np.float32([[0, 0, 1, 1], [0, 0.1, 1, 1.1], [0, 2, 1, 3], [2, 2, 3, 3]])
    boxes, scores = n.input(value=corners[None]), n.input(value=np.float32([[[2, 3, 1, -3]]]))
    kept = n.NonMaxSuppression(n.Mul(boxes, 8.0), n.Sigmoid(scores), [3], [0.5], [0.3])
    return n.Gather(n.Squeeze(boxes, [0]), n.Gather(kept, 2, axis=1)), kept
