"""What the virtual chip makes of analog arrays."""

import random
from dataclasses import replace

import numba
import numpy as np
import pytest
from checks import ORDERS, assert_binary_equals_graph
from networks import random_network

import bitline
from bitline.export.arrays import to_arrays, with_arrays
from bitline.hardware.chip.keys import documented_keys
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.disassemble import disassemble
from bitline.sim.analog import subsets
from bitline.sim.analog.product import STRIP, TILE_ROWS, packed

NO_ERRORS = {
    "matrix.device.model": "generic",
    "matrix.device.programming_sigma": 0.0,
    "matrix.device.read_sigma": 0.0,
    "matrix.adc.bits": 26,
}
SWITCHES = "amplify", "replicate", "high-bit", "multi-point", "pn", "trim"


def outputs(program, x, **options):
    return np.concatenate([y.ravel() for y in program.run(x, **options).values()])


@pytest.mark.long_cases(keep_every=7)
@pytest.mark.parametrize("seed", range(24))
def test_without_errors_any_slicing_and_any_switches_give_the_integer_graph(seed):
    rng, (model, x) = random.Random(seed), random_network(seed)
    keys = {
        "matrix.rows": rng.choice([24, 64, 200]),
        "matrix.cols": rng.choice([50, 128]),
        "matrix.cell_bits": rng.randint(1, 8),
        "matrix.input_bits": rng.randint(1, 8),
        "matrix.differential": rng.random() < 0.6,
        "matrix.dac.signed": rng.random() < 0.5,
        "matrix.adc.power_of_two": rng.random() < 0.5,
        "mesh": [4, 4],
    }
    on, off = ([s for i, s in enumerate(rng.sample(SWITCHES, 6)) if i % 2 == 0] for _ in "ab")
    program = bitline.compile(
        model,
        bitline.load_chip("rram-mesh", NO_ERRORS | keys),
        calib=x,
        goal=rng.choice(["latency", "accuracy"]),
        enable=on,
        disable=set(off) - set(on),
    )
    assert_binary_equals_graph(program, x, orders=ORDERS[:1], limit=2)
    assert np.array_equal(outputs(program, x), outputs(program, x, ideal=True))


def test_eight_bits_suffice_for_one_bit_inputs_on_few_rows(product):
    x = np.random.default_rng(0).normal(size=(64, 64))
    program = product(x, x, "rram-mesh", NO_ERRORS | {"matrix.adc.bits": 8, "matrix.rows": 32})
    assert np.array_equal(outputs(program, 3 * x[:2]), outputs(program, 3 * x[:2], ideal=True))


@pytest.mark.parametrize("chip", ["rram-mesh", "pcm-64", "flash-tiny"])
def test_a_seed_is_one_chip_at_any_batch_size_thread_count_and_order(cnn, chip):
    model, x = cnn[0], np.resize(cnn[1], (37, *cnn[1].shape[1:]))
    data = bitline.compile(model, chip, calib=cnn[1])._data
    age = None if chip == "rram-mesh" else "1d"
    whole = outputs(bitline.Program(data), x, seed=3, age=age)
    program = bitline.Program(data)
    for count, threads, order in (1, 1, "consumers"), (5, 2, "producers"), (37, 3, "random"):
        part = outputs(program, x[:count], seed=3, age=age, threads=threads, order=order)
        assert np.array_equal(part, whole[: len(part)])
    assert not np.array_equal(outputs(program, x, seed=4, age=age), whole)
    assert np.array_equal(outputs(program, x, seed=3, age=age), whole)


