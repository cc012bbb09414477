"""timm's convolutional networks, written as ONNX from their weights alone.

A checkpoint says how wide each layer is, how many blocks there are and which of them have gates.
A recipe adds what it does not say: strides and activations.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bitline._base.types import Array
from bitline.errors import BitlineError

_OPSET, _IR_VERSION = 17, 8
_INPUT, _OUTPUT = "input", "logits"
_ONE_OPERATOR = {"relu": "Relu", "hardswish": "HardSwish", "sigmoid": "Sigmoid"}


class _Writer:
    """This gathers a graph's nodes. Each method takes tensors' names, and returns its result's."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = weights
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.channels = {_INPUT: 3}

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.weights

    def blocks(self, prefix: str) -> list[int]:
        """Return the numbers that follow a prefix in the names of the weights."""
        rests = (name.removeprefix(prefix) for name in self.weights if name.startswith(prefix))
        return sorted({int(rest.partition(".")[0]) for rest in rests})

    def stored(self, name: str) -> str:
        if name not in self.weights:
            raise BitlineError(f"the model's weights lack '{name}'")
        self.constants[name] = np.asarray(self.weights[name], np.float32)
        return name

    def number(self, value: float) -> str:
        self.constants[str(value)] = np.array(value, np.float32)
        return str(value)

    def node(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        self.channels[name] = self.channels[inputs[0]]
        return name

    def convolve(self, x: str, layer: str, stride: int = 1) -> str:
        kernel = self.stored(f"{layer}.weight")
        bias = [self.stored(f"{layer}.bias")] if f"{layer}.bias" in self.weights else []
        outputs, inputs, side, _ = self.weights[kernel].shape
        window = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        self.node("Conv", layer, x, kernel, *bias, group=self.channels[x] // inputs, **window)
        self.channels[layer] = outputs
        return layer

    def normalize(self, x: str, layer: str) -> str:
        parts = "weight", "bias", "running_mean", "running_var"
        statistics = (self.stored(f"{layer}.{part}") for part in parts)
        return self.node("BatchNormalization", layer, x, *statistics)

    def activate(self, x: str, function: str) -> str:
        name = f"{x}.{function}"
        match function:
            case "relu6":
                return self.node("Clip", name, x, self.number(0), self.number(6))
            case "silu":
                return self.node("Mul", name, x, self.activate(x, "sigmoid"))
            case "hardsigmoid":  # PyTorch's slope is not ONNX's default
                return self.node("HardSigmoid", name, x, alpha=1 / 6)
        return self.node(_ONE_OPERATOR[function], name, x)

    def classify(self, pooled: str, layer: str) -> None:
        features = self.node("Flatten", "flatten", pooled)
        weight, bias = self.stored(f"{layer}.weight"), self.stored(f"{layer}.bias")
        self.nodes.append(
            helper.make_node("Gemm", [features, weight, bias], [_OUTPUT], layer, transB=1)
        )
        self.channels[_OUTPUT] = len(self.weights[bias])


def _residual_block(net: _Writer, x: str, block: str, stride: int) -> str:
    """Add two convolutions, or a bottleneck of three, whose middle one then has the stride."""
    strides = (1, stride, 1) if net.has(f"{block}.conv3") else (stride, 1)
    y = x
    for number, step in enumerate(strides, 1):
        y = net.normalize(net.convolve(y, f"{block}.conv{number}", step), f"{block}.bn{number}")
        if number < len(strides):
            y = net.activate(y, "relu")
    if net.has(f"{block}.downsample.0"):
        x = net.normalize(net.convolve(x, f"{block}.downsample.0", stride), f"{block}.downsample.1")
    return net.activate(net.node("Add", f"{block}.add", y, x), "relu")


def _resnet(net: _Writer, strides: Sequence[int]) -> None:
    x = net.activate(net.normalize(net.convolve(_INPUT, "conv1", 2), "bn1"), "relu")
    x = net.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, stride in enumerate(strides, 1):
        for number in net.blocks(f"layer{stage}."):
            x = _residual_block(net, x, f"layer{stage}.{number}", 1 if number else stride)
    net.classify(net.node("GlobalAveragePool", "pool", x), "fc")


def _gated(net: _Writer, x: str, block: str, functions: Sequence[str]) -> str:
    """Add a block's squeeze and excitation, if it has one."""
    if not net.has(f"{block}.se.conv_reduce"):
        return x
    squeezing, gating = functions
    y = net.node("GlobalAveragePool", f"{block}.se.pool", x)
    y = net.activate(net.convolve(y, f"{block}.se.conv_reduce"), squeezing)
    y = net.activate(net.convolve(y, f"{block}.se.conv_expand"), gating)
    return net.node("Mul", f"{block}.se", x, y)


def _inverted_block(
    net: _Writer, x: str, block: str, stride: int, activation: str, gate: Sequence[str]
) -> str:
    norms = iter(f"{block}.bn{number}" for number in (1, 2, 3))

    def layer(y: str, name: str, step: int = 1) -> str:
        return net.normalize(net.convolve(y, f"{block}.{name}", step), next(norms))

    if net.has(f"{block}.conv"):
        return net.activate(layer(x, "conv"), activation)
    expands = net.has(f"{block}.conv_pwl")
    y = net.activate(layer(x, "conv_pw"), activation) if expands else x
    y = net.activate(layer(y, "conv_dw", stride), activation)
    y = layer(_gated(net, y, block, gate), "conv_pwl" if expands else "conv_pw")
    keeps_shape = stride == 1 and net.channels[y] == net.channels[x]
    return net.node("Add", f"{block}.add", y, x) if keeps_shape else y


def _inverted_residuals(
    net: _Writer,
    strides: Sequence[int],
    activation: str,
    relu_stages: int = 0,
    gate: Sequence[str] = (),
) -> None:
    """Add a MobileNet or an EfficientNet. Its first `relu_stages` use ReLU."""
    x = net.activate(net.normalize(net.convolve(_INPUT, "conv_stem", 2), "bn1"), activation)
    for stage, stride in enumerate(strides):
        function = "relu" if stage < relu_stages else activation
        for number in net.blocks(f"blocks.{stage}."):
            block = f"blocks.{stage}.{number}"
            x = _inverted_block(net, x, block, 1 if number else stride, function, gate)
    if net.has("bn2"):
        x = net.activate(net.normalize(net.convolve(x, "conv_head"), "bn2"), activation)
        x = net.node("GlobalAveragePool", "pool", x)
    else:  # MobileNetV3 pools first
        x = net.node("GlobalAveragePool", "pool", x)
        x = net.activate(net.convolve(x, "conv_head"), activation)
    net.classify(x, "classifier")


_FAMILIES: dict[str, Callable[..., None]] = {
    "resnet": _resnet,
    "inverted residuals": _inverted_residuals,
}


def classifier(weights: Mapping[str, Array], side: int, family: str, **settings: Any) -> ModelProto:
    """Return the network that takes one square RGB image, and gives a score for each class."""
    net = _Writer(weights)
    _FAMILIES[family](net, **settings)
    # A batch norm's count of its training steps is the one tensor that plays no part.
    unused = {x for x in weights if not x.endswith("num_batches_tracked")} - net.constants.keys()
    if unused:
        raise BitlineError(
            f"the model's weights hold '{min(unused)}', which its recipe does not use"
        )
    graph = helper.make_graph(
        net.nodes,
        family,
        [helper.make_tensor_value_info(_INPUT, TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info(_OUTPUT, TensorProto.FLOAT, [1, net.channels[_OUTPUT]])],
        [numpy_helper.from_array(x, name) for name, x in net.constants.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
