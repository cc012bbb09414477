"""Energy that follows the data."""

from math import prod
from pathlib import Path

import numpy as np
import pytest
from networks import Network

import bitline
from bitline.debugger.memory import operand_values
from bitline.debugger.stepper import Stepper
from bitline.hardware.isa.binary import unpack_image
from bitline.hardware.isa.instructions import Matmul, Setw

STORED = Path(__file__).parents[1] / "hardware" / "stored"
PRESETS = ["npu-edge", "npu-micro", "sram-cim", "rram-mesh", "pcm-64", "flash-tiny"]


@pytest.fixture(scope="module")
def compiled(cnn, programs):
    """Compiles the small CNN for a preset, once."""
    known = dict(programs)

    def for_chip(chip):
        if chip not in known:
            known[chip] = bitline.compile(cnn[0], chip, calib=cnn[1])
        return known[chip]

    return for_chip


def bits(values):
    return np.unpackbits(values.view(np.uint8)[..., None], axis=-1)


def switching(x):
    """The share of each input's bits that switch, for x[vectors, inputs]."""
    before = np.vstack([np.roll(x[0], 1), x[:-1]])
    return (bits(x) != bits(before)).mean(axis=-1)


def analog_drive(matrix, settings, rect, x):
    """The mean drive of each row of one copy, over the steps."""
    centred = x.astype(float) - settings.zero
    if high := settings.high_count(rect):
        reach = np.sort(np.abs(centred), axis=1)[:, -1 - high, None]
        centred = centred.clip(-reach, reach)
    codes = np.rint(centred.astype(np.float32) * np.float32(settings.input_gain))
    most = 2**matrix.dac.bits - 1
    if rect.signs == 2:
        codes = np.hstack([codes, -codes]).clip(0, most)
    elif settings.signed:
        most = (most + 1) // 2
        codes = np.abs(codes.clip(-most, most - 1))
    base = 2**matrix.input_bits
    slices = [codes.clip(0, most) // base**step % base for step in range(matrix.input_steps)]
    return np.mean(slices, axis=0) / min(base - 1, most)


def products_of(program, sample):
    """Yield drives [vectors, rows] and levels [rows, weights], as the debugger shows them."""
    chip, binary = program._chip, program._binary
    matrix = binary.chip.matrix
    stepper = Stepper(chip, program._samples(sample[None])[0].values, (), 0, None, "consumers", 0)
    for place, number in enumerate(stepper.steps.tolist()):
        if not isinstance(step := chip.program.steps[number].instruction, Matmul):
            continue
        stepper.advance(place)
        x = operand_values(stepper, step.x, place)
        x = x.reshape(prod(x.shape[: x.ndim - step.groups - step.depth]), -1)
        if step.w:
            w = operand_values(stepper, step.w, place)
            w = w.reshape(prod(w.shape[: step.groups]), w.shape[step.groups], -1)
            yield switching(x), bits(w).mean(axis=-1).swapaxes(1, 2).reshape(x.shape[1], -1)
        for rect in step.rects:
            cells = unpack_image(matrix, chip.images[number][rect.array])
            cells = cells[rect.row :, rect.column * matrix.cells_per_weight :]
            cells = cells[: rect.height, : rect.width * matrix.cells_per_weight]
            levels = cells.reshape(rect.height, rect.width, -1).mean(axis=2)
            rows = slice(rect.input, rect.input + rect.rows)
            if matrix.is_analog:
                drive = analog_drive(matrix, binary.settings[step.settings], rect, x[:, rows])
            else:
                drive = switching(x)[:, rows]
            yield np.tile(drive, rect.down), levels / (2**matrix.cell_bits - 1)


def assert_counted_as_by_numpy(program, samples):
    inputs = products = levels = reads = 0
    for sample in samples:
        for drive, level in products_of(program, sample):
            inputs += drive.sum() * level.shape[1]
            products += (drive @ level).sum()
            levels += len(drive) * level.sum()
            reads += len(drive) * level.size
    measured, stated = program.profile(samples).activity, program.profile().activity
    assert (measured.source, measured.samples) == ("measured", len(samples))
    assert (measured.inputs, measured.products) == pytest.approx(
        (inputs / reads, products / reads), rel=1e-5
    )
    assert (stated.source, stated.inputs) == ("stated", pytest.approx(0.5))
    if stated.weights == "stored" and not program._binary.chip.matrix.work_arrays:
        assert stated.products == pytest.approx(0.5 * levels / reads)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", PRESETS)
def test_measured_activity_equals_a_count_in_numpy(compiled, cnn, chip):
    assert_counted_as_by_numpy(compiled(chip), cnn[1][:2])


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize(
    ("keys", "enable"),
    [
        ({}, ["pn", "replicate"]),
        ({"matrix.input_bits": 3, "matrix.dac.bits": 7}, ["high-bit"]),
        ({"matrix.cell_bits": 3, "matrix.cols": 125, "matrix.dac.signed": True}, []),
        ({"matrix.cell_bits": 1, "matrix.cols": 75, "matrix.differential": False}, ["amplify"]),
    ],
)
def test_the_drive_is_what_the_dacs_apply(cnn, keys, enable):
    model, x = cnn
    program = bitline.compile(model, bitline.load_chip("rram-mesh", keys), calib=x, enable=enable)
    assert_counted_as_by_numpy(program, x[:2])


def test_rewritten_arrays_count_the_images_that_they_are_given(cnn):
    chip = bitline.load_chip(
        "sram-cim", {"mesh": [1, 1], "matrix.arrays": 3, "matrix.rows": 64, "matrix.cols": 64}
    )
    program = bitline.compile(cnn[0], chip, calib=cnn[1])
    assert any(isinstance(step.instruction, Setw) for step in program._chip.program.steps)
    # The debugger times faulty programs, so cycles must not need the check that finds the images.
    assert program._chip.timing.cycles > 0 and "checked" not in vars(program._chip)
    assert_counted_as_by_numpy(program, cnn[1][:2])


@pytest.mark.parametrize("chip", ["npu-edge", "sram-cim"])
def test_groups_and_products_of_two_activations_are_counted(chip):
    net = Network((1, 8, 32, 32))
    y = net.conv(net.conv(net.input, 8, group=8), 4, group=2)
    model = net.model(net.op("MatMul", [y, y], y[1]))
    program = bitline.compile(model, chip, calib=(x := net.samples(2)[:, 0]), max_error="inf")
    assert any(getattr(step.instruction, "w", None) for step in program._chip.program.steps)
    assert_counted_as_by_numpy(program, x)


@pytest.mark.parametrize("chip", ["npu-edge", "sram-cim"])
@pytest.mark.parametrize("vectors", [1, 40])
def test_random_operands_switch_half_their_bits_and_a_constant_none(chip, vectors):
    net = Network((vectors, 128))
    x = net.random.uniform(-1, 3, (16, vectors, 128)).astype(np.float32)
    program = bitline.compile(net.model(net.dense(net.input, 32)), chip, calib=x)
    activity = program.profile(x).activity
    assert (activity.inputs, activity.products) == pytest.approx((0.5, 0.25), abs=0.02)
    assert [program.profile(0 * x + value).activity.inputs for value in (0, 1.3)] == [0, 0]


def test_zero_weights_cost_less_on_a_systolic_array():
    def matrix_uj(share):
        net = Network((16, 64))
        weights = net.random.normal(size=(64, 32)) * (net.random.random((64, 32)) < share)
        y = net.op("MatMul", [net.input, net.constant(np.float32(weights))], (16, 32))
        x = net.samples(2)
        return bitline.compile(net.model(y), "npu-edge", calib=x).profile(x).energy_by_part_uj

    assert matrix_uj(0.1)["matrix"] < 0.8 * matrix_uj(1)["matrix"]


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", PRESETS)
def test_parts_and_layers_add_up_and_zeros_cost_less_than_dense_inputs(compiled, cnn, chip):
    program, x = compiled(chip), cnn[1]
    stated, zeros, dense = (program.profile(data) for data in (None, 0 * x, x))
    for figures in stated, zeros, dense:
        parts = figures.energy_by_part_uj
        layers_uj = sum(layer.energy_uj for layer in figures.layers)
        assert sum(parts.values()) == pytest.approx(figures.energy_uj, rel=1e-12)
        assert layers_uj + parts["static"] == pytest.approx(figures.energy_uj, rel=1e-12)
        assert figures.energy_range_uj[0] <= figures.energy_uj <= figures.energy_range_uj[1]
        assert figures.cycles == stated.cycles
    assert zeros.energy_uj < dense.energy_uj
    assert program.profile() == stated


@pytest.mark.parametrize("chip", ["npu-edge", "sram-cim", "rram-mesh"])
def test_the_energy_is_the_mean_of_the_samples_however_they_are_batched(compiled, cnn, chip):
    program, x = compiled(chip), cnn[1][:7]  # threads must fill a batch up with the last
    together = program.profile(x)
    assert [program.profile(x, threads=n) for n in (2, 3)] == [together] * 2
    singly = [program.profile(sample[None]).energy_uj for sample in x]
    assert np.ptp(singly) > 0 and np.mean(singly) == pytest.approx(together.energy_uj, rel=1e-12)
    many = program.profile(np.repeat(x, 59, axis=0))
    assert many.energy_uj == pytest.approx(together.energy_uj, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "energy_uj"),
    [
        ("digits-npu-edge-1", 0.2333802),
        ("digits-pcm-64-1", 0.2288462),
        ("digits-rram-mesh-1", 0.943390552),
        ("llama-sram-cim-1", 0.64565524),
    ],
)
def test_programs_of_an_earlier_release_keep_their_energy(name, energy_uj):
    program = bitline.load(STORED / f"{name}.blp")
    assert program.profile().energy_uj == pytest.approx(energy_uj, rel=1e-9)


