"""A program and its firmware give away none of the calibration samples."""

import re

import numpy as np
import pytest
from decoders import decoder, tokens
from networks import Network
from numpy.lib.stride_tricks import sliding_window_view

import bitline
from bitline.cli.main import main

LENGTH = 128
# Chance gives correlations that deviate by 0.09 at this length, and a stored sample adds over 0.5.
MARGIN = 0.2
PATTERN = np.random.default_rng(0).normal(size=LENGTH)  # which all samples share


def draw(count, seed):
    noise = np.random.default_rng(seed).normal(size=(count, LENGTH))
    return (4 + PATTERN / 2 + noise).clip(0).astype(np.float32)


def unit_rows(rows):
    rows = rows - rows.mean(axis=1, keepdims=True)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def likeness(vectors, samples):
    """The strongest correlation of any vector with any sample."""
    return np.abs(unit_rows(vectors) @ unit_rows(samples).T).max()


def stretches(data):
    """Yield every run of numbers that the bytes could hold, whatever its type and its place."""
    for dtype in map(np.dtype, ("int8", "int16", "int32", "float32")):
        for first in range(dtype.itemsize):
            count = (len(data) - first) // dtype.itemsize
            numbers = np.frombuffer(data, dtype, count, first)
            numbers = np.where(np.isfinite(numbers), numbers, 0).astype(np.float64)
            yield sliding_window_view(numbers, LENGTH)


def assert_hidden(data, samples):
    unseen = draw(len(samples), seed=2)
    found = [(likeness(runs, samples), likeness(runs, unseen)) for runs in stretches(data)]
    with_samples, with_unseen = np.max(found, axis=0)
    assert with_samples < with_unseen + MARGIN


def copying_model():
    """Each column copies one input, so a figure that is kept for each column is a sample too."""
    net = Network((1, LENGTH))
    identity = net.constant(np.eye(LENGTH, dtype=np.float32))
    hidden = net.op("MatMul", [net.input, identity], (1, LENGTH))
    return net.model(net.dense(net.op("Relu", [hidden], hidden[1]), 4))


def small_chip(name):
    return bitline.load_chip(name, {"matrix.rows": LENGTH, "matrix.cols": 2 * LENGTH})


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize("chip", ["pcm-64", "flash-tiny"])
@pytest.mark.parametrize(("count", "repeats"), [(1, 1), (2, 1), (1, 40), (32, 1), (96, 1)])
def test_no_part_of_the_file_is_like_a_sample(chip, count, repeats):
    samples = draw(count, seed=1)
    calib = samples.repeat(repeats, axis=0)
    program = bitline.compile(copying_model(), small_chip(chip), calib=calib)
    assert all(settings.probes for settings in program._binary.settings)
    assert_hidden(program._data, samples)


def test_no_part_of_the_firmware_is_like_a_sample(tmp_path):
    samples, path = draw(40, seed=1), tmp_path / "model.blp"
    program = bitline.compile(copying_model(), small_chip("flash-tiny"), calib=samples)
    program.save(path)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(path), "--to", "c", "-o", str(tmp_path / "model.c")])
    lines = re.findall(r"^\s*((?:\d+,)+)$", (tmp_path / "model.c").read_text(), re.MULTILINE)
    image = bytes(map(int, "".join(lines).split(",")[:-1]))
    assert program._binary.settings[0].probes in image
    assert_hidden(image, samples)


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize("count", [1, 32])
def test_no_part_of_the_file_is_like_a_place_in_an_image(count):
    places = draw(count * 16, seed=1)
    net, images = Network((1, LENGTH, 4, 4)), places.reshape(count, 4, 4, LENGTH)
    model = net.model(net.conv(net.input, 4, kernel=(1, 1)))
    calib = images.transpose(0, 3, 1, 2)
    program = bitline.compile(model, small_chip("pcm-64"), calib=calib, disable=["multi-point"])
    assert_hidden(program._data, places)


def test_the_mean_of_the_probes_does_not_show_one_unusual_sample():
    samples = draw(40, seed=1)
    samples[0] = 40 * np.random.default_rng(3).random(LENGTH)
    program = bitline.compile(copying_model(), "flash-tiny", calib=samples, ranges="min-max")
    probes = program._binary.settings[0].probe_vectors(LENGTH, "int8")
    assert likeness(probes.mean(axis=0, keepdims=True), samples[:1]) < MARGIN


@pytest.mark.parametrize("count", [1, 8, 96])
def test_the_autoencoder_s_probes_are_as_like_unseen_sounds_as_its_own(workloads, count):
    calib, unseen = (
        np.load(workloads / f"data/toycar/{part}.npz")["x"][:count] for part in ("calib", "test")
    )
    model = workloads / "models/mlperf_tiny/autoencoder_toycar_float.onnx"
    program = bitline.compile(
        model, "flash-tiny", calib=calib, max_error="inf", disable=["digital"]
    )
    probes = program._binary.settings[0].probe_vectors(calib.shape[1], "int8").astype(float)
    # Many sounds share a spectrum, which the probes may have too. Few leave only chance.
    margin = 0.01 if count == 96 else 0.05
    for vectors in probes, probes.mean(axis=0, keepdims=True):
        assert likeness(vectors, calib) < likeness(vectors, unseen) + margin


@pytest.mark.long
def test_a_language_model_s_probes_are_no_tokens_and_can_be_left_out(tmp_path):
    model, text = decoder(tmp_path, "gpt2"), tokens(256, seed=1)
    trimmed, bare = (model.compile("pcm-64", calib=text, disable=off) for off in ([], ["trim"]))
    assert bare._binary.settings and not any(x.probes for x in bare._binary.settings)
    ids = tokens(1, 16, seed=2)
    assert model.error(trimmed, ids, age="1d") < 0.7 * model.error(bare, ids, age="1d")

    first_layer, seen = model.module.transformer.h[0].attn.c_attn, []
    first_layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].numpy()))
    for window in text[:40], tokens(40, seed=3):
        model.logits(window[None])
    probes = trimmed._binary.settings[0].probe_vectors(seen[0].shape[1], "int8").astype(float)
    calibrated, unseen = (likeness(probes, x - x.mean(axis=0)) for x in seen)
    assert calibrated < unseen + MARGIN


def test_a_bias_does_not_hold_the_only_sample():
    """Whoever has the float weights could solve a bias that corrects for one sample's errors."""
    net, sample = Network((1, LENGTH)), draw(1, seed=1)
    model = net.model(net.dense(net.input, 2 * LENGTH))
    # Both have the same range, so only a figure for each input could tell them apart.
    graphs = (
        bitline.compile(model, "npu-edge", calib=x)._debug.graph for x in (sample, sample[:, ::-1])
    )
    first, second = (graph.by_name["gemm0/bias"].data for graph in graphs)
    assert np.array_equal(first, second)
