"""The bound is one that no schedule beats, and the cycles above it are all accounted for."""

from dataclasses import replace
from pathlib import Path

import pytest
from golden_programs import decoder
from networks import Network, chain, random_network, small_cnn

import bitline
from bitline.errors import BitlineError
from bitline.explore.critical_path import LayerWork, critical_path_cycles
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.flow import Feed, LayerFlow

CHIPS = "npu-edge", "npu-multi", "npu-micro", "sram-cim", "rram-mesh", "flash-tiny", "pimsim-64"
FAST = {
    "issue_cycles": 1,
    "memory.global.bytes_per_cycle": 4096,
    "memory.shared.bytes_per_cycle": 4096,
    "host_link.bytes_per_cycle": 4096,
}


def profile(model, chip, keys=None, **options):
    figures = bitline.compile(model, bitline.load_chip(chip, keys or {}), **options).profile()
    assert_adds_up(figures)
    return figures


def assert_adds_up(figures):
    demands, above = figures.bound_demands_cycles, figures.above_bound_cycles
    assert figures.bound_cycles == demands[figures.bound_set_by] == max(demands.values())
    assert figures.bound_cycles <= figures.cycles
    assert sum(above.values()) == figures.cycles - figures.bound_cycles
    assert all(cycles > 0 for cycles in above.values())


def dense_layers(count):
    net = Network((1, 16))
    y = net.input
    for _ in range(count):
        y = net.op("Relu", [net.dense(y, 16)], (1, 16))
    return net.model(y)


def test_layers_that_stream_overlap_and_one_that_needs_all_its_input_waits():
    work = [LayerWork(matrix_cycles=100), LayerWork(vector_cycles=80), LayerWork(matrix_cycles=1)]
    work.append(LayerWork(vector_cycles=50))

    def cycles(need, is_used_up=True):
        feeds = Feed(0, "some", True, is_used_up), Feed(1, need), Feed(2, "some")
        return critical_path_cycles([LayerFlow(), *(LayerFlow((x,)) for x in feeds)], work)

    assert cycles("some") == 80 + 50
    assert cycles("all") == 100 + 50
    assert cycles("all", is_used_up=False) == 80 + 50


@pytest.mark.parametrize(
    # On rram-mesh, one column takes a read of 7 cycles and eight conversions of 20. On npu-edge, a
    # tile of 32 rows streams, and its result comes 94 cycles later. The rescale takes one more.
    ("chip", "layer_cycles"),
    [("rram-mesh", 7 + 8 * 20 + 1), ("npu-edge", 32 + 94 + 1)],
)
def test_each_layer_of_a_chain_adds_a_pass_to_the_critical_path(chip, layer_cycles):
    short, long = (profile(dense_layers(count), chip) for count in (4, 10))
    assert long.bound_set_by == "critical path"
    assert long.bound_cycles - short.bound_cycles == pytest.approx(6 * layer_cycles, abs=6)
    assert long.bound_throughput_per_s > 2e9 / long.bound_cycles  # inferences may overlap


def test_work_without_products_falls_on_the_vector_unit():
    net = Network((1, 64, 32, 32))
    pooled = net.op("MaxPool", [net.input], (1, 64, 28, 28), kernel_shape=[5, 5])
    figures = profile(net.model(pooled), "npu-edge")
    assert figures.bound_demands_cycles["vector unit"] == 64 * 28 * 28 * (25 - 1) // 64


@pytest.mark.parametrize("chip", ["npu-multi", "rram-mesh"])
def test_the_bound_is_the_same_for_every_schedule(chip):
    net, y = chain((1, 48, 8, 8), 2, 48)
    ways = [{"goal": goal} for goal in ("latency", "throughput", "memory")]
    ways += [{"cores": (0, 0, 1, 0)}]
    found = [profile(net.model(y), chip, disable=["multi-point"], **way) for way in ways]
    assert len({figures.cycles for figures in found}) > 1
    assert all(x.bound_demands_cycles == found[0].bound_demands_cycles for x in found)


@pytest.mark.long_cases(keep_every=7)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(3))
def test_no_schedule_beats_the_bound_of_another_even_where_moving_data_is_free(chip, seed):
    model, _ = random_network(10 * seed + CHIPS.index(chip))
    keys = {} if chip in ("npu-micro", "flash-tiny") else FAST
    found = [profile(model, chip, keys, goal=goal) for goal in ("latency", "throughput")]
    assert max(x.bound_cycles for x in found) <= min(x.cycles for x in found)


@pytest.mark.parametrize("chip", ["sram-cim", "rram-mesh", "npu-multi"])
def test_a_language_models_layers_follow_one_another(chip):
    figures = decoder(chip, "llama").profile()
    assert_adds_up(figures)
    matrices = 4 * 2 + 1
    least_pass_cycles = 1 if chip == "sram-cim" else 126
    assert figures.bound_demands_cycles["critical path"] >= matrices * least_pass_cycles


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({"mesh_link.bytes_per_cycle": 0.05}, "mesh link"),
        ({"mesh_link.latency_cycles": 5000}, "latency"),
        ({"vector.cycles": 500}, "vector unit"),
        ({"matrix.adc.cycles": 2000}, "matrix unit"),
    ],
)
def test_the_cycles_above_the_bound_go_to_the_part_that_was_made_slow(keys, part):
    program = bitline.compile(small_cnn()[0], "rram-mesh")
    slow = replace(program._binary, chip=bitline.load_chip("rram-mesh", keys))
    figures = bitline.Program(pack(slow, [])).profile()
    assert_adds_up(figures)
    assert figures.above_bound_cycles[part] > (figures.cycles - figures.bound_cycles) / 2


def test_programs_without_a_flow_have_the_other_demands():
    stored = sorted((Path(__file__).parents[1] / "hardware" / "stored").glob("*.blp"))
    assert stored
    for path in stored:
        figures = bitline.load(path).profile()
        assert_adds_up(figures)
        assert figures.bound_cycles > figures.bound_demands_cycles["critical path"] == 0


def test_a_flow_that_runs_backwards_is_refused():
    binary = bitline.compile(dense_layers(1), "npu-edge")._binary
    with pytest.raises(BitlineError, match="header is malformed"):
        bitline.Program(pack(replace(binary, flow=(LayerFlow((Feed(0, "all"),)),)), []))
