"""Small ONNX networks and chips for tests, made to order or at random."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import bitline


class Network:
    """Builds a graph, and keeps track of shapes. Tensors are (name, shape) pairs."""

    def __init__(self, shape, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.input = [], [], ("x", tuple(shape))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def upto(self, most):
        return int(self.random.integers(1, most + 1))

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name, np.shape(value)

    def normal(self, *shape):
        spread = np.sqrt(np.prod(shape[1:]))
        return self.constant((self.random.standard_normal(shape) / spread).astype(np.float32))

    def op(self, kind, inputs, shape, **attributes):
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(kind, [x[0] for x in inputs], [name], name, **attributes)
        )
        return name, tuple(int(n) for n in shape)

    def conv(
        self, x, channels, kernel=(3, 3), strides=(1, 1), dilations=(1, 1), pads=None, group=1
    ):
        reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
        pads = pads or [(r - 1) // 2 for r in reach] + [r // 2 for r in reach]
        size = [(x[1][2 + i] + pads[i] + pads[2 + i] - reach[i]) // strides[i] + 1 for i in (0, 1)]
        inputs = x, self.normal(channels, x[1][1] // group, *kernel), self.normal(channels)
        shape = x[1][0], channels, *size
        return self.op(
            "Conv", inputs, shape, strides=strides, dilations=dilations, pads=pads, group=group
        )

    def dense(self, x, columns):
        flat = self.op("Flatten", [x], (x[1][0], np.prod(x[1][1:]))) if len(x[1]) > 2 else x
        inputs = flat, self.normal(columns, flat[1][1]), self.normal(columns)
        return self.op("Gemm", inputs, (x[1][0], columns), transB=1)

    def model(self, *outputs):
        x, *ys = (
            helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
            for n, s in (self.input, *outputs)
        )
        graph = helper.make_graph(self.nodes, "network", [x], ys, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)

    def samples(self, count):
        return self.random.standard_normal((count, *self.input[1])).astype(np.float32)


def small_cnn():
    """A model and samples, with a skip connection and a classifier."""
    net = Network((1, 3, 10, 10))
    first = net.conv(net.input, 8)
    first = net.op("Relu", [first], first[1])
    joined = net.op("Add", [net.conv(first, 8), first], first[1])
    return net.model(net.dense(net.conv(joined, 6, strides=(2, 2)), 5)), net.samples(8)[:, 0]


def chain(shape, layers, channels):
    """A network of 3x3 convolutions, and its output."""
    net = Network(shape)
    y = net.input
    for _ in range(layers):
        y = net.conv(y, channels)
    return net, y


def inverted_residuals(side, blocks, channels=24, gated=False):
    """Blocks that expand, filter each channel and project, as in MobileNetV2, and their output."""
    net = Network((1, channels, side, side))
    x, wide = net.input, 6 * channels
    for _ in range(blocks):
        y = net.conv(x, wide, kernel=(1, 1))
        y = net.conv(net.op("Relu", [y], y[1]), wide, group=wide)
        y = net.op("Relu", [y], y[1])
        if gated:
            mean = net.op("GlobalAveragePool", [y], (1, wide, 1, 1))
            gate = net.op("Sigmoid", [net.conv(mean, wide, (1, 1))], mean[1])
            y = net.op("Mul", [y, gate], y[1])
        x = net.op("Add", [net.conv(y, channels, kernel=(1, 1)), x], x[1])
    return net, x


def _conv(net, x):
    channels = x[1][1]
    group = net.pick(1, 1, channels, *(g for g in (2, 3) if channels % g == 0))
    kernel, strides, dilations = (
        [net.pick(*c) for _ in "hw"] for c in ((1, 2, 3, 5), (1, 1, 2, 3), (1, 1, 2))
    )
    pads = [(k - 1) * d // 2 + net.pick(0, 1, 1, 2) for k, d in zip(kernel * 2, dilations * 2)]
    pads[2:] = [max(p, (k - 1) * d - q) for p, q, k, d in zip(pads[2:], pads, kernel, dilations)]
    return net.conv(
        x, group * net.upto(max(1, 20 // group)), kernel, strides, dilations, pads, group
    )


def _activation(net, x):
    return net.op(net.pick("Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSwish"), [x], x[1])


def _pool(net, x):
    kernel, stride = net.pick(2, 3), net.pick(1, 2)
    shape = *x[1][:2], *((n + 2 - kernel) // stride + 1 for n in x[1][2:])
    attributes = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [1] * 4}
    return net.op(net.pick("MaxPool", "AveragePool"), [x], shape, **attributes)


def _residual(net, x):
    y = x
    for _ in range(net.upto(3)):
        y = _activation(net, net.conv(y, x[1][1], net.pick((1, 1), (3, 3), (4, 1))))
    return net.op(net.pick("Add", "Add", "Mul", "Sub"), [y, x], x[1])


def _concat(net, x):
    axis = net.pick(1, 1, 2, 3)
    parts = [net.conv(x, net.upto(6) if axis == 1 else x[1][1]) for _ in range(net.upto(2))] + [x]
    shape = list(x[1])
    shape[axis] = sum(part[1][axis] for part in parts)
    return net.op("Concat", parts, shape, axis=axis)


def _gate(net, x):
    mean = net.op("GlobalAveragePool", [x], (*x[1][:2], 1, 1))
    return net.op("Mul", [x, _activation(net, net.conv(mean, x[1][1], (1, 1)))], x[1])


def _transpose(net, x):
    order = net.pick((0, 1, 3, 2), (0, 2, 1, 3), (0, 3, 2, 1))
    return net.op("Transpose", [x], [x[1][axis] for axis in order], perm=order)


def _slice(net, x):
    axis, step = net.upto(3), net.pick(1, 2, -1)
    start, stop = (net.upto(x[1][axis]) - 1, 99 if step > 0 else -99)
    shape = list(x[1])
    shape[axis] = len(range(shape[axis])[start:stop:step])
    return net.op("Slice", [x, *(net.constant([n]) for n in (start, stop, axis, step))], shape)


def _resize(net, x):
    shape = *x[1][:2], net.upto(14), net.upto(14)
    inputs = x, ("",), ("",), net.constant(shape)
    return net.op("Resize", inputs, shape, mode=net.pick("nearest", "linear"))


def _attend(net, x):
    scores = net.op("MatMul", [x, net.op("Transpose", [x], (), perm=(0, 1, 3, 2))], ())
    return net.op("MatMul", [net.op("Softmax", [scores], ()), x], x[1])


def _reshape(net, x):
    shape = x[1][0], x[1][2], x[1][1], x[1][3]
    return net.op("Reshape", [x, net.constant(shape)], shape)


_LAYERS = (
    _conv, _conv, _conv, _activation, _pool, _residual, _residual, _concat, _gate, _transpose,
    _slice, _resize, _attend, _reshape,
)  # fmt: skip


def random_network(seed, tall=False):
    """A model with odd sizes, strides and branches, and samples for it.

    A `tall` one has many rows, and starts with layers that keep their shape.
    """
    random = np.random.default_rng(seed)
    batch, sizes = random.choice([1, 1, 1, 2]), random.integers(1, (9, 20, 14)).tolist()
    net = Network([1, 1, sizes[1] + 16, sizes[2] + 3] if tall else [int(batch), *sizes], seed)
    tensors = [net.input]
    for _ in range(1 + net.upto(3) if tall else 0):
        tensors.append(net.conv(tensors[-1], 8, net.pick((1, 1), (3, 3), (2, 5))))
    for _ in range(net.upto(6)):
        tensors.append(net.pick(*_LAYERS)(net, tensors[-1]))
    outputs = [net.pick(*tensors[1:])] * net.pick(0, 0, 1)
    if net.pick(False, True):
        tensors.append(net.dense(tensors[-1], net.upto(12)))
    if net.pick(False, False, True):
        tensors.append(net.op("Softmax", [tensors[-1]], tensors[-1][1]))
    return net.model(*dict.fromkeys([*outputs, tensors[-1]])), net.samples(5)


def random_chip(seed):
    """A small chip of any kind, often with tight memories."""
    random = np.random.default_rng([seed, 1])

    def pick(*choices):
        return choices[random.integers(len(choices))]

    keys = {
        "memory.shared.size": pick(600, 1500, 4096, 20_000, 200_000),
        "memory.register.size": pick(256, 1000, 8192),
        "memory.global.read_only": pick(False, False, False, True),
        "memory.global.bytes_per_cycle": pick(1, 8, 20.5),
        "vector.floats": pick(False, True),
        "vector.lanes": pick(1, 6, 32),
        "contexts": pick(1, 2, 8, 8),
        "chips": pick(1, 1, 2),
        "matrix.kind": pick("systolic", "systolic", "analog", "analog", "digital"),
    }
    if keys["memory.global.read_only"]:
        keys["memory.shared.size"] *= 8
    if keys["matrix.kind"] == "systolic":
        keys |= {"mesh": pick([1, 1], [1, 1], [2, 1], [3, 2]), "matrix.weight_slots": pick(1, 2)}
        return bitline.load_chip(
            "npu-edge", keys | {"matrix.rows": pick(3, 8, 32), "matrix.cols": pick(2, 5, 16)}
        )
    keys |= {"mesh": pick([2, 2], [5, 3], [8, 8]), "matrix.arrays": pick(2, 5, 32)}
    keys |= {"matrix.rows": pick(7, 16, 64), "matrix.cols": pick(24, 50, 128)}
    keys |= {"matrix.cell_bits": pick(2, 3, 8), "matrix.differential": pick(False, True)}
    return bitline.load_chip("rram-mesh", keys | {"matrix.write_cycles": pick(0, 3)})


def random_options(seed, chip):
    """Options of `compile`."""
    goal = ("latency", "memory", "throughput", "memory", "energy")[seed % 5]
    strategy = "puma" if chip.matrix.holds_weights and seed % 7 == 0 else "search"
    return {"goal": goal, "strategy": strategy, "enable": ["multi-point"] * (seed % 3 == 0)}
