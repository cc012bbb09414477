"""`--max-error` counts an analog chip's errors, and is met by the cheapest remedies."""

import warnings

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from remembering import TIED, cell, normal

import bitline
from bitline.compiler.driver.noisy import Exam
from bitline.compiler.quant.error import reference_for
from bitline.errors import BitlineWarning

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(128, 96))
WEIGHTS = RANDOM.normal(size=(96, 24))
NOISY = {"mesh": [2, 2], "matrix.device.programming_sigma": 0.1}


def float_error(program, x, wanted, seeds=range(10, 14)):
    """On chips that the compiler has not measured."""
    reference = reference_for({"y": wanted})
    runs = (program.run(x, seed=seed, age="1d") for seed in seeds)
    return np.mean([reference.error({"y": y}) for run in runs for y in run.values()])


def test_the_default_keeps_a_model_working_and_inf_asks_for_speed_alone(product):
    fast, usual = (product(WEIGHTS, X, "pcm-64", NOISY, max_error=x) for x in ("inf", None))
    new = RANDOM.normal(size=X.shape).clip(X.min(), X.max())
    errors = [float_error(program, new, new @ WEIGHTS) for program in (fast, usual)]
    assert errors[1] < 0.15 < errors[0]
    for program, measured in zip((fast, usual), errors):
        assert program._debug.info.output_error == pytest.approx(measured, rel=0.2, abs=0.01)
    assert "without that, the chip's errors left" in usual._debug.info.notes[-1]
    assert usual.profile().arrays_used
    assert np.array_equal(*(program.run(new, ideal=True)["y"] for program in (fast, usual)))


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("goal", ["latency", "throughput", "energy", "memory", "accuracy"])
def test_each_goal_is_met_within_the_bound(cnn, goal):
    model, x = cnn
    chip = bitline.load_chip("pcm-64", NOISY)
    program = bitline.compile(model, chip, calib=x, goal=goal, max_error=0.08)
    assert program._debug.info.output_error <= 0.08
    assert_binary_equals_graph(program, x, limit=2)


def test_a_smaller_bound_takes_more_copies_and_no_more_than_it_needs(product):
    copies = []
    for bound in 0.25, 0.15, 0.08:
        program = product(WEIGHTS, X, "pcm-64", NOISY, max_error=bound, disable=["digital"])
        assert bound / 2 < program._debug.info.output_error <= bound
        copies.append(program._debug.info.analog[0].copies)
    assert copies == sorted(set(copies))


def test_a_layer_that_no_copies_can_mend_goes_to_the_vector_unit(product):
    keys = {"mesh": [1, 1], "matrix.adc.bits": 2}
    program = product(WEIGHTS, X, "pcm-64", keys, max_error=None)
    assert program._debug.info.analog[0].digital and not program.profile().arrays_used
    assert float_error(program, X, X @ WEIGHTS) < 0.02


@pytest.mark.parametrize(
    ("keys", "source"),
    [({"matrix.adc.bits": 2}, "converters"), ({"matrix.device.read_sigma": 3}, "read noise")],
)
def test_a_miss_names_the_layer_and_the_source(product, keys, source):
    keys = {"mesh": [1, 1], **keys}
    with pytest.warns(BitlineWarning, match=f"most arises in 'dense', from {source}, and a switch"):
        program = product(WEIGHTS, X, "pcm-64", keys, max_error=0.05, disable=["digital"])
    fast = product(WEIGHTS, X, "pcm-64", keys)
    assert 0.05 < program._debug.info.output_error <= 1.1 * fast._debug.info.output_error


def test_a_layer_is_digital_on_request(product):
    program = product(WEIGHTS, X, "flash-tiny", layers={"dense": {"digital": True}})
    assert np.array_equal(
        program.run(X)["y"], product(WEIGHTS, X, "flash-tiny").run(X, ideal=True)["y"]
    )


def wide_program(product, **options):
    """Most inputs are faint, so they need 16 bits."""
    x = X * np.geomspace(1, 1e-2, len(X))[:, None]
    return product(WEIGHTS, x, "flash-tiny", layers={"dense": {"precision": "int16"}}, **options), x


def test_each_byte_of_a_wide_input_has_an_estimate_near_its_error(product):
    program, x = wide_program(product, max_error=9)
    labels = (x @ WEIGHTS).argmax(axis=1)
    measured = program.evaluate({"x": x, "y": labels}, age="1d", trials=3, explain=True).layers
    estimates = {layer.name: layer.error_after for layer in program._debug.info.analog}
    assert estimates["dense/pass0"] > 5 * estimates["dense"]
    for layer in measured:
        assert 1 / 1.5 < estimates[layer.name] / layer.output_error < 1.5


def reported_over_measured(frames, **chips):
    """For each pass of a model with state."""
    model, x, chip = cell(24, 32), normal(frames, 1, 24), bitline.load_chip("pcm-64", NOISY)
    given = {"states": TIED, "max_error": 9, "disable": ["replicate", "digital"]}
    program = bitline.compile(model, chip, calib=x, **given)
    layers = program.evaluate(x, model=model, age="1d", explain=True, **chips).layers
    measured = {layer.name: layer.output_error for layer in layers}
    return np.array([y.error_after / measured[y.name] for y in program._debug.info.analog])


def test_a_state_counts_only_as_far_as_it_shows_in_later_outputs():
    ratios = reported_over_measured(31, trials=4, seed=3)  # too few frames to correct the estimate
    assert ratios.min() > 1 / 1.5 and ratios.max() < 1.5


def test_with_state_each_layer_is_run_alone_on_the_first_chip():
    assert reported_over_measured(64) == pytest.approx(1, rel=0.01)


def test_a_large_model_meets_its_bound_in_few_tries(product, monkeypatch):
    monkeypatch.setattr(Exam, "is_dear", True)
    program = product(WEIGHTS, X, "pcm-64", NOISY, max_error=0.1, disable=["digital"])
    assert 0.05 < program._debug.info.output_error <= 0.1


def test_the_high_byte_alone_may_leave_the_arrays(product):
    program, x = wide_program(product, max_error=0.0045)
    digital = {layer.name: layer.digital for layer in program._debug.info.analog}
    assert digital == {"dense/pass0": True, "dense": False}
    assert_binary_equals_graph(program, x.astype(np.float32), limit=2)


def test_a_plan_holds_the_remedies(cnn, tmp_path):
    model, x = cnn
    chip = bitline.load_chip("pcm-64", NOISY)
    layers = {"conv0": {"high-bit": True}}
    with warnings.catch_warnings(action="ignore", category=BitlineWarning):
        first = bitline.compile(model, chip, calib=x, max_error=0.1, layers=layers)
        (tmp_path / "plan.json").write_text(str(first._debug.plan))
        again = bitline.compile(model, chip, calib=x, max_error=0.1, plan=tmp_path / "plan.json")
    assert any(layer.digital for layer in first._debug.info.analog)
    assert again._binary == first._binary


@pytest.mark.long
@pytest.mark.parametrize("chip", ["flash-tiny", "pcm-64"])
def test_silero_hears_speech_by_default(workloads, chip):
    """On one chip; benchmarks/remedies.py takes five, and `rram-mesh` too."""
    model, speech = workloads / "models/wild/silero_vad_16k.onnx", workloads / "data/speech"
    options = {"shapes": {"input": (1, 576)}, "hop": 512, "states": {"state": "stateN"}}
    program = bitline.compile(model, chip, calib=speech / "calib.wav", **options)
    result = program.evaluate(speech / "test.wav", model=model, age="1d")
    assert result.score >= 365 / 375