CHANGES = {
    "matrix.dac.bits": 5,
    "matrix.dac.signed": False,
    "matrix.adc.bits": 6,
    "matrix.adc.power_of_two": True,
    "matrix.adc.noise": 0.1,
    "matrix.adc.offset": 0.05,
    "matrix.adc.nonlinearity": 0.2,
    "matrix.dac.nonlinearity": 0.2,
    "matrix.device.g_min_share": 0.1,
    "matrix.device.conduction_ev": 0.1,
    "matrix.device.conduction_sigma_ev": 0.02,
    "matrix.device.model": "rram",
    "matrix.device.g_max_us": 10.0,
    "matrix.device.programming_sigma": 0.02,
    "matrix.device.read_sigma": 0.02,
    "matrix.device.drift_exponent": 0.1,
    "matrix.device.stuck_on": 0.01,
    "matrix.device.stuck_off": 0.01,
    "matrix.device.wire_ohms": 2.0,
    "matrix.device.table": [[age_s, g, g, 1, 0] for age_s in (0, 86400) for g in (0, 25)],
    "matrix.adc.kind": "flash",
    "matrix.adc.count": 7,
    "matrix.adc.cycles": 50,
    "matrix.adc.pj": 1.0,
    "matrix.adc.all_columns": True,
}
COSTS = "kind", "count", "cycles", "pj", "all_columns"


@pytest.mark.parametrize(
    "key", [k for k in documented_keys() if k.count(".") == 2 and "matrix" in k]
)
def test_every_key_of_the_device_and_the_converters_changes_the_result(product, key):
    x = np.random.default_rng(0).normal(size=(48, 48))
    base = {"matrix.rows": 48, "matrix.cols": 128}
    if key.endswith("table"):
        rows = [[age_s, g, g, 0.1, 0] for age_s in (0, 86400) for g in (0, 25)]
        base |= {"matrix.device.model": "table", key: rows}
    programs = [product(x, x, "pcm-64", keys) for keys in (base, base | {key: CHANGES[key]})]
    if key.rpartition(".")[2] in COSTS:
        a, b = ((f.cycles, f.energy_uj) for f in (program.profile() for program in programs))
        assert a != b
    else:
        warm = {"celsius": 85} if "conduction" in key else {}
        a, b = outputs(programs[0], x, age="1d"), outputs(programs[1], x, age="1d", **warm)
        assert (a != b).mean() > 0.1
    assert np.array_equal(*(outputs(program, x, ideal=True) for program in programs))


def test_a_converter_rounds_and_clips(product):
    x = np.linspace(0, 1, 256)[:, None]
    keys = NO_ERRORS | {"matrix.adc.bits": 4, "matrix.dac.signed": False}
    program = product(np.ones((1, 1)), x[::4], "pcm-64", keys, disable=["trim"])
    assert len(np.unique(outputs(program, x))) == 8
    # Two arrays add up one output, and the first gets far more than calibration saw.
    quiet = np.random.default_rng(0).uniform(-1, 1, (256, 512))
    keys = NO_ERRORS | {"matrix.adc.bits": 8}
    program = product(np.ones((512, 1)), quiet, "pcm-64", keys, disable=["trim"])
    loud = np.repeat([[1, -0.1]], 256, axis=1)
    assert outputs(program, loud)[0] < 0.5 * outputs(program, loud, ideal=True)[0]


def test_errors_fall_on_the_images_in_the_file(product):
    x = np.random.default_rng(0).normal(size=(32, 32))
    program = product(x, x, "pcm-64")
    swapped = {
        name: cells.reshape(256, 256, 2)[..., ::-1].reshape(256, 512)
        for name, cells in to_arrays(program._binary).items()
    }
    edited = bitline.Program(pack(with_arrays(program._binary, swapped), program._debug.blobs))
    others = outputs(edited, x, ideal=True), outputs(program, x)
    alike, unlike = np.corrcoef(outputs(edited, x), others)[0, 1:]
    assert alike > 0.95 and unlike < -0.5


