"""The Verilog core writes what the virtual chip writes, in the cycles that `profile` gives.

These are the short runs of benchmarks/rtl.py. A core takes a minute to build, so they share few.
"""

import numpy as np
import pytest
from amaranth import Module
from amaranth.sim import Simulator
from core_faults import FIRST_TO_DIFFER, switched_on, with_faults
from core_programs import (
    SMALL_ANALOG,
    SMALL_DIGITAL,
    compared,
    compiled_network,
    random_assembly,
)
from networks import Network, small_cnn
from remembering import cell, delay_line, normal, recurrent, with_state

import bitline
from bitline.errors import Fault
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.census import is_carrier
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.instructions import Matmul, Setw
from bitline.hardware.words.fields import Operation
from bitline.hardware.words.pipeline import WRAP_CYCLES
from bitline.hardware.words.shape import core_shape
from bitline.rtl.core.fields import Fields
from bitline.rtl.core.sequencer import Sequencer
from bitline.rtl.generate import verilog_files
from bitline.rtl.session import link_to, loaded_core, run_on_rtl
from bitline.runtime.session import run_singly


def assert_alike(result, error=0.1):
    assert result.first_difference is None
    assert result.ok
    if result.rtl_cycles >= 5000:
        assert result.model_cycles == pytest.approx(result.rtl_cycles, rel=error)


def instructions(program):
    return [step for queue in program._binary.code.queues for step in queue.body]


@pytest.mark.long
def test_random_instructions_of_every_kind_and_type(small_chip):
    for seed in range(25):
        assert_alike(compared(*random_assembly(seed, small_chip)))


@pytest.mark.long
def test_random_networks(small_chip):
    for seed in range(20):
        assert_alike(compared(*compiled_network(seed, small_chip)))


@pytest.mark.long
def test_a_keyword_model_on_the_preset(verilator, workloads):
    model = workloads / "models/mlperf_tiny/dscnn_kws_int8.tflite"
    result = compared(bitline.compile(model, "npu-micro"), workloads / "data/kws/test.npz")
    assert_alike(result, error=0.05)
    longest = max(result.layers, key=lambda layer: layer.rtl_cycles)
    assert longest.model_cycles == pytest.approx(longest.rtl_cycles, rel=0.1)


def test_waits_that_carriers_take(small_chip):
    chip = bitline.load_chip(small_chip, {"control.waits": 1})
    program, x = compiled_network(3, chip)
    assert any(map(is_carrier, instructions(program)))
    assert_alike(compared(program, x))


@pytest.mark.long
def test_later_inferences_go_on_round_rings_and_counters(small_chip):
    for seed in 3, 7, 11:
        program, x = compiled_network(seed, small_chip)
        samples, link = program._samples(x)[0], link_to(program._chip)
        wanted = program._run(samples, None, 1)
        with loaded_core(link) as driver:
            driver._loaded = (*driver._loaded[:2], driver.image._replace(most_inferences=3))
            got = run_singly(link, driver, samples)
        assert len(driver.cycles) == 5
        np.testing.assert_equal(got, wanted)


def byte_program(chip, code, length):
    """Return a program of this assembly, whose input and output each have so many bytes."""
    ports = (Port("x", (length,), "int8", 0),), (Port("y", (length,), "int8", 1),)
    return bitline.Program(pack(Binary(chip, assemble(code), *ports), []))


def test_an_index_beyond_its_table_is_a_fault(small_chip):
    indices = "shared.int8(base=0, shape=[2], strides=[1], at=[d0], size=[2])"
    result = indices.replace("base=0", "base=8")
    code = f"""
        COUNTER c0, period=1
        COUNTER c1, period=1
        QUEUE engine='host'
        WRITE dst={indices}, slot=0, signals=[c0(1)]
        READ src={result}, slot=1, waits=[c1 >= 1]
        QUEUE engine='load'
        GATHER dst={result}, src={indices}, indices={indices}, waits=[c0 >= 1], signals=[c1(1)]
    """
    program = byte_program(small_chip, code, 2)

    def on_the_core(*x):
        return run_on_rtl(program._chip, program._samples(np.array([x], np.int8))[0]).outputs["y"]

    assert on_the_core(-1, -2).tolist() == [[-2, -1]]
    with pytest.raises(Fault, match="an index beyond its table"):
        on_the_core(0, 2)


def test_a_table_at_an_immediate_and_limits_that_cross(small_chip):
    x = "shared.int8(base=0, shape=[7], strides=[1], at=[d0], size=[7])"
    y = x.replace("base=0", "base=8")
    code = f"""
        COUNTER c0, period=1
        COUNTER c1, period=1
        QUEUE engine='host'
        WRITE dst={x}, slot=0, signals=[c0(1)]
        READ src={y}, slot=1, waits=[c1 >= 1]
        QUEUE engine='vector'
        LUT dst={y}, src=3, table={x}, offset=2, waits=[c0 >= 1]
        LUT dst={y}, src=1, table={x}, offset=0
        RESCALE dst={y}, src={x}, bias=0, multiplier=1, shift=0, zero=0, low=5, high=-5, \
            rounding='up', signals=[c1(1)]
    """
    program = byte_program(small_chip, code, 7)
    assert_alike(compared(program, np.array([[-9, -6, -3, 0, 3, 6, 9]], np.int8)))


