"""What each goal and strategy gains, and that none changes a result."""

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import Network, chain

import bitline
from bitline.compiler.mappers.common.mesh import distances, traffic_bytes
from bitline.errors import DoesNotFit


def compiled(network, chip, keys=None, **options):
    net, output = network
    x = np.random.default_rng(0).standard_normal((3, *net.input[1]))
    program = bitline.compile(net.model(output), bitline.load_chip(chip, keys), calib=x, **options)
    assert_binary_equals_graph(program, x, orders=["random"])
    return program


def stages(program):
    return [stage for group in program._debug.plan.groups for stage in group]


@pytest.mark.long
def test_every_way_to_compile_gives_the_same_integers(cnn, programs):
    model, x = cnn
    (wanted,) = programs["npu-edge"].run(x).values()
    ways = [{"goal": goal} for goal in ("throughput", "memory", "energy")]
    ways += [{"effort": 3}, {"enable": ["multi-point"]}, {"disable": ["multi-point"]}]
    chips = [(chip, way) for chip in ("npu-multi", "rram-mesh", "sram-cim") for way in ways]
    for chip, options in [*chips, ("puma", {"strategy": "puma"})]:
        program = bitline.compile(model, chip, calib=x, **options)
        for order in "producers", "consumers", "random":
            (got,) = program.run(x, ideal=True, order=order).values()
            assert np.array_equal(got, wanted), (chip, options, order)


@pytest.mark.long
def test_copies_of_weights_beat_one_copy_and_overlap_beats_puma():
    network = chain((1, 16, 24, 24), 6, 16)
    plain, best, puma = (
        compiled(network, "rram-mesh", {"mesh": [4, 4]}, **options).profile()
        for options in ({"goal": "memory"}, {}, {"strategy": "puma"})
    )
    assert best.arrays_used > 4 * plain.arrays_used and best.cycles < plain.cycles / 4
    assert puma.cycles > 2.4 * best.cycles and puma.throughput_per_s > 3e6 / puma.latency_us
    assert 0 < best.throughput_per_s <= best.bound_throughput_per_s


@pytest.mark.long
def test_cores_that_exchange_most_lie_close():
    program = compiled(chain((1, 48, 8, 8), 5, 48), "rram-mesh", {"matrix.arrays": 4})
    chip = program._binary.chip
    traffic, hops = (
        traffic_bytes(program._debug.graph, program._debug.plan, chip.cores),
        distances(chip, range(chip.cores)),
    )
    assert (traffic * hops).sum() / traffic.sum() < hops.mean() / 2


def test_multi_point_fills_the_columns_of_a_depthwise_layer():
    net = Network((1, 32, 16, 16))
    network = net, net.conv(net.input, 32, group=32)
    with_it, without = (
        sum(layer.matrix_cycles for layer in compiled(network, "npu-edge", **way).profile().layers)
        for way in ({}, {"disable": ["multi-point"]})
    )
    assert with_it <= without / 2


def test_weights_load_far_ahead_of_a_layer_that_bandwidth_limits():
    net, y = chain((1, 32, 32, 32), 4, 32)
    pooled = net.op("MaxPool", [y], (1, 32, 4, 4), kernel_shape=[8, 8], strides=[8, 8])
    network = net, net.dense(pooled, 512)
    figures = compiled(network, "npu-edge").profile()
    working = sum(layer.matrix_cycles for layer in figures.layers[:-1])
    assert figures.cycles - working < 0.5 * 512 * 512 / 8  # half of the last layer's loading


def test_a_residual_sum_runs_in_the_formula_of_its_convolution():
    net, first = chain((1, 32, 8, 8), 1, 32)
    total = net.op("Add", [net.conv(first, 32), first], first[1])
    names = [stage.layer for stage in stages(compiled((net, net.dense(total, 4)), "npu-edge"))]
    assert "conv1" in names and total[0] not in names


def narrowing(layers):
    """Large tensors between a small input and a small output."""
    net, y = chain((1, 1, 32, 16), layers, 16)
    y = net.op("MaxPool", [y], (1, 16, 4, 4), kernel_shape=[8, 4], strides=[8, 4])
    return net, net.dense(y, 4)


def test_layers_of_one_shape_work_in_place():
    program = compiled(narrowing(6), "npu-micro", {"memory.shared.size": 11_000})
    assert sum(buffer.overwrites is not None for buffer in program._debug.plan.buffers) == 5


