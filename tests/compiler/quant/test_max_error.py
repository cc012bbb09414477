"""The outputs' error is measured, and precision is raised until it is within the bound."""

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from hazard_networks import apply, check_hazard_network, in_float, layer, output_error
from networks import Network, small_cnn

import bitline
from bitline.compiler.quant.error import reference_for
from bitline.errors import DoesNotFit

CHIPS = ["npu-edge", "npu-micro"]
SCALES = np.float32([1e5, 50, 1, 0.01, 1e3, 1, 5, 0.1])


def measured(program, model, x):
    (got,) = program.run(x, ideal=True).values()
    return output_error(got, in_float(model, x))


def standardised(net):
    """Features in unlike units, which the model itself brings to one scale."""
    return net.op("Div", [net.input, net.constant(SCALES)], (1, 8)), net.samples(48) * SCALES


def logarithm(net):
    return net.op("Log", [net.input], (1, 8)), np.exp(3 * net.samples(48))


def unit_length(net):
    y = net.dense(net.input, 32)
    length = net.op("ReduceL2", [y], (1, 1), axes=[1])
    gains = np.exp(1.5 * net.random.standard_normal((48, 1, 1), np.float32))
    return net.op("Div", [y, length], y[1]), net.samples(48) * gains


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("front", [standardised, logarithm, unit_length])
def test_a_front_end_that_bytes_would_ruin_is_widened(front, chip):
    net = Network((1, 8))
    features, x = front(net)
    model = net.model(net.dense(features, 4))
    program = bitline.compile(model, chip, calib=x)
    assert measured(program, model, x) < 0.1
    assert program.profile().host_ops == []


def log_mel(count, seed):
    """A front end for speech, and frames of tones in noise whose loudness spans 60 dB."""
    net, length, bins = Network((1, 128)), 128, 64
    phases = 2 * np.pi * np.outer(np.arange(length), np.arange(bins)) / length
    bases = (np.float32(np.hanning(length)[:, None] * wave(phases)) for wave in (np.cos, np.sin))
    parts = [net.op("MatMul", [net.input, net.constant(basis)], (1, bins)) for basis in bases]
    power = apply(net, "Add", *(apply(net, "Mul", part, part) for part in parts))
    bands = np.float32(np.maximum(0, 1 - np.abs(np.arange(bins)[:, None] / 4 - np.arange(16))))
    mel = net.op("MatMul", [power, net.constant(bands)], (1, 16))
    model = net.model(net.dense(apply(net, "Log", apply(net, "Add", mel, 1e-6)), 8))
    random = np.random.default_rng(seed)
    tones = np.sin(random.uniform(0, 3, (count, 1, 1)) * np.arange(length))
    loudness = 10 ** random.uniform(-3, 0, (count, 1, 1))
    return model, np.float32(loudness * (tones + 0.02 * random.standard_normal(tones.shape)))


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize("chip", [*CHIPS, "rram-mesh", "flash-tiny"])
def test_an_audio_front_end_is_right_on_the_chip_for_new_sounds_and_silence(chip):
    model, calib = log_mel(64, seed=0)
    program = bitline.compile(model, chip, calib=calib)
    sounds = np.concatenate([log_mel(32, seed=1)[1], np.zeros_like(calib[:1])])
    # The powers span more decades than 32 bits do, and a margin alone is no reason for the host.
    assert measured(program, model, sounds) < (0.05 if program._binary.chip.vector.floats else 0.1)
    assert program.profile().host_ops == []
    assert_binary_equals_graph(program, sounds, orders=["random"], limit=3)


@pytest.mark.filterwarnings("ignore:the data for")
@pytest.mark.parametrize("chip", CHIPS)
def test_an_audio_front_end_that_met_one_level_is_right_30_decibels_down(chip):
    model, _ = log_mel(1, seed=0)
    noise = np.random.default_rng(0).standard_normal((64, 1, 128), np.float32) / 5
    program = bitline.compile(model, chip, calib=noise[:48])
    assert measured(program, model, noise[48:] / 32) < 0.05


