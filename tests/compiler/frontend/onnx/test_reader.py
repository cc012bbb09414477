"""Files, inputs and the messages for what cannot be read."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_cases import CASES, Net
from onnx_conformance import host_ops, outputs_of

from bitline.compiler.frontend.onnx import read_onnx, source_values
from bitline.compiler.passes import simplify
from bitline.errors import BitlineError


def only_output(model, feed):
    (y,) = outputs_of(simplify(read_onnx(model, {})), feed).values()
    return y


def with_inputs(**declared):
    net = Net()
    return net.model(*(net.Relu(net.input(1, declared=d, name=k)) for k, d in declared.items()))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    content = CASES["residual_block"]()[0].SerializeToString()
    for length in (*range(0, len(content), 97), len(content) - 6, len(content) - 1):
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        with pytest.raises(BitlineError, match=r"cut\.onnx is cut short"):
            read_onnx(tmp_path / "cut.onnx", {})


@pytest.mark.parametrize("name", ["residual_block", "counted_loop", "non_max_suppression"])
def test_a_corrupt_file_is_read_or_refused(tmp_path, name):
    content = np.frombuffer(CASES[name]()[0].SerializeToString(), np.uint8)
    random, refused = np.random.default_rng(0), 0
    for _ in range(100):
        damaged = content.copy()
        damaged[random.integers(min(len(content), 700))] = random.integers(256)
        damaged.tofile(tmp_path / "damaged.onnx")
        try:
            simplify(read_onnx(tmp_path / "damaged.onnx", {}))
        except BitlineError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"PK\x03\x04 an archive", "no ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    if content:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(BitlineError, match=message):
        read_onnx(tmp_path / "model.onnx", {})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: n.Frobnicate(n.input(2)), "unknown operator Frobnicate 'Frobnicate0'"),
        (lambda n: n.Warp(n.input(2), domain="acme"), "unknown operator acme.Warp 'Warp0'"),
        (lambda n: n.conv(n.input(1, 3, 5, 5), 4, 2), "Conv 'Conv0': the weights take 4 channels"),
        (lambda n: n.Reshape(n.input(6), [4, -1]), r"Reshape0': cannot reshape \(6,\)"),
        (lambda n: n.MaxPool(n.input(1, 1, 4)), "attribute 'kernel_shape' is missing"),
        (lambda n: n.Add(n.input(2), "ghost"), "tensor 'ghost', which nothing writes"),
        (lambda n: n.Add(n.input(2), "Add0:0"), "a cycle through node 'Add0'"),
        (lambda n: n.Dropout(n.input(2), 0.5, True), "export the model in evaluation mode"),
        (lambda n: n.SequenceConstruct(n.input(2)), "output 'SequenceConstruct0:0' is a sequence"),
    ],
)
def test_a_faulty_model_gets_a_message_that_names_the_cause(build, message):
    net = Net()
    with pytest.raises(BitlineError, match=message):
        read_onnx(net.model(build(net)), {})


def test_an_opset_from_the_future_is_refused():
    net = Net(opset=onnx.defs.onnx_opset_version() + 1)
    with pytest.raises(BitlineError, match=f"opset {net.opset}"):
        read_onnx(net.model(net.Relu(net.input(2))), {})


def test_unsorted_and_unused_nodes_and_weights_listed_as_inputs():
    model, feed = CASES["residual_block"]()
    expected = only_output(model, feed)
    model.graph.node.reverse()
    model.graph.node.append(helper.make_node("Frobnicate", ["input0"], ["unused"]))
    for x in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(x.name, x.data_type, x.dims))
    np.testing.assert_array_equal(only_output(model, feed), expected)


def test_a_function_of_the_model_gets_its_attributes():
    body = helper.make_node("LeakyRelu", ["a"], ["b"])
    body.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="alpha", type="FLOAT"))
    default = [helper.make_attribute("alpha", 0.5)]
    imports = [helper.make_opsetid("", 18)]
    net = Net()
    y = net.Leak(
        net.Leak(net.input(value=np.float32([-8, 3])), domain="own"), domain="own", alpha=0.25
    )
    model = net.model(y)
    model.functions.append(
        helper.make_function("own", "Leak", "a", "b", [body], imports, [], default)
    )
    assert only_output(model, net.feed).tolist() == [-1, 3]


def test_an_operator_of_constants_runs_at_compile_time():
    net = Net()
    model = net.model(net.Mul(net.input(value=np.float32([1, 2])), net.Det([[3.0, 0], [1, 2]])))
    assert not host_ops(read_onnx(model, {}))
    assert only_output(model, net.feed) == pytest.approx([6, 12])


@pytest.fixture
def external(tmp_path):
    """A model whose weights lie in `weights.bin` beside it."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    model = CASES["residual_block"]()[0]
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data_is_read(external):
    model, feed = CASES["residual_block"]()
    np.testing.assert_array_equal(only_output(external, feed), only_output(model, feed))


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, way):
    moved = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(moved)
    location = {"parent": "../weights.bin", "absolute": str(moved), "link": "link.bin"}[way]
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        next(x for x in tensor.external_data if x.key == "location").value = location
    external.write_bytes(model.SerializeToString())
    with pytest.raises(BitlineError, match="outside the model's folder"):
        read_onnx(external, {})


