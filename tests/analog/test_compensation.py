"""The compiler's targets against the simulator's wires, which `test_wires.py` checks by ngspice."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper, numpy_helper

import bitline
from bitline.compiler.analog.wires import Area, compensation, wire_variance
from bitline.errors import BitlineError
from bitline.export.arrays import to_arrays, with_arrays
from bitline.hardware.chip import cells
from bitline.hardware.isa import bus
from bitline.hardware.isa.binary import pack_image, unpack_image
from bitline.hardware.isa.compensation import COLUMN
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.operands import Rect
from bitline.sim.analog.wires import through_wires

RANDOM = np.random.default_rng(0)
WEIGHTS, X = RANDOM.normal(size=(48, 24)), RANDOM.uniform(0, 1, (64, 48)).astype(np.float32)
SMALL = {"rows": 64, "cols": 64, "adc.bits": 20, "device.model": "generic", "device.wire_ohms": 30}


def keys(**changes):
    given = SMALL | {key.replace("__", "."): value for key, value in changes.items()}
    return {"mesh": [4, 4]} | {f"matrix.{key}": value for key, value in given.items()}


@pytest.fixture(scope="module")
def compensated(product):
    return product(WEIGHTS, X, "pcm-64", keys(), max_error="inf")


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {}),
        ({}, {"disable": ["trim"]}),
        ({"differential": False}, {}),
        ({"cell_bits": 2}, {}),
        ({}, {"layers": {"dense": {"replicate": 6}}}),
        ({"rows": 256, "device__wire_ohms": 5}, {"cores": [1, 1, 1, 1]}),
    ],
    ids=["plain", "untrimmed", "no pairs", "slices", "copies across", "copies down, moved"],
)
def test_compensation_removes_most_of_the_error_and_changes_no_ideal_output(
    product, changes, options
):
    wide = {"dense": {"precision": "int16"} | options.get("layers", {}).get("dense", {})}
    options = options | {"layers": wide, "max_error": "inf"}
    off = options | {"disable": ["compensate", *options.get("disable", [])]}
    programs = [product(WEIGHTS, X, "pcm-64", keys(**changes), **o) for o in (options, off)]
    ideal, same = (program.run(X, ideal=True)["y"] for program in programs)
    np.testing.assert_array_equal(ideal, same)
    after, before = (np.linalg.norm(program.run(X)["y"] - ideal) for program in programs)
    # New levels in the low slices load the wires anew, so sliced weights keep more of the error.
    assert after < before * (0.6 if "cell_bits" in changes else 0.5)


def test_layers_of_unlike_bits_that_share_an_array_are_each_compensated(error):
    sizes, random = (24, 8, 8, 6), np.random.default_rng(2)
    nodes = [
        helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"], f"l{n}") for n in range(3)
    ]
    weights = [
        numpy_helper.from_array(random.normal(size=shape).astype(np.float32), f"w{n}")
        for n, shape in enumerate(pairwise(sizes))
    ]
    x, y = (helper.make_tensor_value_info(f"x{n}", 1, [1, sizes[n]]) for n in (0, 3))
    graph = helper.make_graph(nodes, "three", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    chip = bitline.load_chip("pcm-64", keys(cell_bits=4, device__wire_ohms=100) | {"mesh": [1, 1]})
    options = {"calib": X[:, :24], "layers": {"l1": {"weight_bits": 5}}, "max_error": "inf"}
    on, off = (
        bitline.compile(model, chip, disable=["trim", *names], **options)
        for names in ([], ["compensate"])
    )
    (found,) = on._binary.compensations.values()
    assert set(found.column_table["cells"]) == {2, 4}
    assert error(on, X[:, :24]) < error(off, X[:, :24]) / 3


def test_the_host_writes_the_targets_and_the_chip_recovers_the_program(compensated):
    binary = compensated._binary
    written = dict(bus.contents(binary, 0))
    assert binary.compensations
    for place, found in binary.compensations.items():
        assert found.targets in written.values()
        assert binary.images[place] not in written.values()
    loaded = bus.filled_in(bus.outline(binary), 0, lambda address, _: written[address])
    assert (loaded.images, loaded.compensations) == (binary.images, binary.compensations)


def test_exported_arrays_are_the_targets_and_an_edit_changes_one_weight(compensated):
    binary = compensated._binary
    arrays, matrix = to_arrays(binary), binary.chip.matrix
    assert with_arrays(binary, arrays) == binary
    (name, array_us), place = next(iter(arrays.items())), min(binary.images)
    np.testing.assert_allclose(
        array_us, unpack_image(matrix, binary.compensations[place].targets) / 255 * 25, 1e-6
    )
    array_us[0, :2] = 25, 25
    edited = with_arrays(binary, {name: array_us})
    changed = unpack_image(matrix, edited.images[place]) != unpack_image(
        matrix, binary.images[place]
    )
    assert np.argwhere(changed).tolist() == [[0, 0], [0, 1]]
    np.testing.assert_array_equal(to_arrays(edited)[name], array_us)


@pytest.mark.parametrize("column", [(0, 1, 0, 2, 0), (0, 1, 0, 2, np.nan), (0, 1, 64, 2, 1)])
def test_a_file_with_an_unusable_column_is_refused(compensated, column):
    binary = compensated._binary
    columns = np.array([column], COLUMN).tobytes()
    broken = {place: replace(x, columns=columns) for place, x in binary.compensations.items()}
    with pytest.raises(BitlineError, match="suits no array"):
        bitline.Program(pack(replace(binary, compensations=broken), ()))


def test_a_drop_that_the_adc_rounds_away_is_left_alone(product):
    changes = keys(cell_bits=1, input_bits=1, rows_at_once=8, device__wire_ohms=0.5)
    program = product(WEIGHTS, X, "pcm-64", changes, max_error="inf", disable=["trim"])
    assert not program._binary.compensations
    np.testing.assert_array_equal(program.run(X)["y"], program.run(X, ideal=True)["y"])


def test_hopeless_wires_still_give_a_program(product):
    program = product(WEIGHTS, X, "pcm-64", keys(device__wire_ohms=1e6), max_error="inf")
    assert np.isfinite(program.run(X)["y"]).all()


def test_one_layer_cannot_opt_out(product):
    with pytest.raises(BitlineError, match="--disable compensate"):
        product(WEIGHTS, X, "pcm-64", keys(), layers={"dense": {"compensate": False}})


@pytest.mark.parametrize(("cell_bits", "down", "across"), [(8, 1, 1), (8, 4, 4), (2, 1, 1)])
def test_the_estimate_is_near_what_the_wires_leave(cell_bits, down, across):
    matrix = bitline.load_chip("pcm-64", keys(cell_bits=cell_bits)).matrix
    weights = np.random.default_rng(1).normal(size=(64 // down, matrix.weights_per_row // across))
    weights = np.rint(255 * weights / np.abs(weights).max(axis=0)).astype(int)
    levels = np.tile(cells.to_cells(matrix, weights), (down, across))
    found = compensation(matrix, pack_image(matrix, levels), [Area(0, 64, 0, 64, 8)], 0)
    rect = Rect(0, 0, 0, *weights.shape, 0, 0, down, across)
    targets = unpack_image(matrix, found.targets)
    cases = (False, levels, 1), (True, targets, found.shares(matrix, rect))
    for is_compensated, held, shares in cases:
        seen = cells.sensed(matrix, through_wires(held, 30 * 25e-6 / (2**cell_bits - 1), 1))
        got = seen.reshape(64, -1, matrix.slices) @ cells.slice_worths(matrix) / shares
        got = got.reshape(down, len(weights), across, -1).mean(axis=(0, 2))
        trimmed = got * np.square(weights).sum(axis=0) / (got * weights).sum(axis=0)
        estimate = wire_variance(matrix, weights, rect, 0, is_compensated) ** 0.5
        assert 1 / 2 < estimate / np.std((trimmed - weights) / 255) < 2