@pytest.mark.parametrize("chip", ["npu-edge", "sram-cim", "rram-mesh"])
def test_a_language_model_is_measured_on_text_or_tokens(tmp_path, chip):
    from decoders import continued, decoder, generator, text, tokens

    folder = decoder(tmp_path / "model", "llama").folder
    (tmp_path / "text.txt").write_text(text(60))
    program = bitline.compile(folder, chip, calib=tmp_path / "text.txt", context=16)
    stated, on_text = program.profile(), program.profile(tmp_path / "text.txt")
    assert on_text.activity.samples > 16 and on_text.energy_uj != stated.energy_uj
    texts = tokens(3, 20)
    assert program.profile(texts) == program.profile(texts, threads=2)
    assert program.profile(texts).activity.samples == 60
    continued(made := generator(program), [tokens(15)], 2)
    assert made.speed().energy_per_token_uj == pytest.approx(stated.energy_uj)
    bare = bitline.compile(folder, chip, context=16, timing_only=True)
    activity = bare.profile().activity
    assert (activity.weights, activity.products) == ("stated", pytest.approx(0.25))
    assert bool(bare.profile().programming_uj) == bool(stated.programming_uj)
    with pytest.raises(bitline.BitlineError, match="has no weights"):
        bare.profile(texts)