def test_fused_layers_never_hold_a_large_tensor_whole():
    net = Network((1, 2, 32, 32))
    wide = net.conv(net.conv(net.input, 16), 24)
    program = compiled((net, net.conv(wide, 2, strides=(2, 2))), "npu-micro", goal="memory")
    assert program.profile().peak_bytes["shared"] < 16 * 32 * 32


def test_a_refusal_names_the_memory_that_rolling_buffers_need():
    with pytest.raises(DoesNotFit, match="with rolling buffers") as refusal:
        compiled(narrowing(3), "npu-micro", {"memory.shared.size": 1024})
    size = int(str(refusal.value).rpartition("=")[2].rstrip(")"))
    assert size < 2 * 16 * 32 * 16
    compiled(narrowing(3), "npu-micro", {"memory.shared.size": size})


def test_a_second_chip_takes_no_layer_that_its_link_would_slow():
    net = Network((1, 512))
    network = net, net.dense(net.input, 1024)
    one, two = (compiled(network, "npu-multi", {"chips": n}).profile().cycles for n in (1, 2))
    assert two <= one


def test_the_goals_for_memory_and_energy_trade_cycles_for_them():
    network = chain((1, 32, 20, 20), 3, 32)
    fast, small, frugal = (
        compiled(network, "npu-multi", goal=goal).profile()
        for goal in ("latency", "memory", "energy")
    )
    assert (
        small.peak_bytes["shared"] < fast.peak_bytes["shared"] / 2
        and small.cycles < 4 * fast.cycles
    )
    assert frugal.energy_uj < fast.energy_uj


@pytest.mark.long
def test_more_effort_is_never_worse():
    network = chain((1, 8, 20, 20), 4, 24)
    for chip in "npu-edge", "rram-mesh":
        quick, tuned = (compiled(network, chip, effort=n).profile().cycles for n in (1, 4))
        assert tuned <= quick


SMALL_CIM = {"mesh": [2, 2], "matrix.arrays": 4, "matrix.rows": 32, "matrix.cols": 64}


def test_a_model_larger_than_the_chip_rewrites_arrays_while_others_work():
    network = chain((1, 16, 12, 12), 4, 16)
    quick, slow = (
        compiled(network, "sram-cim", SMALL_CIM | {"matrix.write_cycles": n}) for n in (1, 4)
    )
    assert all(stage.rewrites for stage in stages(quick) if stage.rects)
    rewritten = sum(len(s.rects) for s in stages(slow) if s.core == 0) * 32
    # Most of the three more cycles for each row are hidden behind products.
    assert 0 < slow.profile().cycles - quick.profile().cycles < 3 * rewritten / 2


def test_arrays_that_cannot_be_rewritten_say_how_many_chips_it_takes():
    network, fixed = chain((1, 16, 12, 12), 4, 16), SMALL_CIM | {"matrix.write_cycles": 0}
    with pytest.raises(DoesNotFit, match=r"--set chips=\d+") as refusal:
        compiled(network, "sram-cim", fixed)
    chips = int(str(refusal.value).rpartition("=")[2].rstrip(")"))
    assert compiled(network, "sram-cim", fixed | {"chips": chips}).profile().cores_used > 4


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("name", "kib"), [("dscnn_kws", 12), ("resnet8_cifar10", 28), ("mobilenetv1_vww", 44)]
)
def test_mlperf_tiny_runs_in_little_memory(workloads, name, kib):
    model = workloads / f"models/mlperf_tiny/{name}_int8.tflite"
    x = np.load(workloads / "data" / name.partition("_")[2] / "test.npz")["x"][:4]
    chip = bitline.load_chip("npu-micro", {"memory.shared.size": kib * 1024})
    fast, small = bitline.compile(model, "npu-micro"), bitline.compile(model, chip, goal="memory")
    assert np.array_equal(*fast.run(x).values(), *small.run(x).values())
    assert small.profile().cycles <= 4 * fast.profile().cycles
    assert_binary_equals_graph(small, x)


def test_shifted_kernels_give_way_where_they_do_not_fit_or_do_not_pay():
    net = Network((1, 48, 8, 64))
    wide = net, net.conv(net.conv(net.input, 2), 512)
    keys = {"mesh": [1, 1], "matrix.arrays": 2, "matrix.cols": 256}
    assert any(stage.rewrites for stage in stages(compiled(wide, "sram-cim", keys)))
    thin = chain((1, 3, 16, 16), 2, 4)
    usual, without = (
        compiled(thin, "sram-cim", goal="energy", **way).profile().energy_uj
        for way in ({}, {"disable": ["multi-point"]})
    )
    assert usual <= without
