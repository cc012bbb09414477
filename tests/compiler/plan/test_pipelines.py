"""The search on chips that hold their weights: its layouts, its forms and its use of the chip."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import Network, chain, random_network

import bitline
from bitline.compiler.graph.contract import Contract, Depthwise
from bitline.compiler.graph.move import Interleave
from bitline.compiler.graph.nest import Replication
from bitline.compiler.mappers.resident import blocks, search


def compiled(network, chip, keys=None, **options):
    net, output = network
    x = np.random.default_rng(0).standard_normal((3, *net.input[1]))
    options = {"calib": x, "max_error": "inf", **options}
    program = bitline.compile(net.model(output), bitline.load_chip(chip, keys), **options)
    assert_binary_equals_graph(program, x, orders=["random"])
    return program


def stages(program):
    return [stage for group in program._debug.plan.groups for stage in group]


def operators(program, kind):
    return [node.op for node in program._debug.graph.nodes if type(node.op) is kind]


def separable(channels=96, blocks=3, side=12):
    """Depthwise and pointwise layers in turn, as in a MobileNet."""
    net = Network((1, 8, side, side))
    y = net.conv(net.input, channels, kernel=(1, 1))
    for _ in range(blocks):
        y = net.conv(net.conv(y, channels, group=channels), channels, kernel=(1, 1))
    return net, y


def thin(layers=3, image=(16, 16), channels=16):
    net = Network((1, 4, *image))
    y = net.input
    for _ in range(layers):
        y = net.conv(y, channels)
        y = net.op("Relu", [y], y[1])
    return net, y


@pytest.mark.parametrize("seed", range(40))
def test_pieces_are_counted_as_they_are_made(seed):
    random = np.random.default_rng(seed)
    groups, columns, channels = (int(random.choice([1, 2, 5, 40])) for _ in range(3))
    spread = Replication(*(int(n) for n in random.integers(1, 3, 3)))
    (nest,) = Contract(spread=spread).nests([(4, groups * channels), (groups, columns, channels)])
    matrix = bitline.load_chip("rram-mesh", {"matrix.rows": 32}).matrix
    made = Counter((x.height, x.width) for x in blocks.pieces(nest, nest.box, matrix))
    assert blocks.piece_sizes(nest, nest.box, matrix) == made


@pytest.mark.parametrize(("points", "groups"), [((2, 3), 1), ((1, 2), 4), ((3, 1), 2)])
def test_interleaving_puts_each_point_in_its_place(points, groups):
    (high, wide), channels = points, 5
    x = np.random.default_rng(0).integers(-128, 128, (2, 1, 3, 4, groups * high * wide * channels))
    y = Interleave(points, groups).evaluate([x])
    for row, column, channel in np.ndindex(y.shape[2:]):
        group, point = channel // channels, row % high * wide + column % wide
        packed = (group * high * wide + point) * channels + channel % channels
        assert np.array_equal(
            y[:, 0, row, column, channel], x[:, 0, row // high, column // wide, packed]
        )


def test_slow_converters_get_narrower_rectangles_in_spare_arrays():
    program = compiled(chain((1, 16, 8, 8), 2, 16), "rram-mesh")
    matrix = program._binary.chip.matrix
    whole_pass = matrix.cost.pass_cycles(matrix.weights_per_row)
    assert max(rect.width for s in stages(program) for rect in s.rects) < matrix.weights_per_row
    assert program.profile().cycles < 8 * whole_pass  # less than one pass for each row


def test_depthwise_layers_leave_the_arrays_to_the_others():
    keys = {"mesh": [2, 2]}
    program = compiled(separable(), "pcm-64", keys)
    assert len(operators(program, Depthwise)) == 3
    held = compiled(separable(), "pcm-64", disable=["multi-point"])
    assert not operators(held, Depthwise) and held.profile().arrays_used > 12


def test_a_window_of_points_is_rectangular_where_that_fills_an_array():
    network = thin(image=(24, 6), channels=8)  # whose rows are too short to fill one
    program = compiled(network, "pcm-64", {"mesh": [3, 2]})
    assert any(min(op.points) > 1 for op in operators(program, Interleave))
    plain = compiled(network, "pcm-64", {"mesh": [3, 2]}, disable=["multi-point"])
    assert program.profile().cycles < 0.6 * plain.profile().cycles


@pytest.mark.parametrize("network", [separable, thin])
def test_a_plan_says_which_forms_it_is_for(network, tmp_path):
    """So it serves on a larger chip too, where the search would choose other forms."""
    first = compiled(network(), "pcm-64", {"mesh": [3, 2]})
    (tmp_path / "plan.json").write_text(str(first._debug.plan))
    again = compiled(network(), "pcm-64", {"mesh": [3, 8]}, plan=tmp_path / "plan.json")
    assert again.profile().cycles == first.profile().cycles


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("seed", range(400, 412))
def test_spending_a_large_chip_changes_no_layer(seed):
    model, x = random_network(seed)
    chip = ["rram-mesh", "pcm-64", "sram-cim"][seed % 3]
    goal = ["latency", "throughput"][seed % 2]
    program = bitline.compile(model, chip, calib=x, goal=goal, max_error="inf")
    assert_binary_equals_graph(program, x[:2])


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("key", "values"),
    [("mesh", [[2, 2], [4, 4], [8, 8]]), ("chips", [1, 2, 4]), ("matrix.arrays", [1, 4, 16])],
)
def test_a_larger_chip_is_no_slower(key, values):
    chips = ({"mesh": [3, 3], key: value} for value in values)
    cycles = [compiled(thin(), "pcm-64", keys).profile().cycles for keys in chips]
    assert all(after <= 1.02 * before for before, after in pairwise(cycles)), cycles


def test_quicker_adcs_are_no_slower_where_stages_take_turns_at_the_contexts(workloads):
    def cycles(bits):
        keys = {"mesh": [1, 1], "matrix.cols": 64, "matrix.adc.count": 16, "matrix.adc.bits": bits}
        chip = bitline.load_chip("rram-mesh", keys | {"matrix.adc.kind": "sar"})
        model = workloads / "models/mlperf_tiny/dscnn_kws_int8.tflite"
        return bitline.compile(model, chip, max_error="inf").profile().cycles

    assert cycles(4) < cycles(5) < cycles(6)


def test_the_search_knows_what_its_design_will_take():
    program = compiled(separable(32), "rram-mesh", {"mesh": [4, 4]})
    best, *_ = search.rivals(search.pool(program._debug.graph, program._binary.chip, {}), "latency")
    assert best.cycles == pytest.approx(program.profile().cycles, rel=0.15)


def test_few_arrays_are_shared_so_that_none_is_idle():
    network, keys = thin(layers=5), {"mesh": [2, 1]}
    program, taller = (compiled(network, "pcm-64", keys | {"matrix.rows": n}) for n in (256, 512))
    plain = compiled(network, "pcm-64", keys, disable=["multi-point"])
    assert program.profile().arrays_used == 2
    assert taller.profile().cycles <= 1.02 * program.profile().cycles
    assert program.profile().cycles < 0.5 * plain.profile().cycles


def test_a_layer_with_signed_inputs_keeps_its_rows_for_them_in_a_shared_array():
    net, y = thin(layers=8)
    x = np.random.default_rng(0).standard_normal((32, *net.input[1]))
    program = bitline.compile(net.model(y), "flash-tiny", calib=x, max_error="inf")
    first, *others = (stage for stage in stages(program) if stage.rects)
    assert len(others) >= program._binary.chip.matrix.arrays
    assert {rect.signs for rect in first.rects} == {2}


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", ["rram-mesh", "pcm-64", "sram-cim"])
def test_no_other_goal_beats_the_one_asked_for(chip):
    network, keys = separable(32, blocks=2), {"mesh": [3, 3]}
    goals = "latency", "throughput", "energy"
    profiles = [compiled(network, chip, keys, goal=goal).profile() for goal in goals]
    figures = np.array([(x.cycles, 1 / x.throughput_per_s, x.energy_uj) for x in profiles])
    assert np.all(figures.diagonal() <= 1.02 * figures.min(axis=0)), figures