def test_external_data_that_is_cut_missing_or_not_loaded(external):
    with pytest.raises(BitlineError, match="pass the model's path"):
        read_onnx(onnx.load(external, load_external_data=False), {})
    external.with_name("weights.bin").write_bytes(bytes(100))
    with pytest.raises(BitlineError, match=r"weights\.bin', which cannot be read|is corrupt"):
        read_onnx(external, {})
    external.with_name("weights.bin").unlink()
    with pytest.raises(BitlineError, match=r"weights\.bin', and there is no such file"):
        read_onnx(external, {})


@pytest.mark.parametrize(
    ("declared", "shapes", "samples", "expected"),
    [
        ({"a": ["N", 3]}, {}, {}, [(1, 3)]),
        ({"a": [-1, 3]}, {}, {"x": (9, 3)}, [(1, 3)]),
        ({"a": ["N", 3, "H", "W"]}, {}, {"x": (9, 3, 8, 6)}, [(1, 3, 8, 6)]),
        ({"a": [1, 3, "H", "W"]}, {}, {"a": (9, 1, 3, 8, 6)}, [(1, 3, 8, 6)]),
        ({"a": ["N", 3, "H", "W"]}, {"a": (2, 3, 4, 5)}, {"x": (9, 3, 8, 6)}, [(2, 3, 4, 5)]),
        ({"a": ["N", "T"], "b": ["N", "T"]}, {"a": (2, 7)}, {}, [(2, 7), (2, 7)]),
        ({"a": ["N", "T"], "b": [2, "N", 4]}, {}, {"a": (9, 7)}, [(1, 7), (2, 1, 4)]),
        ({"a": ["time", "batch", 4]}, {}, {"x": (9, 5, 1, 4)}, [(5, 1, 4)]),
    ],
)
def test_free_axes(declared, shapes, samples, expected):
    data = {name: np.zeros(shape) for name, shape in samples.items()}
    graph = read_onnx(with_inputs(**declared), shapes, data)
    assert [port.node.shape for port in graph.inputs] == expected


@pytest.mark.parametrize(
    ("shapes", "samples", "message"),
    [
        ({}, {}, r"--shape image=1,\?,\?,3"),
        ({"imgae": (1, 4, 4, 3)}, {}, "did you mean 'image'"),
        ({"image": (4, 4)}, {}, "cannot take the shape"),
        ({}, {"x": np.zeros((9, 3, 8, 6))}, "the data is channels-first"),
    ],
)
def test_free_axes_that_cannot_be_settled(shapes, samples, message):
    with pytest.raises(BitlineError, match=message):
        read_onnx(with_inputs(image=["N", "H", "W", 3]), shapes, samples)


@pytest.mark.parametrize(("rates", "fixed"), [([8000, 8000], 8000), ([8000, 16000], None)])
def test_an_input_that_steers_is_fixed_if_the_samples_agree(rates, fixed):
    model, feed = CASES["branch_on_a_sample_rate"]()
    graph = read_onnx(model, {}, {"rate": np.array(rates)})
    assert [port.fixed for port in graph.inputs] == [fixed, None]
    for rate in rates:
        feed["rate"] = np.array(rate)
        ((name, y),) = outputs_of(graph, feed).items()
        expected = source_values(model, {k: x[None] for k, x in feed.items()}, [name])
        np.testing.assert_allclose(y, expected[name][0], atol=1e-6)


def test_ports_keep_the_types_of_the_model():
    net = Net()
    x = net.input(value=np.float16([1.5, -2]))
    graph = read_onnx(net.model(net.Abs(x), net.Cast(x, to=TensorProto.DOUBLE)), {})
    ports = graph.inputs + graph.outputs
    assert [port.dtype for port in ports] == ["float16", "float16", "float64"]
    assert {port.node.dtype for port in ports} == {"float32"}
