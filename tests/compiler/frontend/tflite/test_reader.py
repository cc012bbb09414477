"""Files as people have them: stored in other ways, with free shapes, cut short or corrupt."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from tflite_cases import CASES, conv, dense
from tflite_writer import Net, run

from bitline.compiler.frontend.tflite import read_tflite, source_values
from bitline.compiler.frontend.tflite.model import load
from bitline.compiler.frontend.tflite.registry import OPERATORS, operator_table
from bitline.compiler.graph.evaluate import evaluate
from bitline.errors import BitlineError


def output(graph, net):
    (y,) = evaluate(graph, {name: x[None] for name, x in net.sample.items()}).values()
    return y[0]


def with_free_size():
    net = Net()
    y = conv(net, net.input(1, 1, 1, 3), 4, stride=(2, 2))
    net.graph.tensors[0].shapeSignature = [-1, -1, -1, 3]
    return net.to_bytes(y)


def test_free_axes_come_from_shapes_or_samples(read):
    content = with_free_size()
    assert read(content, {"t0": (1, 8, 6, 3)}).outputs[0].node.shape == (1, 4, 3, 4)
    assert read(content, {}, {"x": np.zeros((5, 4, 10, 3))}).outputs[0].node.shape == (1, 2, 5, 4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r"give --shape t0=1,\?,\?,3"),
        ({"t00": (1, 8, 8, 3)}, "did you mean 't0'"),
        ({"t0": (8, 8, 3)}, "cannot take the shape"),
        ({"t0": (1, 8, 8, 5)}, "do not suit 5 channels"),
    ],
)
def test_a_wrong_shape_is_explained(read, shapes, message):
    with pytest.raises(BitlineError, match=message):
        read(with_free_size(), shapes)


def test_all_unknown_operators_are_named(read):
    net = Net()
    x, y, z = net.input(4), net.tensor([4], "float32"), net.tensor([4], "float32")
    net.append("edgetpu-custom-op", [x], [y])
    net.append("UNIQUE", [y], [z])
    with pytest.raises(BitlineError, match="cannot read: UNIQUE, edgetpu-custom-op"):
        read(net.to_bytes(z))


def test_a_shape_that_depends_on_the_data_is_refused(read):
    net = Net()
    y = net.op("TILE", net.input(4), net.indices(1, 3, 1))
    with pytest.raises(BitlineError, match="TILE 't2': input 1 depends on the data"):
        read(net.to_bytes(y))


def test_sparse_weights_are_filled_in(read):
    """Blocks of 1 x 2, of which the first row has its second and the last row both."""
    net, rows = Net(), np.float32([[0, 0, 1, 2], [0, 0, 0, 0], [3, 4, 5, 6]])
    x, stored = net.input(1, 4), net.tensor([3, 4], "float32", data=rows[rows != 0])
    ends, columns = (schema.Int32VectorT(v) for v in ([0, 1, 1, 3], [1, 0, 1]))
    listed = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR, 0, 1, ends, 1, columns)
    levels = [
        schema.DimensionMetadataT(denseSize=3),
        listed,
        schema.DimensionMetadataT(denseSize=2),
    ]
    net.graph.tensors[stored].sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    y = net.op("FULLY_CONNECTED", x, net.op("DENSIFY", stored), -1)
    np.testing.assert_allclose(output(read(net.to_bytes(y)), net), net.sample["t0"] @ rows.T, 1e-6)


def test_four_bit_weights_are_unpacked(read):
    net = Net()
    x, w, y = net.input(1, 3), net.tensor([1, 3], "int4", ([0.5], [0])), net.tensor([], "float32")
    net.graph.tensors[w].buffer = len(net.model.buffers)
    net.model.buffers.append(schema.BufferT([0x97, 0x0F]))
    net.append("FULLY_CONNECTED", [x, w], [y])
    wanted = net.sample["t0"] @ np.float32([[7], [-7], [-1]]) / 2
    np.testing.assert_allclose(output(read(net.to_bytes(y)), net), wanted, 1e-6)


@pytest.mark.parametrize(("code", "padding", "size"), [(1, 0, (8, 6)), (2, 1, (9, 7))])
def test_mediapipes_transposed_convolution_is_the_builtin_one(read, code, padding, size):
    net = Net()
    x, w = net.input(1, 4, 3, 2), net.weights(5, 3, 3, 2)
    bias, y = net.bias(x, w, 5), net.tensor([], "float32")
    options = {"strideH": 2, "strideW": 2, "padding": padding}
    builtin = net.op("TRANSPOSE_CONV", net.ints([1, *size, 5]), w, x, bias, **options)
    (wanted,) = run(net.to_bytes(builtin), net.sample).values()
    net.append("Convolution2DTransposeBias", [x, w, bias], [y], np.int32([code, 2, 2]).tobytes())
    np.testing.assert_allclose(output(read(net.to_bytes(y)), net), wanted, atol=1e-5)


def test_source_values_are_real_and_have_a_sample_axis(tmp_path):
    net = Net()
    hidden = dense(net, net.input(1, 3), 4)
    (path := tmp_path / "model.tflite").write_bytes(net.to_bytes(net.op("ABS", hidden)))
    x = np.float32([[[1, 2, 3]], [[0, 0, 0]]])
    weights, bias = (tensor.data for tensor in load(path).tensors[1:3])
    (seen,) = source_values(path, {"t0": x}, [f"t{hidden}"]).values()
    np.testing.assert_allclose(seen, x @ weights.T + bias, atol=1e-6)


def test_a_missing_or_foreign_file_is_explained(read, tmp_path):
    with pytest.raises(BitlineError, match="no such file"):
        read_tflite(tmp_path / "absent.tflite", {})
    with pytest.raises(BitlineError, match="not a TFLite model"):
        read(b"\x08\x07\x12\x07pytorch")


def test_a_cut_file_is_refused(read):
    content = CASES["classifier-int8"]()[0]
    for length in range(0, len(content) - 16, 97):
        with pytest.raises(BitlineError, match=r"cut short|not a TFLite model"):
            read(content[:length])


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[4] / "docs" / "tflite.md").read_text()
    assert all(f"`{kind}`" in manual for kind in OPERATORS)
    assert operator_table() in manual
