"""The search on chips that stream their weights: what it fuses, and its use of the chip."""

from itertools import pairwise

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import Network, chain, inverted_residuals, random_network

import bitline
from bitline.compiler.graph.contract import Depthwise
from bitline.compiler.plan import work


def compiled(network, chip, keys=None, **options):
    net, output = network
    x = np.random.default_rng(0).standard_normal((3, *net.input[1]))
    program = bitline.compile(net.model(output), bitline.load_chip(chip, keys), calib=x, **options)
    assert_binary_equals_graph(program, x[:2], orders=["random"])
    return program


def in_global(program):
    """Return the tensors that go through `global`, other than constants and the host's."""
    graph = program._debug.graph
    stored = {graph.by_name[x.tensor] for x in program._debug.plan.buffers if x.scope == "global"}
    return {x.name for x in stored - {work.holder(port.node) for port in graph.outputs} if x.inputs}


def cores(program):
    return {stage.core for group in program._debug.plan.groups for stage in group}


def attention(tokens, heads=2, width=32):
    net = Network((1, heads, tokens, width))
    keys = net.op("Transpose", [net.input], (), perm=(0, 1, 3, 2))
    scaled = net.op("Mul", [net.input, net.constant(np.float32(1 / width))], ())
    weights = net.op("Softmax", [net.op("MatMul", [scaled, keys], ())], ())
    return net, net.op("MatMul", [weights, net.input], net.input[1])


def test_expanded_tensors_pass_by_rows_and_both_units_work_at_once():
    # One expanded tensor is larger than `shared`.
    network, keys = inverted_residuals(side=56, blocks=1), {"memory.shared.size": "256 KiB"}
    fused = compiled(network, "npu-edge", keys)
    in_turn = compiled(network, "npu-edge", keys | {"contexts": 1})
    assert not in_global(fused)
    assert fused.profile().cycles < 0.85 * in_turn.profile().cycles


def test_a_gated_block_gives_the_same_integers_on_any_number_of_cores():
    network = inverted_residuals(side=14, blocks=2, gated=True)
    x = np.random.default_rng(1).standard_normal((2, *network[0].input[1]))
    one, *others = (compiled(network, "npu-multi", {"mesh": [n, 2]}).run(x) for n in (1, 4))
    assert all(np.array_equal(one[name], other[name]) for other in others for name in one)


@pytest.mark.parametrize("chip", ["npu-edge", "npu-multi"])
def test_a_depthwise_layer_in_16_bits_takes_one_pass(chip):
    network, wide = inverted_residuals(side=14, blocks=1), {"conv2": {"precision": "int16"}}
    program = compiled(network, chip, layers=wide)
    (layer,) = (x for x in program._debug.graph.nodes if isinstance(x.op, Depthwise))
    assert layer.inputs[0].dtype == "int16"
    x = np.random.default_rng(1).standard_normal((2, *network[0].input[1]))
    in_two = compiled(network, chip, layers=wide, disable=["multi-point"])
    assert not any(isinstance(x.op, Depthwise) for x in in_two._debug.graph.nodes)
    assert np.array_equal(*(next(iter(p.run(x).values())) for p in (program, in_two)))


def test_a_chain_by_channels_can_pass_on_a_tensor_that_is_also_an_output():
    # Its first slice is an output, and the last shares a queue with it.
    model, x = random_network(84)
    assert len(model.graph.output) == 2
    assert_binary_equals_graph(bitline.compile(model, "npu-micro", calib=x), x[:2])


def test_a_product_in_16_bits_loads_its_weights_once():
    net = Network((64, 512))
    network, keys = (net, net.dense(net.input, 2048)), {"memory.shared.size": "512 KiB"}
    program = compiled(network, "npu-edge", keys, layers={"gemm0": {"precision": "int16"}})
    assert program.profile().cycles < 1.5 * 512 * 2048 / 8


def test_neither_the_scores_nor_the_code_of_attention_grow_with_its_square():
    keys = {"memory.shared.size": "256 KiB"}
    short, long = (compiled(attention(n), "npu-edge", keys, max_error=np.inf) for n in (384, 768))
    assert long.profile().peak_bytes["global"] < 768 * 768 / 2
    assert len(long._chip.program.steps) < 1.3 * len(short._chip.program.steps)


def test_cores_share_a_sum_where_a_layer_has_few_results():
    net = Network((1, 4096))
    program = compiled(
        (net, net.dense(net.input, 32)), "npu-multi", {"memory.global.bytes_per_cycle": 256}
    )
    assert any(stage.next is not None for group in program._debug.plan.groups for stage in group)


@pytest.mark.long
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("mesh", [[1, 1], [2, 1], [2, 4], [8, 8]]),
        ("chips", [1, 2, 4]),
        ("memory.shared.size", ["16 KiB", "64 KiB", "256 KiB"]),
        ("memory.global.bytes_per_cycle", [16, 64, 256]),
    ],
)
def test_a_larger_chip_is_no_slower(key, values):
    network = inverted_residuals(side=14, blocks=2)
    cycles = [compiled(network, "npu-multi", {key: value}).profile().cycles for value in values]
    assert all(after <= 1.02 * before for before, after in pairwise(cycles)), cycles


def test_each_goal_is_best_at_its_own_figure():
    goals = "latency", "throughput", "energy"
    programs = [compiled(chain((1, 32, 8, 8), 8, 32), "npu-multi", goal=goal) for goal in goals]
    profiles = [program.profile() for program in programs]
    figures = np.array([(x.cycles, 1 / x.throughput_per_s, x.energy_uj) for x in profiles])
    assert np.all(figures.diagonal() <= 1.02 * figures.min(axis=0)), figures
    assert profiles[1].throughput_per_s > 1.3 * profiles[0].throughput_per_s
    assert len(cores(programs[2])) < len(cores(programs[1]))


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize("seed", range(500, 512))
def test_a_plan_says_which_forms_it_is_for(seed, tmp_path):
    model, x = random_network(seed, tall=seed % 2)
    chip = bitline.load_chip(
        ["npu-edge", "npu-multi"][seed % 4 // 2], {"matrix.cols": 32 << seed % 3}
    )
    options = {"calib": x, "max_error": np.inf, "goal": ["latency", "throughput"][seed % 3 == 0]}
    first = bitline.compile(model, chip, **options)
    assert_binary_equals_graph(first, x[:2], orders=["random"])
    (tmp_path / "plan.json").write_text(str(first._debug.plan))
    again = bitline.compile(model, chip, plan=tmp_path / "plan.json", **options)
    assert again._binary.code == first._binary.code
