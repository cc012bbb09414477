import json

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import chain

import bitline
from bitline.compiler.analog.inputs import gather_inputs, guess_inputs
from bitline.compiler.plan import work

SWITCHES = "amplify", "replicate", "high-bit", "multi-point", "pn", "trim"
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(256, 96)) * np.linspace(0.2, 1, 96)
WEIGHTS = RANDOM.standard_t(2, size=(96, 24))


def only(*names):
    return {"enable": names, "disable": [name for name in SWITCHES if name not in names]}


def cells(program):
    stages = (stage for group in program._debug.plan.groups for stage in group)
    return sum(rect.height * rect.width for stage in stages for rect in stage.rects)


@pytest.mark.parametrize(
    ("switch", "chip", "keys", "age", "dearer"),
    [
        ("amplify", "pcm-64", {"matrix.rows": 16, "matrix.adc.bits": 5}, None, ()),
        ("replicate", "pcm-64", {"mesh": [1, 1]}, None, ("cells", "energy")),
        ("replicate", "flash-tiny", {}, None, ("cells", "cycles", "energy")),
        ("high-bit", "pcm-64", {}, None, ("cycles", "energy")),
        ("pn", "flash-tiny", {}, None, ("cells", "energy")),
        ("trim", "pcm-64", {}, "1d", ()),
    ],
)
def test_a_strategy_removes_error_and_its_cost_is_counted(
    product, error, switch, chip, keys, age, dearer
):
    plain, treated = (product(WEIGHTS, X, chip, keys, **only(*own)) for own in ([], [switch]))
    assert error(treated, X, age=age) < 0.8 * error(plain, X, age=age)
    assert np.array_equal(*(p.run(X, ideal=True)["y"] for p in (plain, treated)))
    before, after = (
        {"cells": cells(p), "cycles": p.profile().cycles, "energy": p.profile().energy_uj}
        for p in (plain, treated)
    )
    assert {what for what in before if after[what] > before[what]} == set(dearer)


def test_amplified_inputs_rise_above_the_noise_of_the_adc(product, error):
    keys = {"matrix.adc.noise": 0.2, "matrix.adc.bits": 16, "matrix.dac.signed": False}
    x = np.abs(X) * np.repeat([1, 0.1], 48)
    weights = WEIGHTS * np.repeat([0.1, 1], 48)[:, None]
    keys |= {"matrix.rows": 48}
    plain, amplified = (product(weights, x, "pcm-64", keys, **only(*s)) for s in ([], ["amplify"]))
    assert {s.input_gain for s in plain._binary.settings} == {1}
    assert max(s.input_gain for s in amplified._binary.settings) > 2
    assert error(amplified, x) < 0.5 * error(plain, x)


EVEN = np.random.default_rng(1).uniform(-1, 1, (96, 24))
SPIKY = np.abs(X) / 30 + (np.random.default_rng(2).random(X.shape).argsort() < 2)


@pytest.mark.parametrize("keys", [{}, {"matrix.dac.bits": 4}, {"matrix.adc.noise": 0.2}])
def test_outliers_among_the_inputs_go_round_the_array(product, error, keys, tmp_path):
    plain, split = (
        product(EVEN, SPIKY, "pcm-64", keys, **only("amplify", "trim", *own))
        for own in ([], ["high-bit"])
    )
    split.save(tmp_path / "split.blp")
    split = bitline.load(tmp_path / "split.blp")
    assert [(s.high_inputs, s.terms) for s in split._binary.settings] == [(32, b"")]
    assert error(split, SPIKY, age="1d") < 0.4 * error(plain, SPIKY, age="1d")
    assert np.array_equal(*(p.run(SPIKY, ideal=True)["y"] for p in (plain, split)))
    # 96 inputs are looked at, and 3 of them take 24 products each, on 64 lanes.
    assert split.profile().cycles - plain.profile().cycles == 3
    assert split.profile().energy_uj > plain.profile().energy_uj


@pytest.mark.parametrize("pn", [[], ["pn"]])
def test_split_inputs_are_exact_without_errors_however_many_are_large(product, error, pn):
    keys = {"matrix.adc.bits": 16, "matrix.device.programming_sigma": 0}
    keys |= {"matrix.device.read_sigma": 0}
    x = SPIKY * np.sign(X) if pn else SPIKY
    program = product(EVEN, x, "rram-mesh", keys, **only("high-bit", *pn))
    assert program._binary.settings[0].high_inputs
    assert error(program, x) == error(program, X.clip(x.min(), x.max())) == 0


def test_only_inputs_with_outliers_are_split(product, error):
    keys = {"mesh": [1, 1], "matrix.rows": 96, "matrix.cols": 48}
    even, spiky = (product(EVEN, x, "pcm-64", keys, goal="accuracy") for x in (X, SPIKY))
    assert [p._binary.settings[0].high_inputs for p in (even, spiky)] == [0, 32]
    (layer,) = spiky._debug.info.analog
    assert layer.high_bit and layer.error_after < layer.error_before / 2


