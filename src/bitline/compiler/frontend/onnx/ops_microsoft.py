"""Operators that ONNX Runtime's quantizer and optimiser write into models."""

from dataclasses import replace

from bitline.compiler.frontend import compose_activations as act
from bitline.compiler.frontend.compose import channels_first, channels_last
from bitline.compiler.frontend.onnx.ops_elementwise import TUNED
from bitline.compiler.frontend.onnx.ops_quantized import (
    dequantized,
    integer_bias,
    quantized_output,
    real_input,
)
from bitline.compiler.frontend.onnx.registry import Call, Made, OnHost, reads
from bitline.compiler.frontend.onnx.values import Tensor
from bitline.compiler.graph.nodes import Node


def _named(*kinds: str) -> list[str]:
    return [f"com.microsoft.{kind}" for kind in kinds]


@reads(*_named("QLinearAdd", "QLinearMul"))
def quantized_pair(c: Call) -> Tensor:
    y = c.like(c.kind.removeprefix("QLinear"), real_input(c, 0), real_input(c, 3))
    return quantized_output(c, y, 6)


@reads(*_named("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"))
def quantized_function(c: Call) -> Tensor:
    c = replace(c, opset=c.attribute("opset", 13))
    return quantized_output(c, c.like(c.kind.removeprefix("QLinear"), real_input(c, 0)), 3)


@reads(*_named("QLinearAveragePool", "QLinearGlobalAveragePool"))
def quantized_pool(c: Call) -> Tensor:
    x, last = real_input(c, 0), c.attribute("channels_last", 0)
    y = c.like(c.kind.removeprefix("QLinear"), channels_first(c.b, x) if last else x)
    return quantized_output(c, channels_last(c.b, y) if last else y, 3)


@reads(*_named("QLinearConcat"))
def quantized_concat(c: Call) -> Tensor:
    firsts = range(2, len(c.values), 3)
    parts = [quantized_output(c, real_input(c, first), 0, like=2) for first in firsts]
    axis = c.axis(c.attribute("axis"), len(parts[0].node.shape))
    if not all(part.grid for part in parts):
        return Tensor(c.b.concat([part.stored() for part in parts], axis), parts[0].dtype)
    return replace(parts[0], node=c.b.concat([part.node for part in parts], axis))


@reads(*_named("QLinearWhere"))
def quantized_choice(c: Call) -> Tensor:
    y = c.b.apply("select", c.x, real_input(c, 1), real_input(c, 4))
    return quantized_output(c, y, 7, like=1)


@reads(*_named("QGemm"))
def quantized_gemm(c: Call) -> Made:
    weights = real_input(c, 3, 0 if c.attribute("transB", 0) else 1)
    bias, alpha = integer_bias(c, 6, (1, 4)), c.attribute("alpha", 1.0)
    y = c.like("Gemm", real_input(c, 0), weights, bias, beta=alpha)
    return quantized_output(c, y, 7) if c.has(7) else y


@reads(*_named("DynamicQuantizeMatMul"))
def hybrid_product(c: Call) -> Node:
    """Multiply by integer weights. The compiler fixes the input's grid; ONNX Runtime does not."""
    y = c.b.matmul(c.x, real_input(c, 1, -1))
    return c.b.apply("add", y, c.input(4)) if c.has(4) else y


@reads(*_named("MatMulIntegerToFloat"))
def scaled_product(c: Call) -> Node:
    a, b = (dequantized(c, c.tensor(i), c.input(i + 2), c.optional(i + 4), i - 2) for i in range(2))
    y = c.b.matmul(a, b)
    return c.b.apply("add", y, c.input(6)) if c.has(6) else y


def _activated(c: Call, y: Node, settings: dict[str, float]) -> Node:
    kind = c.attribute("activation", "")
    if kind not in ("", "Relu", "Clip", "Sigmoid", "Tanh", "Softplus", "Softsign", *TUNED):
        raise OnHost(f"it has the fused activation {kind}")
    return replace(c, attributes=settings).like(kind, y) if kind else y


@reads(*_named("FusedConv"), floats=True)
def fused_conv(c: Call) -> Node:
    y = c.like("Conv", c.x, c.input(1), c.optional(2))
    y = c.b.apply("add", y, c.input(3)) if c.has(3) else y
    kind = c.attribute("activation", "")
    names = TUNED[kind][1] if kind in TUNED else ("min", "max")
    return _activated(c, y, dict(zip(names, c.attribute("activation_params", []))))


@reads(*_named("FusedGemm"), floats=True)
def fused_gemm(c: Call) -> Node:
    given = [name for name in c.attributes if name.startswith("activation_")]
    settings = {name.removeprefix("activation_"): c.attribute(name) for name in given}
    return _activated(c, c.like("Gemm", c.x, c.input(1), c.optional(2)), settings)


@reads(*_named("Gelu", "BiasGelu", "FastGelu", "QuickGelu"), floats=True)
def gelu(c: Call) -> Node:
    x = c.b.apply("add", c.x, c.input(1)) if c.has(1) else c.x
    if c.kind == "QuickGelu":
        return c.b.map(lambda v: act.swish(v, c.attribute("alpha", 1.702)), x)
    return c.b.map(lambda v: act.gelu(v, c.kind == "FastGelu"), x)