@pytest.mark.parametrize("chip", CHIPS)
def test_a_tighter_bound_is_met_and_costs_cycles(chip):
    model, x = small_cnn()
    cycles = []
    for bound in (np.inf, 0.008, 0.001):
        program = bitline.compile(model, chip, calib=x, max_error=bound)
        error = measured(program, model, x[:, None])
        assert error <= bound
        assert program._debug.info.output_error == pytest.approx(error, abs=1e-5)
        assert_binary_equals_graph(program, x, orders=["random"], limit=2)
        cycles.append(program.profile().cycles)
    assert cycles[0] < cycles[1] < cycles[2]


def test_the_host_takes_over_only_what_32_bits_cannot_hold():
    net = Network((1, 8))
    spread = apply(net, "Exp", apply(net, "Mul", layer(net, net.input, 8), 12))
    model = net.model(layer(net, apply(net, "Log", layer(net, spread, 8, 1, False, True)), 4))
    x = net.samples(32)
    program = bitline.compile(model, "npu-micro", calib=x)
    assert measured(program, model, x) < 0.15
    figures = program.profile()
    assert all("--max-error" in op.reason for op in figures.host_ops)
    assert (figures.macs_on_chip, figures.macs) == (8 * 8 + 8 * 4, 2 * 8 * 8 + 8 * 4)
    assert_binary_equals_graph(program, x, limit=3)
    assert bitline.compile(model, "npu-edge", calib=x).profile().host_ops == []


def test_a_plan_from_a_widened_program_makes_it_again(tmp_path):
    model, x = small_cnn()
    program = bitline.compile(model, "npu-edge", calib=x, max_error=0.002)
    (tmp_path / "plan.json").write_text(str(program._debug.plan))
    again = bitline.compile(
        model, "npu-edge", calib=x, max_error=0.002, plan=tmp_path / "plan.json"
    )
    assert again._binary.code == program._binary.code
    assert again._debug.info.output_error == program._debug.info.output_error


def test_a_pinned_layer_that_keeps_the_error_high_is_named_as_the_cause():
    net = Network((1, 8))
    features, x = standardised(net)
    model, layers = net.model(net.dense(features, 4)), {features[0]: {"precision": "int8"}}
    with pytest.warns(bitline.BitlineWarning, match="off by .* that --layers sets"):
        bitline.compile(model, "npu-edge", calib=x, layers=layers)
    with pytest.raises(bitline.BitlineError, match=r"beyond --max-error 0\.1"):
        bitline.compile(model, "npu-edge", calib=x, layers=layers, max_error=0.1)


def test_a_precision_that_does_not_fit_is_refused_with_advice_that_works():
    net = Network((1, 128))
    model, x = net.model(net.dense(net.input, 128)), net.samples(16)
    chip = bitline.load_chip("npu-micro", {"memory.global.size": 24_000})
    with pytest.raises(DoesNotFit, match="With --max-error inf it fits"):
        bitline.compile(model, chip, calib=x, max_error=0.001)
    assert measured(bitline.compile(model, chip, calib=x, max_error=np.inf), model, x) < 0.05


@pytest.mark.parametrize("bound", [0, -1, "5%", np.nan, True])
def test_a_bound_must_be_a_positive_number(bound):
    with pytest.raises(bitline.BitlineError, match="takes a fraction"):
        bitline.compile(small_cnn()[0], "npu-edge", max_error=bound)


def test_the_error_leaves_out_masks_and_counts_wrong_classes_alike():
    scores, masked = np.float32([[1, -1, -3e38], [-1, 1, -np.inf]]), np.float32([[0, 0, -9]] * 2)
    assert reference_for({"y": scores}).error({"y": masked}) == 1
    assert reference_for({"y": scores}).error({"y": masked * np.nan}) == np.inf
    classes = np.array([[0], [0], [1], [1]])
    assert reference_for({"y": classes}).error({"y": np.array([[0], [0], [1], [99]])}) == 0.25


@pytest.mark.long_cases(keep_every=17)
@pytest.mark.filterwarnings("ignore:the data for")
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", [*range(60), 289])  # the float model of the last overflows
def test_random_hazards_stay_finite_and_within_the_bound(seed, chip):
    """benchmarks/hazards.py runs 500 seeds."""
    check_hazard_network(seed, chip)