def test_errors_fall_as_the_root_of_the_copies(product, error):
    weights = RANDOM.uniform(-1, 1, (96, 24))
    one, sixteen = (
        product(weights, X, "pcm-64", layers={"dense": {"replicate": n}}) for n in (1, 16)
    )
    assert cells(sixteen) == 16 * cells(one)
    assert error(one, X, age="1d") / error(sixteen, X, age="1d") == pytest.approx(3.7, abs=0.5)


def test_the_accuracy_goal_spends_cells_where_they_help_and_knows_how_much(cnn, error):
    model, x = cnn
    chip = bitline.load_chip("pcm-64", {"mesh": [3, 2]})
    plain, careful = (
        bitline.compile(model, chip, calib=x, goal=goal, max_error="inf")
        for goal in ("energy", "accuracy")
    )
    assert_binary_equals_graph(careful, x, limit=2)
    errors = [np.mean([error(p, x, seed=s, age="1d") for s in range(4)]) for p in (plain, careful)]
    assert errors[1] < errors[0] / 2
    layers = careful._debug.info.analog
    assert all(layer.error_after <= layer.error_before for layer in layers)
    assert len({layer.copies for layer in layers}) > 1


@pytest.mark.parametrize("converter", ["dac", "adc"])
@pytest.mark.parametrize(
    ("chip", "rows", "disable"),
    [("pcm-64", 256, []), ("pcm-64", 256, ["trim"]), ("pcm-64", 8, []), ("rram-mesh", 128, [])],
)
def test_the_estimate_counts_nonlinearity(product, error, converter, chip, rows, disable):
    keys = {"matrix.device.model": "generic", f"matrix.{converter}.nonlinearity": 0.9}
    keys["matrix.rows_at_once"] = rows
    x = X[:31]  # too few for a measurement to correct the estimate
    program = product(WEIGHTS.clip(-3, 3), x, chip, keys, max_error=9, disable=disable)
    (layer,) = program._debug.info.analog
    assert 1 / 1.5 < layer.error_after / error(program, x) < 1.5


def test_the_estimate_is_near_the_measured_error(product, error):
    program = product(WEIGHTS.clip(-3, 3), X, "pcm-64", {"mesh": [1, 1]}, goal="accuracy")
    (layer,) = program._debug.info.analog
    assert error(program, X, age="1d") == pytest.approx(layer.error_after, rel=0.35)


def test_other_goals_take_only_what_is_free(product, error):
    usual, plain = (product(WEIGHTS, X, "flash-tiny", **o) for o in ({}, only()))
    assert error(usual, X) < error(plain, X) / 2
    a, b = usual.profile(), plain.profile()
    assert (a.cycles, a.arrays_used) == (b.cycles, b.arrays_used)
    assert product(WEIGHTS, X, "flash-tiny", goal="energy").profile().energy_uj <= b.energy_uj


def test_a_full_chip_takes_no_copies(product):
    weights = RANDOM.normal(size=(256, 256))
    for options in {"goal": "accuracy"}, {"enable": ["replicate"]}:
        program = product(weights, weights, "pcm-64", {"mesh": [1, 1]}, **options)
        assert cells(program) == weights.size
    with pytest.raises(bitline.BitlineError, match="it fits with --set chips=2"):
        product(weights, weights, "pcm-64", {"mesh": [1, 1]}, layers={"dense": {"replicate": 2}})


def test_a_layer_s_own_switch_beats_the_flag(product, tmp_path):
    (tmp_path / "layers.toml").write_text("[dense]\nhigh-bit = false\npn = true\nreplicate = 3\n")
    options = {"enable": ["high-bit"], "disable": ["pn", "replicate"]}
    program = product(WEIGHTS, X, "pcm-64", layers=tmp_path / "layers.toml", **options)
    assert cells(program) == 6 * WEIGHTS.size and not program._binary.settings[0].terms


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"dens": {"pn": True}}, "none named 'dens': did you mean 'dense'"),
        ({"dense": {"pn": 2}}, "pn is true or false, not 2"),
        ({"dense": {"replicate": 0}}, "from 1 to 256"),
        ({"dense": {"amplfy": True}}, "did you mean 'amplify'"),
    ],
)
def test_a_bad_switch_is_explained(product, layers, message):
    with pytest.raises(bitline.BitlineError, match=message):
        product(WEIGHTS, X, "pcm-64", layers=layers)