def test_code_without_settings_runs_with_ranges_for_the_worst_case(product, error):
    weights = np.random.default_rng(0).integers(-127, 128, (256, 8)).astype(float)
    weights[0], x = 127, np.random.default_rng(1).normal(size=(64, 256))
    keys = NO_ERRORS | {"matrix.adc.bits": 8, "matrix.differential": True, "matrix.cell_bits": 7}
    program = product(weights, x, "pcm-64", keys | {"matrix.differential": False})
    text = disassemble(program._binary.code)
    assert assemble(text) == program._binary.code and ", settings=0" in text
    code = assemble(text.replace(", settings=0", ""))
    bare = bitline.Program(pack(replace(program._binary, code=code), []))
    assert np.array_equal(outputs(bare, x, ideal=True), outputs(program, x, ideal=True))
    assert error(bare, x) > 2 * error(program, x) > 0
    with pytest.raises(bitline.BitlineError, match="no such settings"):
        pack_with = replace(
            program._binary, code=assemble(text.replace("settings=0", "settings=9"))
        )
        bitline.Program(pack(pack_with, []))


def test_rewritten_analog_arrays_have_errors_and_no_age(cnn, error):
    keys = {
        "mesh": [1, 1],
        "matrix.arrays": 3,
        "matrix.rows": 64,
        "matrix.cols": 32,
        "matrix.write_cycles": 10,
    }
    program = bitline.compile(cnn[0], bitline.load_chip("rram-mesh", keys), calib=cnn[1])
    assert not program._binary.images and 0 < error(program, cnn[1]) < 0.2
    with pytest.warns(bitline.BitlineWarning, match="rewrites its arrays"):
        assert error(program, cnn[1], age="1d") == error(program, cnn[1])


@pytest.mark.parametrize(
    ("chip", "keys", "age", "message"),
    [
        ("flash-tiny", {}, "6d", "'flash' was measured up to an age of 5d, .* at 6d"),
        ("rram-mesh", {"matrix.device.model": "rram"}, "1y", "up to an age of 2d, .* at 1y"),
        ("pcm-64", {}, "-1d", "is no time"),
    ],
)
def test_an_age_beyond_the_measurements_is_refused(product, chip, keys, age, message):
    with pytest.raises(bitline.BitlineError, match=message):
        product(np.eye(4), np.eye(4), chip, keys).run(np.eye(4), age=age)


@pytest.mark.parametrize(
    ("chip", "calib", "message"),
    [
        ("pcm-64", np.eye(4), "extrapolated"),
        ("rram-mesh", np.eye(4), "do not drift"),
        ("npu-edge", np.eye(4), "is not analog"),
    ],
)
def test_an_age_that_means_little_is_warned_of(product, chip, calib, message):
    with pytest.warns(bitline.BitlineWarning, match=message):
        product(np.eye(4), calib, chip).run(np.eye(4), age="10y")


@numba.njit
def _of_bits(x, rows, depth, strips, pitch, out, powers, scratch):
    for row in range(0, rows, 8):
        vector = x + 4 * depth * (row // 8)
        subsets.write_picks(vector, depth, min(rows - row, 8), row, powers + 4 * row, scratch)
    subsets.multiply_bits(rows, depth, strips, pitch, out, scratch)


def test_sums_of_subsets_give_the_product_for_any_size():
    random = np.random.default_rng(0)
    for rows, depth, columns in random.integers(1, (40, 150, 50), (100, 3)):
        pitch, padded_rows = columns + -columns % STRIP, rows + -rows % TILE_ROWS
        codes = random.integers(0, 256, (-(-rows // 8), depth), np.uint8)
        bits = np.unpackbits(codes, axis=0, bitorder="little")[:rows]
        inputs, powers = codes.astype(np.float32), np.zeros(rows, np.float32)
        cells = random.normal(size=(depth, columns)).astype(np.float32)
        strips, out = packed(cells), np.full((padded_rows, pitch), np.nan, np.float32)
        scratch = np.full(subsets.scratch_bytes(rows, depth), 255, np.uint8)
        x, weights, to, room = (array.ctypes.data for array in (inputs, strips, out, scratch))
        _of_bits(x, rows, depth, weights, pitch, to, powers.ctypes.data, room)
        np.testing.assert_array_equal(powers, bits.sum(axis=1))
        np.testing.assert_allclose(out[:rows, :columns], bits @ cells, atol=1e-4)
