"""`--stream`: a network over a window of time takes only the new frames."""

import numpy as np
import pytest
import soundfile
from checks import assert_binary_equals_graph
from networks import Network
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from remembering import assert_verified, causal, cell, each, error, normal, only

import bitline
from bitline.data.loading import opened
from bitline.errors import BitlineError

SIGNAL = normal(1, 10, 96, 1)


def frames(hop):
    return np.stack(np.split(SIGNAL, SIGNAL.shape[2] // hop, 2))


def windows(hop, length=49):
    """Each whole window that ends with a frame."""
    all_of_them = sliding_window_view(SIGNAL, length, 2).transpose(2, 0, 1, 4, 3)
    return np.ascontiguousarray(all_of_them[-length % hop :: hop])


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize(
    ("chip", "hop", "form"),
    [
        ("npu-micro", 1, {}),
        ("npu-micro", 1, {"head": "mean"}),
        ("npu-micro", 1, {"head": "all"}),
        ("npu-edge", 1, {"padded": True}),
        ("npu-edge", 2, {"stride": 2}),
        ("npu-multi", 4, {"stride": 2, "head": "mean"}),
        ("rram-mesh", 3, {}),
        ("flash-tiny", 1, {"head": "mean"}),
    ],
)
def test_a_streamed_network_gives_its_windows_outputs(chip, hop, form):
    model, whole = causal(**form), windows(hop)
    plain = bitline.compile(model, chip, calib=whole)
    streamed = bitline.compile(model, chip, calib=whole, stream=2, hop=hop if hop > 2 else None)
    assert streamed._binary.inputs[0].shape == (1, 10, hop, 1)
    got = only(streamed.run(frames(hop), ideal=True))[-len(whole) :]
    assert_array_equal(got, only(plain.run(whole, ideal=True)))
    assert error(got, only(each(model, whole))) < 0.04
    assert_binary_equals_graph(streamed, frames(hop), limit=20)


def test_a_frame_takes_a_tenth_of_the_energy():
    model = causal(channels=64)
    plain, streamed = (bitline.compile(model, "npu-micro", stream=axis) for axis in (None, 2))
    assert streamed.profile().energy_uj <= plain.profile().energy_uj / 10


def test_frames_serve_to_calibrate_and_to_verify():
    model = causal(head="mean")
    program = bitline.compile(model, "npu-micro", calib=frames(1), stream=-2)
    assert error(only(program.run(frames(1)))[48:], only(each(model, windows(1)))) < 0.04
    assert_verified(program, model, frames(1))


def test_padding_before_the_first_frame_is_the_models():
    net = Network((1, 10, 49, 1))
    first = net.conv(net.input, 8, (3, 1), pads=[2, 0, 0, 0])
    model = net.model(net.conv(first, 8, (3, 1), dilations=(2, 1), pads=[4, 0, 0, 0]))
    whole = SIGNAL[:, :, :49]
    plain, streamed = (
        bitline.compile(model, "npu-micro", calib=windows(1), stream=axis) for axis in (None, 2)
    )
    got = np.concatenate(only(streamed.run(frames(1)[:49])), 2)
    assert_array_equal(got, only(plain.run(whole)))


def test_rows_that_come_at_different_rates_are_combined_as_in_the_window():
    net = Network((1, 10, 49, 1))
    slow, fast = (net.conv(net.input, 4, (3, 1), (n, 1), pads=[0] * 4) for n in (2, 1))
    newest = net.op("Slice", [fast, *(net.constant([n]) for n in (-24, 99, 2))], slow[1])
    both = net.op("Add", [slow, newest], slow[1])
    model = net.model(net.op("GlobalMaxPool", [both], (1, 4, 1, 1)))
    got = only(bitline.compile(model, "npu-micro", calib=windows(2), stream=2).run(frames(2)))
    assert error(got[-len(windows(2)) :], only(each(model, windows(2)))) < 0.02


def test_windows_are_refused_with_the_reason():
    program = bitline.compile(causal(), "npu-micro", calib=windows(1), stream=2)
    for use in program.run, program.evaluate:
        with pytest.raises(BitlineError, match="--stream 2, so it takes consecutive frames"):
            use(windows(1))


def test_a_streamed_model_hears_no_sound_twice(tmp_path):
    soundfile.write(path := tmp_path / "noise.wav", normal(640) / 8, 8000)
    net = Network((1, 1, 64, 1))
    model = net.model(net.conv(net.input, 4, (16, 1), (8, 1), pads=[0] * 4))
    program = bitline.compile(model, "npu-micro", calib=path, stream=2)
    assert_array_equal(only(program.run(opened(path, hop=8))), only(program.run(path)))
    with pytest.raises(BitlineError, match="8 new samples a frame: compile it again for --hop 4"):
        program.run(opened(path, hop=4))


def _looks_ahead(net):
    return net.conv(net.input, 4, (3, 1))


def _normalizes(net):
    y = net.conv(net.input, 4, (3, 1), pads=[0] * 4)
    return net.conv(net.op("Softmax", [y], y[1], axis=2), 4, (3, 1), pads=[0] * 4)


def _flattens(net):
    return net.dense(net.input, 4)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (_looks_ahead, "'conv0' cannot be streamed, since it looks 1 ahead"),
        (_normalizes, "'softmax1' cannot be streamed, since it normalizes over time"),
        (_flattens, "'flatten0' cannot be streamed, since it splits the axis of time"),
    ],
)
def test_the_layer_that_prevents_it_is_named(layers, message):
    net = Network((1, 10, 49, 1))
    with pytest.raises(BitlineError, match=message):
        bitline.compile(net.model(layers(net)), "npu-micro", stream=2)


def test_wrong_flags_are_refused():
    with pytest.raises(BitlineError, match=r"--stream 3 names no axis of time.*\[1, 10, 49, 1\]"):
        bitline.compile(causal(), "npu-micro", stream=3)
    with pytest.raises(BitlineError, match="multiples of 2"):
        bitline.compile(causal(stride=2), "npu-micro", stream=2, hop=3)
    with pytest.raises(BitlineError, match="keeps its own"):
        bitline.compile(cell(), "npu-micro", stream=1, states={"state": "next"})