def test_a_sequencer_s_remainder_is_right_for_all_32_bits(small_chip):
    shape, m = core_shape(small_chip), Module()
    sequencer = Sequencer(shape, 1, Fields("vector", shape))
    m.d.sync += sequencer._kept.eq(sequencer._word)
    remainder, is_ready = sequencer._remainder(m, 1)
    random = np.random.default_rng(0)

    async def divide(bench):
        for _ in range(200):
            number = int(random.integers(1 << 32))
            length = int(random.integers(1, 1 << random.integers(1, shape.constant_bits)))
            bench.set(sequencer._accumulator, number)
            bench.set(sequencer._word, Operation.WRAP)
            bench.set(sequencer._constant, length)
            await bench.tick().repeat(WRAP_CYCLES - 1)
            assert bench.get(is_ready) and bench.get(remainder) == number % length
            await bench.tick()

    simulator = Simulator(m)
    simulator.add_clock(1e-6)
    simulator.add_testbench(divide)
    simulator.run()


def depthwise_network():
    net = Network([1, 2, 8, 8])
    wide = net.op("Relu", [net.conv(net.input, 7)], (1, 7, 8, 8))
    return net.model(net.dense(net.conv(wide, 7, group=7, strides=(2, 2)), 6)), net.samples(4)


@pytest.mark.parametrize("is_by_taps", [True, False])
def test_a_diagonal_takes_one_beat_only_if_its_weights_are_adjacent(small_chip, is_by_taps):
    """The product has 7 groups, 60 taps and 2 vectors, and the array has 3 columns."""
    x = "shared.int8(base=0, shape=[61, 7], strides=[7, 1], at=[d0, d1], size=[61, 7])"
    windows = x.replace("[d0, d1], size=[61, 7]", "[d0+d2, d1], size=[2, 7, 60]")
    strides = [1, 7] if is_by_taps else [60, 1]
    w = f"shared.int8(base=7, shape=[7, 60], strides={strides}, at=[d0, d2], size=[7, 1, 60])"
    y = "register.int32(base=0, shape=[2, 7], strides=[28, 4], at=[d0, d1], size=[2, 7])"
    sums = y.replace("size=[2, 7]", "size=[2, 7, 1]")
    code = f"""
        COUNTER c0, period=1
        COUNTER c1, period=1
        QUEUE engine='host'
        WRITE dst={x}, slot=0, signals=[c0(1)]
        READ src={y}, slot=1, waits=[c1 >= 1]
        QUEUE engine='matrix'
        MATMUL dst={sums}, x={windows}, w={w}, groups=1, depth=1, waits=[c0 >= 1], signals=[c1(1)]
    """
    ports = (Port("x", (61, 7), "int8", 0),), (Port("y", (2, 7), "int32", 1),)
    program = bitline.Program(pack(Binary(small_chip, assemble(code), *ports), []))
    result = compared(program, np.random.default_rng(0).integers(-128, 128, (1, 61, 7), np.int8))
    assert_alike(result)
    beats = 60 * ((3 if is_by_taps else 7) + 3 * 2)
    assert beats < result.rtl_cycles < beats + 200
    assert result.model_cycles == pytest.approx(result.rtl_cycles, abs=10)


@pytest.mark.long
def test_analog_arrays_with_offsets_gains_and_copies(verilator):
    chip, (model, x) = bitline.load_chip("flash-tiny", SMALL_ANALOG), depthwise_network()
    program = bitline.compile(
        model, chip, calib=x, enable=["replicate", "pn"], disable=["high-bit"]
    )
    products = [step for step in instructions(program) if isinstance(step, Matmul)]
    assert any(rect.height > rect.rows for step in products for rect in step.rects)
    assert_alike(compared(program, x, samples=2))


@pytest.mark.long
def test_digital_arrays_that_are_rewritten(verilator):
    chip, (model, x) = bitline.load_chip("sram-cim", SMALL_DIGITAL), depthwise_network()
    program = bitline.compile(model, chip, calib=x)
    assert any(isinstance(step, Setw) for step in instructions(program))
    assert_alike(compared(program, x, samples=2))


@pytest.mark.long
def test_planted_faults_are_found_where_they_act(small_chip):
    (model, x), files = small_cnn(), with_faults(verilog_files(small_chip))
    program = bitline.compile(model, small_chip, calib=x)
    assert compared(program, x, verilog=files).ok
    for fault, mnemonic in FIRST_TO_DIFFER.items():
        with switched_on(fault):
            result = compared(program, x, verilog=files)
        assert not result.ok
        assert result.first_difference.assembly.startswith(mnemonic), fault
        assert result.first_difference.rounds in ([], [0], [0, 0], [0, 0, 0])


def test_state_and_scans(small_chip):
    frames = normal(12, 1, 4, 2, 1)
    for program, x in (
        (with_state(delay_line(2), small_chip, frames), frames),
        (with_state(cell(), small_chip, normal(9, 1, 6)), normal(9, 1, 6)),
        (bitline.compile(recurrent(5), small_chip, calib=normal(2, 5, 1, 8)), normal(2, 5, 1, 8)),
    ):
        assert_alike(compared(program, x, len(x)))