def test_copies_can_be_edited_in_a_plan(product, error, tmp_path):
    plain = product(WEIGHTS, X, "pcm-64", **only("trim"))
    plan = json.loads(str(plain._debug.plan))

    def with_copies(across):
        plan["groups"][0][0]["rects"][0]["across"] = across
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        return product(WEIGHTS, X, "pcm-64", plan=tmp_path / "plan.json", **only("trim"))

    assert error(with_copies(9), X) < error(plain, X) / 2
    with pytest.raises(bitline.BitlineError, match="rect outside"):
        with_copies(11)


def test_a_digital_chip_says_that_strategies_are_idle(product):
    program = product(WEIGHTS, X, "sram-cim", goal="accuracy", enable=["pn"])
    assert "nothing comes of pn, the goal accuracy" in program._debug.info.notes[-1]


@pytest.mark.long
@pytest.mark.parametrize(("chip", "age"), [("pcm-64", "1d"), ("flash-tiny", None)])
@pytest.mark.parametrize(
    ("model", "data", "least"),
    [("resnet8_cifar10_float", "cifar10", 0.90 - 0.03), ("dscnn_kws_float", "kws", 0.891 - 0.02)],
)
def test_real_models_keep_their_accuracy(workloads, chip, age, model, data, least):
    """On one chip; benchmarks/analog.py takes five."""
    calib, test = (np.load(workloads / f"data/{data}/{part}.npz") for part in ("calib", "test"))
    path = workloads / f"models/mlperf_tiny/{model}.onnx"
    program = bitline.compile(path, chip, calib=calib["x"], goal="accuracy")
    assert (program.run(test["x"], age=age)["output"].argmax(axis=1) == test["y"]).mean() >= least


@pytest.mark.parametrize("enable", [[], ["multi-point"]])
def test_shifted_kernels_never_make_a_model_too_large(enable):
    net, y = chain((1, 8, 16, 16), layers=6, channels=8)
    model, x = net.model(y), RANDOM.normal(size=(4, 8, 16, 16))
    chip = bitline.load_chip("flash-tiny", {"matrix.arrays": 1, "matrix.rows": 256})
    program, plain = (
        bitline.compile(model, chip, calib=x, max_error="inf", **options)
        for options in ({"enable": enable}, {"disable": ["multi-point"]})
    )
    assert program.profile().cycles < plain.profile().cycles
    assert_binary_equals_graph(program, x, limit=2)


def test_shifted_kernels_that_are_asked_for_give_way_to_the_weights():
    """A width of 13 allows 13 points or one, and the arrays have room for one layer with 13."""
    net, y = chain((1, 8, 13, 13), layers=4, channels=8)
    model, x = net.model(y), RANDOM.normal(size=(4, 8, 13, 13))
    chip = bitline.load_chip("flash-tiny", {"matrix.arrays": 1, "matrix.cols": 256})
    program, plain = (
        bitline.compile(model, chip, calib=x, max_error="inf", **{flag: ["multi-point"]})
        for flag in ("enable", "disable")
    )
    assert program.profile().cycles < plain.profile().cycles
    assert_binary_equals_graph(program, x, limit=2)


def test_no_copies_are_made_unasked_where_the_adc_rounds_errors_away(product, error):
    weights, x = WEIGHTS[:8], X[:, :8]
    usual, plain = (product(weights, x, "rram-mesh", disable=own) for own in ([], ["replicate"]))
    assert cells(usual) == cells(plain) and error(usual, x) == 0
    noisy = product(weights, x, "rram-mesh", {"matrix.device.programming_sigma": 0.2})
    assert cells(noisy) > cells(plain)


def test_probes_that_draw_no_current_leave_the_gains_alone(product, error):
    keys = {"matrix.rows": 1, "matrix.adc.bits": 26, "matrix.device.model": "generic"}
    keys |= {"matrix.differential": False}
    x = X[:, :12] / 3
    calib = np.zeros((256, 12))
    calib[0] = 1  # all else is silence, and so are the probes
    program = product(WEIGHTS[:12], calib, "pcm-64", keys, ranges="min-max")
    assert np.median(program._binary.settings[0].probe_vectors(1, "int8")) == -128
    assert error(program, x) == 0


def test_made_up_samples_are_turned_down_until_they_fit_the_ranges(cnn):
    model, x = cnn
    chip = bitline.load_chip("pcm-64")
    graph = bitline.compile(model, chip, calib=x, goal="energy", max_error="inf")._debug.graph
    layers = work.on_matrix(graph, chip)

    def saturated(gather, level):
        seen = gather(graph, layers, {graph.inputs[0].name: level * x[:2, None]}).values()
        return np.mean([(own.vectors == own.limits[1]).mean() for own in seen])

    assert saturated(gather_inputs, 8) > 0.01 > 0.001 > saturated(guess_inputs, 8)
    assert saturated(gather_inputs, 1) == saturated(guess_inputs, 1)
