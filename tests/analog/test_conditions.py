"""The least conductance, the converters' flaws, temperature, and a trim from another time."""

import numpy as np
import pytest

import bitline
from bitline.errors import BitlineError, BitlineWarning
from bitline.export.arrays import to_arrays, with_arrays
from bitline.hardware.analog.converters import adc_offsets
from bitline.hardware.isa.operands import Rect
from bitline.hardware.isa.settings import Settings, words
from bitline.plugins import sample_cells
from bitline.runtime.device import open_device
from bitline.sim.analog.bands import Held, make_band
from bitline.sim.analog.trim import _measured

RANDOM = np.random.default_rng(0)
WEIGHTS, X = RANDOM.normal(size=(32, 16)), RANDOM.uniform(0, 1, (64, 32)).astype(np.float32)
SMALL = {"rows": 32, "cols": 32, "adc.bits": 12, "device.model": "generic"}


def keys(**changes):
    given = SMALL | {key.replace("__", "."): value for key, value in changes.items()}
    return {"mesh": [1, 1]} | {f"matrix.{key}": value for key, value in given.items()}


def chip(**changes):
    return bitline.load_chip("pcm-64", keys(**changes))


@pytest.fixture(scope="module")
def dense(product):
    def compiled(disable=(), **changes):
        return product(WEIGHTS, X, "pcm-64", keys(**changes), max_error="inf", disable=disable)

    return compiled


@pytest.fixture(scope="module")
def fading(dense):
    """Its cells keep 1 / sqrt(1 + age / 20 s) of their conductance, and gain 8.7% at 35 °C."""
    return dense(device__drift_exponent=0.5, device__conduction_ev=0.066)


def gain(program, **conditions):
    got, ideal = (program.run(X, **x)["y"] for x in (conditions, {"ideal": True}))
    return np.polyfit(ideal.std(axis=0), got.std(axis=0), 1)[0]


def test_the_lowest_level_has_the_least_conductance_and_its_errors():
    pcm = chip(device__model="pcm", device__g_min_share=0.2)
    reads = sample_cells(pcm, 0, count=100_000)
    sigma = np.hypot((0.26348 + 1.965 * 0.2 - 1.1731 * 0.04) / 25, 0.0175 * 0.2**0.5)
    assert (reads.mean(), reads.std()) == pytest.approx((0.2, sigma), rel=0.01)
    # aihwkit's mean for 5 µS after a day, which follows the drift exponent of that conductance.
    assert 25 * sample_cells(pcm, 0, age="1d").mean() == pytest.approx(3.332, rel=0.02)


def test_a_least_conductance_leaves_less_range_above_the_noise(dense, error):
    # Cells at 0 would stop there, so both have a floor that their noise does not reach.
    wide, narrow = (dense(device__read_sigma=0.02, device__g_min_share=x) for x in (0.2, 0.6))
    assert error(narrow, X) / error(wide, X) == pytest.approx(0.8 / 0.4, rel=0.1)


def test_without_pairs_the_least_conductance_takes_range_and_is_subtracted(dense, error):
    plain, lifted = (
        dense(["trim"], differential=False, adc__bits=16, device__g_min_share=x) for x in (0, 0.5)
    )
    before, after = (
        x._binary.settings[0].adc_steps(x._binary.chip.matrix) for x in (plain, lifted)
    )
    assert after.mean() > 2 * before.mean()
    assert error(lifted, X) < 0.01


def test_the_least_conductance_loads_the_wires_and_is_compensated(dense, error):
    wired = {"device__wire_ohms": 30, "device__g_min_share": 0.3}
    on, off = (dense(["trim", *names], **wired) for names in ([], ["compensate"]))
    unloaded = dense(["trim", "compensate"], device__wire_ohms=30)
    assert error(off, X) > 1.5 * error(unloaded, X) > 5 * error(on, X)
    arrays = to_arrays(on._binary)
    assert min(x.min() for x in arrays.values()) == pytest.approx(7.5)
    assert with_arrays(on._binary, arrays) == on._binary


@pytest.mark.parametrize("rows_at_once", [32, 8])
def test_the_converters_follow_their_equations(rows_at_once):
    flaws = {"adc__offset": 0.02, "adc__nonlinearity": 0.3, "dac__nonlinearity": 0.2}
    matrix = chip(rows_at_once=rows_at_once, cell_bits=4, adc__count=5, **flaws).matrix
    random, rect, step = np.random.default_rng(1), Rect(0, 0, 2, 32, 3, 0, 0, across=2), 4
    levels, x = random.integers(0, 16, (32, 32)), random.integers(0, 256, (20, 32))
    offsets = adc_offsets(matrix, (7,))
    settings = Settings(0, 1.0, False, words(np.ones(3)), words(np.full(6, step)), b"", b"")
    held = Held(levels, levels.astype(np.float32), 0.0, offsets)
    band = make_band(matrix, [(rect, held)], settings, np.arange(3), np.zeros((32, 3)), (0,), True)

    drive, pairs, wanted = x / (1 + 0.2 * x / 255), levels[:, ::2] - levels[:, 1::2], 0
    for rows in np.arange(32).reshape(-1, rows_at_once):
        currents = drive[:, rows] @ pairs[rows] / step
        readings = np.rint(currents / (1 + 0.3 * abs(currents) / 2048) + 2048 * offsets)
        wanted += step * (readings[:, 4:].clip(-2048, 2047).reshape(20, 2, 3, 2) @ [1, 16]).mean(1)
    # A current that float32 leaves on the other side of a half is rare.
    assert np.isclose(_measured(band, x.astype(np.float32)), wanted).mean() > 0.95


