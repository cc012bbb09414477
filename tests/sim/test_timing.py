import numpy as np
import pytest
from networks import Network

import bitline

ONE_ARRAY = {"mesh": [1, 1], "matrix.arrays": 1}


def product(rows, columns, depth, chip="npu-edge", **keys):
    net = Network((rows, depth))
    model = net.model(net.dense(net.input, columns))
    return bitline.compile(model, bitline.load_chip(chip, keys), calib=net.samples(2)).profile()


def matrix_cycles(figures):
    return sum(layer.matrix_cycles for layer in figures.layers)


# SCALE-Sim 3.0, on a 32x32 weight-stationary array with no overlap between weight tiles.
@pytest.mark.parametrize(
    ("sizes", "cycles"),
    [
        ((32, 32, 32), 125),
        ((128, 128, 128), 3551),
        ((100, 70, 50), 1163),
        ((1, 256, 256), 6079),
        ((256, 64, 96), 2099),
    ],
)
def test_one_weight_slot_agrees_with_scale_sim(sizes, cycles):
    figures = product(*sizes, **{"matrix.weight_slots": 1})
    assert matrix_cycles(figures) == pytest.approx(cycles, rel=0.02)


def test_a_second_slot_hides_the_loading_of_weights():
    assert matrix_cycles(product(128, 128, 128)) == 16 * 128


def test_a_crossbar_pass_takes_eight_steps_of_four_conversions():
    # 16 weights are 64 pairs of cells for 16 converters, at 20 cycles each, after a read of 7.
    assert matrix_cycles(product(10, 16, 128, "rram-mesh", **ONE_ARRAY)) == 10 * (7 + 8 * 4 * 20)


@pytest.mark.parametrize("sizes", [(1, 512, 512), (512, 256, 256), (3, 5, 7)])
def test_the_bound_lies_between_the_demands_and_the_cycles(sizes):
    figures = product(*sizes)
    compute, bandwidth = np.prod(sizes) / (32 * 32), sizes[1] * sizes[2] / 8
    assert max(compute, bandwidth) <= figures.bound_cycles <= figures.cycles


def test_slower_memory_costs_time_and_dearer_memory_energy():
    usual = product(1, 256, 256)
    slow = product(1, 256, 256, **{"memory.global.bytes_per_cycle": 2})
    twice = 2 * bitline.load_chip("npu-edge").memory.global_.pj_per_byte
    dear = product(1, 256, 256, **{"memory.global.pj_per_byte": twice})
    assert 3 < slow.cycles / usual.cycles <= 4
    assert dear.energy_by_part_uj["global"] == pytest.approx(2 * usual.energy_by_part_uj["global"])
    assert dear.cycles == usual.cycles


def test_the_clock_scales_time_and_not_cycles():
    usual, slow = product(8, 8, 8), product(8, 8, 8, clock_mhz=250)
    assert (slow.cycles, slow.latency_us) == (usual.cycles, pytest.approx(4 * usual.latency_us))


def test_crossbar_layers_overlap_within_and_across_inferences(programs):
    figures = programs["rram-mesh"].profile()
    assert figures.cycles < 0.7 * matrix_cycles(figures)
    assert figures.throughput_per_s > 1.2e6 / figures.latency_us
    assert any(buffer.ring for buffer in programs["rram-mesh"]._debug.plan.buffers)


def test_weights_load_while_the_array_works():
    figures = product(256, 512, 512)
    host, weights = 256 * 512 * (1 + 2) / 8, 512 * 512 / 8  # the output may have 16 bits
    assert figures.cycles < matrix_cycles(figures) + host + weights / 4
