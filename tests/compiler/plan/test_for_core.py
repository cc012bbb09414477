"""The compiler's choices for a chip that is timed as the Verilog core."""

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import Network

import bitline
from bitline.compiler.graph.contract import Contract, Depthwise, DiagonalDepthwise
from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.runs import product_tile
from bitline.hardware.cost.core import core_costs

IDEAL = {"pipeline.modelled": False}
ONE_CORE = {"mesh": [1, 1], "vector.floats": False}


def convolution(shape, channels, kernel, **more):
    net = Network(shape)
    return net.model(net.conv(net.input, channels, kernel, **more)), net.samples(4)


def products(program):
    return [node for node in program._debug.graph.nodes if isinstance(node.op, Contract)]


def assert_same_outputs(program, reference, x):
    got, wanted = (each.run(x, ideal=True) for each in (program, reference))
    assert all(np.array_equal(got[name], wanted[name]) for name in wanted)


def test_other_chips_keep_the_ideal_costs():
    assert core_costs(bitline.load_chip("npu-micro"))
    assert core_costs(bitline.load_chip("npu-micro", IDEAL)) is None
    assert core_costs(bitline.load_chip("npu-edge")) is None


@pytest.mark.parametrize(
    ("shape", "channels", "kernel", "more"),
    [
        ((1, 3, 12, 12), 16, (3, 3), {}),
        ((1, 20, 6, 6), 12, (3, 3), {"dilations": (2, 2)}),
        ((1, 40, 4, 4), 8, (1, 1), {}),
        ((1, 24, 8, 8), 24, (3, 3), {"group": 24}),
        ((1, 12, 6, 6), 6, (3, 3), {"group": 3}),
    ],
)
def test_the_expected_beats_are_those_that_the_array_takes(shape, channels, kernel, more):
    model, x = convolution(shape, channels, kernel, **more)
    program = bitline.compile(model, "npu-micro", calib=x, disable=["multi-point"])
    (node,), stages = products(program), sum(program._debug.plan.groups, ())
    (stage,) = (stage for stage in stages if stage.layer == node.name)
    lengths, core = box_shape(stage.box), core_costs(program._binary.chip)
    expected = 0
    for place in np.ndindex(*(-(-n // size) for n, size in zip(lengths, stage.tile))):
        sizes = [min(size, n - i * size) for n, size, i in zip(lengths, stage.tile, place)]
        expected += core.systolic_beats(product_tile(node.nests[0], sizes))
    tag = program._debug.info.layer_names.index(node.name)
    assert program._chip.timing.layers[tag].matrix_cycles == expected


@pytest.mark.parametrize(("name", "keys"), [("flash-tiny", {}), ("sram-cim", ONE_CORE)])
def test_a_depthwise_layer_leaves_arrays_of_cells_unless_a_switch_keeps_it(name, keys, tmp_path):
    model, x = convolution((1, 20, 11, 9), 20, (3, 2), strides=(2, 1), dilations=(1, 2), group=20)
    chip = bitline.load_chip(name, keys)
    bitline.compile(model, chip, calib=x).save(tmp_path / "m.blp")
    moved = bitline.load(tmp_path / "m.blp")
    kept = bitline.compile(model, chip, calib=x, disable=["multi-point"])
    assert [type(node.op) for node in products(moved) + products(kept)] == [Depthwise, Contract]
    assert moved.profile().cycles < kept.profile().cycles
    assert moved.profile().macs == kept.profile().macs
    assert_binary_equals_graph(moved, x)
    assert_same_outputs(moved, kept, x)


def test_a_tall_kernel_over_one_channel_lies_on_its_side():
    model, x = convolution((1, 1, 40, 9), 32, (10, 3), strides=(2, 1), pads=[4, 0, 5, 2])
    program = bitline.compile(model, "npu-micro", calib=x)
    upright = bitline.compile(model, "npu-micro", calib=x, goal="memory")
    assert [node.inputs[1].shape[2:4] for node in products(program)] == [(3, 10)]
    assert program.profile().cycles < upright.profile().cycles
    assert_binary_equals_graph(program, x)
    assert_same_outputs(program, upright, x)


def test_a_depthwise_layer_s_weights_lie_by_taps_for_a_systolic_array(tmp_path):
    model, x = convolution((1, 20, 11, 9), 20, (3, 2), strides=(2, 1), dilations=(1, 2), group=20)
    bitline.compile(model, "npu-micro", calib=x).save(tmp_path / "m.blp")
    program = bitline.load(tmp_path / "m.blp")
    (node,) = products(program)
    assert type(node.op) is DiagonalDepthwise and node.inputs[1].shape == (3, 2, 20)
    assert_binary_equals_graph(program, x)
    (tmp_path / "plan.json").write_text(str(program._debug.plan))
    again = bitline.compile(model, "npu-micro", calib=x, plan=tmp_path / "plan.json")
    assert again._binary.code == program._binary.code


@pytest.mark.parametrize(("side", "tile"), [(48, (2, 16)), (24, (4, 8))])
def test_a_tile_takes_parts_of_several_rows_to_fill_register(side, tile):
    model, x = convolution((1, 8, side, side), 8, (3, 3), group=8, pads=[1, 1, 1, 1])
    program = bitline.compile(model, "npu-micro", calib=x)
    (node,), stages = products(program), sum(program._debug.plan.groups, ())
    assert [stage.tile[1:3] for stage in stages if stage.layer == node.name] == [tile]
    assert_binary_equals_graph(program, x)


@pytest.mark.parametrize(
    ("name", "channels", "group", "keys"),
    [
        ("npu-micro", 3, 3, {}),  # several points
        ("npu-micro", 8, 8, {}),  # weights by channel
        ("npu-micro", 8, 8, {"matrix.rows": 64}),  # on the vector unit
        ("flash-tiny", 2, 1, {}),  # a window of points
    ],
)
def test_a_plan_that_was_made_by_the_ideal_costs_still_applies(
    name, channels, group, keys, tmp_path
):
    model, x = convolution((1, channels, 48, 48), channels, (3, 3), group=group)
    chip = bitline.load_chip(name, keys)
    ideal = bitline.compile(model, bitline.load_chip(name, keys | IDEAL), calib=x)
    (planned,), (usual,) = products(ideal), products(bitline.compile(model, chip, calib=x))
    assert planned.op != usual.op
    (tmp_path / "plan.json").write_text(str(ideal._debug.plan))
    program = bitline.compile(model, chip, calib=x, plan=tmp_path / "plan.json")
    assert program._binary.code == ideal._binary.code


@pytest.mark.parametrize(
    ("name", "chip", "most_cycles"),
    [
        ("dscnn_kws", "npu-micro", 86_000),
        ("mobilenetv1_vww", "npu-micro", 250_000),
        ("dscnn_kws", "flash-tiny", 120_000),
    ],
)
def test_depthwise_networks_keep_their_speed(workloads, name, chip, most_cycles):
    model = workloads / f"models/mlperf_tiny/{name}_int8.tflite"
    assert bitline.compile(model, chip).profile().cycles <= most_cycles


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("seed", range(9))
def test_the_other_forms_change_no_output_on_chips_with_little_memory(seed):
    net = Network((1 + seed % 2, 1, 17 + seed, 5 + seed % 4), seed)
    channels = net.pick(3, 8, 20)
    y = net.conv(net.input, channels, (net.pick(5, 9), net.pick(1, 2)), net.pick((1, 1), (2, 1)))
    for kernel in (3, 3), net.pick((1, 4), (5, 1), (1, 1)):
        y = net.conv(y, channels, kernel, net.pick((1, 1), (1, 2)), group=channels)
        y = net.op(net.pick("Relu", "Tanh"), [y], y[1])
    model, x = net.model(y), net.samples(3)
    name, keys = [("npu-micro", {}), ("flash-tiny", {}), ("sram-cim", ONE_CORE)][seed % 3]
    keys = keys | {"vector.lanes": net.pick(6, 32), "memory.register.size": net.pick(1000, 8192)}
    keys["memory.shared.size"] = 32_000 if name == "npu-micro" else net.pick(1500, 20_000)
    options = {"calib": x, "max_error": np.inf, "goal": net.pick("latency", "latency", "memory")}
    program = bitline.compile(model, bitline.load_chip(name, keys), **options)
    assert_binary_equals_graph(program, x)
    assert_same_outputs(
        program, bitline.compile(model, bitline.load_chip(name, keys | IDEAL), **options), x
    )
