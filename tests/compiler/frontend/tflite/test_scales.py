"""Scales, types and signatures that LiteRT does not take at face value."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_edits import agrees, blockwise, opened, signature, with_signatures
from tflite_writer import packed, run

import bitline
from bitline.compiler.frontend.tflite import source_values
from bitline.data.loading import load_samples
from bitline.errors import BitlineError
from bitline.explore.verify import verify

MOVES = (
    *("broadcast_to", "depth_to_space", "gather", "gather_nd", "logic"),
    *("max_pool_2d", "maximum", "minimum", "pad", "reshape", "resize_nearest_neighbor_plain_12"),
    *("reverse_v2", "slice", "space_to_depth", "split", "split_v", "squeeze", "strided_slice"),
    *("tile", "topk_v2", "transpose"),
)


def tensor(model, index):
    return model.subgraphs[0].tensors[index]


@pytest.mark.parametrize("block_size", [32, 64])
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_blockwise_scales(read, tmp_path, kind, block_size):
    model, sample = blockwise(kind, block_size)
    wanted = run(packed(model), sample, OpResolverType.AUTO)
    assert agrees(read(packed(model)), sample, wanted)
    theirs = source_values(tmp_path / "model.tflite", {"t0": sample["t0"][None]}, ["t3"])
    np.testing.assert_allclose(theirs["t3"][0], wanted["t3"], atol=0.1)


def test_blockwise_scales_elsewhere_are_refused(read):
    model, _ = blockwise()
    model.operatorCodes[0] = schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.BATCH_MATMUL)
    with pytest.raises(BitlineError, match="'t2' has blockwise scales"):
        read(packed(model))


@pytest.mark.parametrize("name", ["dense", "conv", "embedding", "lstm"])
def test_hybrid_weights_typed_uint8_are_signed(read, name):
    model, sample = opened(f"{name}-hybrid")
    for x in model.subgraphs[0].tensors:
        if x.type == schema.TensorType.INT8:
            x.type = schema.TensorType.UINT8
            x.quantization.scale, x.quantization.zeroPoint = x.quantization.scale[:1], [0]
    assert agrees(read(packed(model)), sample, run(packed(model), sample))


@pytest.mark.parametrize(
    ("name", "index", "changes", "message"),
    [
        ("conv-int8", 1, {"zeroPoint": [5] * 6}, "'t1' have a zero_point"),
        ("dense-hybrid", 1, {"zeroPoint": [5]}, "'t1' have a zero_point"),
        ("dense-hybrid", 1, {"scale": None}, "'t1' are int8, and have no scale"),
        (
            "conv-hybrid",
            1,
            {"scale": [0.1] * 4, "zeroPoint": [0] * 4, "quantizedDimension": 3},
            "axis 3",
        ),
        ("matmul_weights-int8", 0, {"scale": [0.1] * 5, "zeroPoint": [0] * 5}, "axis 0"),
        ("mul-int8", 1, {"scale": None}, "'t1' has none"),
    ],
)
def test_scales_that_the_kernel_would_not_follow_are_refused(read, name, index, changes, message):
    model, _ = opened(name)
    vars(tensor(model, index).quantization).update(changes)
    with pytest.raises(BitlineError, match=message):
        read(packed(model))


@pytest.mark.parametrize(
    "name", [*(f"{x}-int8" for x in MOVES), "pad-uint8", "concatenation-int16"]
)
def test_a_move_copies_integers_to_another_scale(read, name):
    model, sample = opened(name)
    grid = tensor(model, model.subgraphs[0].outputs[0]).quantization
    grid.scale, grid.zeroPoint = grid.scale * 1.5, grid.zeroPoint // 2
    assert agrees(read(packed(model)), sample, run(packed(model), sample))


def test_the_chip_copies_integers_to_another_scale(tmp_path):
    model, sample = opened("max_pool_2d-int8")
    tensor(model, 1).quantization.scale *= 1.5
    (path := tmp_path / "model.tflite").write_bytes(packed(model))
    got = bitline.compile(path, "npu-micro").run(sample)
    np.testing.assert_array_equal(got["t1"], run(packed(model), sample)["t1"])


def test_options_of_another_operator_count_for_nothing(read):
    model, sample = opened("add-float32")
    (op,) = model.subgraphs[0].operators
    op.builtinOptionsType, op.builtinOptions = (
        schema.BuiltinOptions.MulOptions,
        schema.MulOptionsT(1),
    )
    assert agrees(read(packed(model)), sample, run(packed(model), sample))


def test_a_state_that_is_also_an_output_is_refused(read):
    model, _ = opened("lstm-float32")
    model.subgraphs[0].outputs = [*model.subgraphs[0].outputs, 1]
    with pytest.raises(BitlineError, match="'t1' is a variable"):
        read(packed(model))


@pytest.mark.parametrize(
    "signatures",
    [
        [signature("predict", 1, outputs=[2, 1])],
        [signature("train"), signature("serving_default", 1)],
        [signature("serving_default"), signature("other", 1)],
    ],
)
def test_the_signature_chooses_the_subgraph_and_its_outputs(read, tmp_path, signatures):
    content, sample = with_signatures(*signatures)
    chosen = max(signatures, key=lambda each: each.signatureKey == "serving_default")
    runner = Interpreter(model_content=content).get_signature_runner(chosen.signatureKey)
    results = runner(in0=sample["t0"])
    wanted = {f"t{y.tensorIndex}": results[y.name] for y in chosen.outputs}
    assert agrees(read(content), sample, wanted, 1e-5)
    theirs = source_values(tmp_path / "model.tflite", {"t0": sample["t0"][None]}, wanted)
    for name, y in wanted.items():
        np.testing.assert_allclose(theirs[name][0], y, rtol=1e-5)


@pytest.mark.parametrize(
    ("signatures", "message"),
    [
        ([signature("encode"), signature("decode", 1)], "signatures 'encode', 'decode'"),
        ([signature("tail", 1, inputs=[1], outputs=[2])], "'tail' feeds a tensor that is no input"),
    ],
)
def test_signatures_that_name_no_one_program_are_refused(read, signatures, message):
    with pytest.raises(BitlineError, match=message):
        read(with_signatures(*signatures)[0])


def test_blockwise_weights_on_the_chip(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(packed(blockwise()[0]))
    calib, x = np.random.default_rng(1).standard_normal((2, 32, 1, 64), np.float32)
    program = bitline.compile(path, "npu-edge", calib=calib)
    got, (samples, _) = program.run(x)["t3"], load_samples(program._binary.inputs, x, 4)
    assert all(check.ok for check in verify(program._chip, program._debug, path, samples))
    wanted = np.stack([run(path.read_bytes(), {"t0": one}, OpResolverType.AUTO)["t3"] for one in x])
    assert np.linalg.norm(got - wanted) <= 0.05 * np.linalg.norm(wanted - wanted.mean())
