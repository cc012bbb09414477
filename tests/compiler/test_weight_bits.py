"""Weights of 2 to 8 bits, from the graph to the binary: on arrays, packed, and where refused."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import Network, random_chip, random_network, small_cnn

import bitline
from bitline.compiler.driver.finishing import build
from bitline.compiler.driver.request import prepare, read_request
from bitline.errors import DoesNotFit, Fault
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.disassemble import disassemble
from bitline.hardware.isa.packed import pack_weights, unpack_weights
from bitline.hardware.isa.validate import validate

pytestmark = pytest.mark.filterwarnings("ignore:with the weight bits")
ONE_ORDER = ("random",)


def compiled(model, chip, data, **options):
    return bitline.compile(model, chip, calib=data, **{"max_error": "inf"} | options)


def two_dense_layers(inputs=128, hidden=128, outputs=64):
    net = Network((1, inputs))
    first = net.dense(net.input, hidden)
    return net.model(net.dense(net.op("Relu", [first], first[1]), outputs)), net.samples(64)


def weights_of(program):
    layers = (x for x in program._debug.graph.nodes if x.macs and x.inputs[1].is_constant)
    return {layer.name: layer.inputs[1] for layer in layers}


@pytest.mark.parametrize("bits", range(2, 8))
def test_packed_weights_are_twos_complements_end_to_end(bits):
    weights = np.random.default_rng(bits).integers(-(1 << bits - 1), 1 << bits - 1, 37, np.int8)
    number = sum((int(x) % (1 << bits)) << bits * place for place, x in enumerate(weights))
    data = pack_weights(weights, bits)
    assert data == number.to_bytes(-(-37 * bits // 8), "little")
    np.testing.assert_array_equal(unpack_weights(data, bits, 37), weights)


@pytest.mark.parametrize(
    ("chip", "keys", "cells_by_bits"),
    [
        ("rram-mesh", {}, {8: 8, 7: 6, 5: 4, 4: 4, 3: 2}),  # a pair holds the sign
        ("rram-mesh", {"matrix.differential": False}, {8: 4, 5: 3, 2: 1}),
        ("sram-cim", {}, {8: 8, 5: 5, 2: 2}),
        ("pcm-64", {}, {8: 2, 4: 2}),
    ],
)
def test_fewer_bits_take_fewer_cells_and_conversions(chip, keys, cells_by_bits):
    model, data = two_dense_layers()
    chip = bitline.load_chip(chip, keys | {"mesh": [2, 2]})
    adc_uj = {}
    for bits, cells in cells_by_bits.items():
        options = {"goal": "memory", "disable": ["replicate", "pn"], "weight_bits": bits}
        program = compiled(model, chip, data, **options)
        assert all(np.abs(x.data).max() < 1 << bits - 1 for x in weights_of(program).values())
        assert program.profile().cells_used == (128 * 128 + 128 * 64) * cells
        adc_uj[bits] = program.profile().energy_by_part_uj["adc"] / cells
        assert_binary_equals_graph(program, data, ONE_ORDER, 2)
    np.testing.assert_allclose([*adc_uj.values()], adc_uj[8])


@pytest.mark.parametrize("differential", [True, False])
def test_noisy_arrays_read_layers_of_different_bits(differential):
    model, data = two_dense_layers()
    chip = bitline.load_chip("rram-mesh", {"mesh": [2, 2], "matrix.differential": differential})
    program = compiled(model, chip, data, weight_bits=3, layers={"gemm0": {"weight_bits": 5}})
    assert {name: x.bits for name, x in weights_of(program).items()} == {"gemm0": 5, "gemm2": 3}
    ideal, noisy = (program.run(data, ideal=ideal)["gemm2"] for ideal in (True, False))
    assert 0 < np.linalg.norm(noisy - ideal) < 0.2 * np.linalg.norm(ideal - ideal.mean())
    assert 0 < program.profile(data).activity.products < 1


@pytest.mark.parametrize("goal", ["latency", "memory"])
def test_layers_of_different_bits_share_one_array(goal):
    model, data = two_dense_layers(32, 5, 7)
    keys = {"mesh": [1, 1], "matrix.arrays": 1, "matrix.rows": 32, "matrix.cols": 52}
    layers = {"gemm0": {"weight_bits": 3}, "gemm2": {"weight_bits": 5}}
    chip = bitline.load_chip("sram-cim", keys | {"matrix.write_cycles": 0})
    program = compiled(model, chip, data, layers=layers, goal=goal)
    assert program.profile().cells_used == 32 * 5 * 3 + 5 * 7 * 5
    assert_binary_equals_graph(program, data, ONE_ORDER, 2)
    with pytest.raises(DoesNotFit):
        compiled(model, chip, data, goal=goal)


@pytest.mark.parametrize("chip", ["npu-edge", "npu-micro"])
def test_streamed_weights_take_fewer_bytes_and_cycles(chip, tmp_path):
    model, data = two_dense_layers(256, 256, 64)
    whole, narrow = (compiled(model, chip, data, weight_bits=bits) for bits in (8, 3))
    saved = (256 * 256 + 256 * 64) * 5 // 8
    before, after = whole.profile(), narrow.profile()
    # Coarser sums may need wider constants for their rescaling.
    assert before.peak_bytes["global"] - after.peak_bytes["global"] > 0.98 * saved
    assert after.cycles < 0.6 * before.cycles
    assert after.energy_by_part_uj["global"] < 0.45 * before.energy_by_part_uj["global"]
    whole.save(tmp_path / "whole.blp")
    narrow.save(tmp_path / "narrow.blp")
    sizes = [(tmp_path / f"{name}.blp").stat().st_size for name in ("whole", "narrow")]
    assert sizes[0] - sizes[1] > 0.95 * saved
    assert_binary_equals_graph(bitline.load(tmp_path / "narrow.blp"), data, ONE_ORDER, 2)
    assert assemble(disassemble(narrow._binary.code)) == narrow._binary.code


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("seed", range(8))
def test_random_networks_with_random_bits(seed):
    (model, data), random = random_network(seed), np.random.default_rng(seed)
    names = [node.name for node in model.graph.node if node.op_type in ("Conv", "Gemm")]
    layers = {name: {"weight_bits": int(random.integers(2, 9))} for name in names}
    for attempt in range(8):
        with suppress(DoesNotFit):
            chip = random_chip(seed + 1000 * attempt)
            request = read_request(model, chip, layers=layers, max_error="inf")
            program = bitline.Program(pack(*build(prepare(model, data, request), request)))
            assert_binary_equals_graph(program, data, ONE_ORDER)
            return
    pytest.fail("it fits on none of eight chips")


def test_eight_bits_are_the_default():
    model, data = small_cnn()
    choices = {}, {"weight_bits": 8}, {"layers": {"conv0": {"weight_bits": 8}}}
    first, *others = (compiled(model, "npu-edge", data, **x)._binary for x in choices)
    assert others == [first, first]


def test_a_chip_of_few_bits_sets_them():
    model, data = small_cnn()
    chip = bitline.load_chip("sram-cim", {"mesh": [2, 2], "matrix.weight_bits": 4})
    program = compiled(model, chip, data, layers={"conv0": {"weight_bits": 2}})
    assert {x.bits for x in weights_of(program).values()} == {2, 4}
    assert_binary_equals_graph(program, data, ONE_ORDER, 2)
    with pytest.raises(bitline.BitlineError, match="at most 4 bits"):
        compiled(model, chip, data, weight_bits=5)


def test_only_a_copy_of_constants_unpacks():
    model, data = two_dense_layers(8, 8, 8)
    binary = compiled(model, "npu-edge", data, weight_bits=4)._binary
    text = disassemble(binary.code)
    for old, new, message in [
        (", bits=4", ", bits=1", "2 to 7 bits"),
        ("shared.int8(", "shared.int8(bits=4, ", "only a COPY"),
        ("weight_bits=4", "weight_bits=9", "2 to 8 bits"),
    ]:
        with pytest.raises(Fault, match=message):
            validate(replace(binary, code=assemble(text.replace(old, new))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 1}, "from 2 to 8, or auto"),
        ({"weight_bits": 4.5}, "from 2 to 8, or auto"),
        ({"weight_bits": True}, "from 2 to 8, or auto"),
        ({"layers": {"conv0": {"weight_bits": 16}}}, "conv0"),
        ({"layers": {"conv": {"weight_bits": 4}}}, "none named 'conv'"),
        ({"layers": {"conv0": {"weight_bits": 4, "precision": "float"}}}, "runs in float"),
        ({"weight_bits": "auto", "calib": None}, "needs samples"),
    ],
)
def test_wrong_choices_are_refused(options, message):
    model, data = small_cnn()
    with pytest.raises(bitline.BitlineError, match=message):
        bitline.compile(model, "npu-edge", **{"calib": data} | options)


def test_targets_that_lack_a_width_name_it(tmp_path):
    from bitline.export.pimsim import write_pimsim
    from bitline.hardware.words.program import encode
    from bitline.rtl.scope import check_program

    model, data = two_dense_layers(32, 32, 8)
    binary = compiled(model, "npu-micro", data, weight_bits=4)._binary
    with pytest.raises(bitline.BitlineError, match="does not unpack weights of 4 bits"):
        check_program(binary, encode(binary))
    program = compiled(
        model, bitline.load_chip("pimsim-64", {"matrix.cell_bits": 2}), data, weight_bits=2
    )
    assert_binary_equals_graph(program, data, ONE_ORDER, 2)
    with pytest.raises(bitline.BitlineError, match="fewer cells"):
        write_pimsim(tmp_path / "program.json", program._chip)


def test_only_throughput_spends_the_freed_arrays_on_copies():
    net = Network((1, 32, 12, 12))
    model, data = net.model(net.conv(net.conv(net.input, 64), 64)), net.samples(4)
    chip = bitline.load_chip(
        "sram-cim", {"mesh": [2, 2], "matrix.arrays": 8, "matrix.read_cycles": 32}
    )
    whole, narrow, fast = (
        compiled(model, chip, data, weight_bits=bits, goal=goal).profile()
        for bits, goal in [(8, "latency"), (4, "latency"), (4, "throughput")]
    )
    assert narrow.arrays_used <= 16 < min(whole.arrays_used, fast.arrays_used)
    assert fast.cycles < 0.7 * whole.cycles