def test_columns_share_the_offset_of_their_converter():
    offsets = adc_offsets(chip(cols=8192, adc__count=2048, adc__offset=0.01).matrix, (0,))
    np.testing.assert_array_equal(offsets[:2048], offsets[2048:])
    assert offsets.std() == pytest.approx(0.01, rel=0.05)


def test_the_trim_removes_the_offsets(dense, error):
    trimmed, untrimmed = (dense(names, adc__offset=0.02) for names in ([], ["trim"]))
    assert error(trimmed, X) < error(untrimmed, X) / 10


def test_conduction_follows_the_law_of_arrhenius():
    warm = chip(device__conduction_ev=0.2, device__conduction_sigma_ev=0.015)
    per_ev = (1 / 298.15 - 1 / 358.15) * 11604.5  # kelvins for an electronvolt
    logs = np.log(sample_cells(warm, 1.0, celsius=85))
    assert (logs.mean(), logs.std()) == pytest.approx((0.2 * per_ev, 0.015 * per_ev), rel=0.02)
    colder = np.log(sample_cells(warm, 1.0, celsius=0))
    assert np.corrcoef(logs, colder)[0, 1] < -0.999  # a cell keeps its energy
    assert (sample_cells(warm, 1.0, celsius=25) == 1).all()


@pytest.mark.parametrize(
    ("conditions", "wanted"),
    [
        ({"age": 60}, 1),
        ({"age": 60, "trim_age": 0}, 1 / 2),
        ({"age": "5min", "trim_age": "1min"}, 2 / 4),
        ({"celsius": 35}, 1),
        ({"celsius": 35, "trim_celsius": 25}, 1.087),
        ({"trim_celsius": 35}, 1 / 1.087),
    ],
)
def test_a_trim_makes_up_for_what_it_saw_and_no_more(fading, conditions, wanted):
    assert gain(fading, **conditions) == pytest.approx(wanted, rel=0.02)


def test_a_trim_under_the_runs_own_conditions_is_the_usual_one(dense):
    program = dense(device__model="pcm", device__conduction_sigma_ev=0.01)
    usual = program.run(X, age="1d", celsius=60)["y"]
    stated = program.run(X, age="1d", celsius=60, trim_age="24h", trim_celsius=60)["y"]
    np.testing.assert_array_equal(stated, usual)


def test_sessions_and_devices_take_the_same_conditions(fading):
    conditions = {"age": 60, "trim_age": 0, "celsius": 35, "trim_celsius": 30}
    wanted = fading.run(X[:1], **conditions)["y"]
    with fading.open(**conditions) as session:
        np.testing.assert_array_equal(session.step(X[:1])["y"], wanted)
    with open_device(fading._binary.chip, **conditions) as device:
        got = device.stream().submit(device.load(fading), X[:1]).result()["y"]
    np.testing.assert_array_equal(got, wanted)


def test_explain_names_a_source_that_only_the_trim_met(fading):
    data = {"x": X, "y": (X @ WEIGHTS).argmax(axis=1)}
    found = fading.evaluate(data, age=60, trim_age=60, trim_celsius=35, explain=True)
    errors = {cost.name: cost.output_error for cost in found.sources}
    assert errors.keys() == {"drift", "temperature", "converters"}
    assert errors["temperature"] > 10 * max(errors["drift"], errors["converters"])


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"age": "1h", "trim_age": "1d"}, "trimmed before it runs"),
        ({"trim_age": "1d"}, "give --age too"),
        ({"trim_age": "soon"}, "trim age: "),
        ({"celsius": -300}, "above -273.15"),
        ({"celsius": float("nan")}, "degrees Celsius"),
        ({"trim_celsius": "warm"}, "trim celsius takes"),
    ],
)
def test_impossible_conditions_are_refused(fading, conditions, message):
    with pytest.raises(BitlineError, match=message):
        fading.run(X, **conditions)


def test_conditions_that_change_nothing_get_a_warning(dense):
    program = dense(["trim"], device__drift_exponent=0.1)
    with pytest.warns(BitlineWarning, match="cells do not depend on it"):
        program.run(X, celsius=0)
    with pytest.warns(BitlineWarning, match="has no trim"):
        program.run(X, age="1d", trim_age=0)
