"""Ways to change a TFLite model, and a comparison of the result with LiteRT's."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite_cases import CASES
from tflite_writer import Net, packed, unpacked

from bitline.compiler.graph.evaluate import evaluate


def opened(name):
    """A case as objects to change, and a sample for it."""
    content, sample = CASES[name]()
    return unpacked(content), sample


def agrees(graph, sample, wanted, tolerance=0.02):
    """Says if the outputs are within a step of LiteRT's, or a fraction of the largest if floats."""
    if any(x.name not in sample for x in graph.inputs):
        return False
    inputs = {
        x.name: (x.grid.dequantize(sample[x.name]) if x.grid else sample[x.name])[None]
        for x in graph.inputs
    }
    got = evaluate(graph, inputs)
    if got.keys() != wanted.keys():
        return False
    for port in graph.outputs:
        y = port.grid.quantize(got[port.name][0]) if port.grid else got[port.name][0]
        theirs = wanted[port.name].astype(float)
        limit = 1 if port.grid else tolerance * np.abs(theirs).max(initial=0)
        if y.shape != theirs.shape or np.abs(y - theirs).max(initial=0) > limit:
            return False
    return True


def blockwise(kind="FULLY_CONNECTED", block_size=32):
    """A layer whose int4 weights, tensor 2, have their scales in tensor 1."""
    net = Net()
    x = net.input(1, 64) if kind == "FULLY_CONNECTED" else net.indices(0, 4, 3)
    sizes = net.random.uniform(0.02, 0.2, (4, 64 // block_size))
    scales, w = net.tensor(sizes.shape, "float16", data=sizes), net.tensor([4, 64], "int4")
    weights = net.graph.tensors[w]
    weights.buffer = len(net.model.buffers)
    net.model.buffers.append(schema.BufferT(net.random.integers(0, 256, 128).astype(np.uint8)))
    weights.quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales, -1, block_size),
    )
    y = net.tensor([], "float32")
    net.append(kind, [x, w, -1] if kind == "FULLY_CONNECTED" else [x, w], [y])
    return unpacked(net.to_bytes(y)), net.sample


def signature(key, subgraph=0, inputs=(0,), outputs=(1,)):
    def named(prefix, indices):
        return [schema.TensorMapT(f"{prefix}{place}", i) for place, i in enumerate(indices)]

    return schema.SignatureDefT(named("in", inputs), named("out", outputs), key, subgraph)


def with_signatures(*signatures):
    """A model whose first subgraph gives -x, and whose second gives |x| and its square root."""
    net = Net()
    model = unpacked(net.to_bytes(net.op("NEG", net.input(1, 8))))
    second = Net()
    size = second.op("ABS", second.input(1, 8))
    other = unpacked(second.to_bytes(size, second.op("SQRT", size)))
    for op in other.subgraphs[0].operators:
        op.opcodeIndex += len(model.operatorCodes)
    model.operatorCodes += other.operatorCodes
    model.subgraphs += other.subgraphs
    model.signatureDefs = list(signatures)
    return packed(model), net.sample
