"""Meeting the limits of `[control]` changes no result."""

from dataclasses import asdict, replace
from itertools import count, product

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from golden_programs import add_by_tiles, decoder
from networks import Network, chain, random_chip, random_network, random_options, small_cnn

import bitline
from bitline.compiler.codegen.control import within_limits
from bitline.errors import DoesNotFit, Fault
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.census import is_carrier, take_census
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.validate import views
from bitline.hardware.words.program import code_bytes
from bitline.kernel import build, register

KEYS = "counters", "waits", "view_axes", "loop_depth"


def limited(chip, **limits):
    """The chip with these limits, and no others."""
    keys = *KEYS, "code_size"
    return bitline.load_chip(chip, {f"control.{key}": limits.get(key, 0) for key in keys})


def with_code(program, code, chip):
    binary = replace(program._binary, code=code, chip=chip)
    return bitline.Program(pack(binary, program._debug.blobs))


def tightened(program, **limits):
    """The program within these limits, each raised only as far as a refusal asks."""
    for _ in range(8):
        chip = limited(program._binary.chip, **limits)
        try:
            return with_code(program, within_limits(program._binary.code, chip), chip)
        except DoesNotFit as refusal:
            ((key, needed),) = refusal.wanted.items()
            assert f"({key})" in str(refusal)
            limits[key.removeprefix("control.")] = needed
    pytest.fail(f"it still does not fit with {limits}")


def assert_same_outputs(program, reference, x):
    got, wanted = (each.run(x, ideal=True) for each in (program, reference))
    assert all(np.array_equal(got[name], wanted[name]) for name in wanted)


def steps(program):
    return [nested for queue in program._binary.code.queues for nested in queue.nested()]


def straying_axes(step, counts):
    """Count the axes on which an instruction leaves its buffers, by going through its rounds."""
    found = set()
    for index, (number, view) in product(np.ndindex(*counts), list(enumerate(views(step)))):
        for axis, length in enumerate(view.shape):
            moves = [(0, d.step * (d.size.at(index) - 1)) for d in view.dims if d.axis == axis]
            ends = [view.start[axis].at(index) + sum(corner) for corner in product(*moves)]
            if min(ends) < 0 or max(ends) >= length:
                found.add((number, axis))
    return len(found)


def random_program(seed):
    """A network without limits. Every fourth passes rows through rings, in little memory."""
    model, x = random_network(seed, tall=seed % 4 == 3)
    if seed % 4 == 3:
        chip = limited("npu-micro")
        return bitline.compile(model, chip, calib=x, goal="memory", max_error=np.inf), x
    for attempt in count():
        chip = random_chip(seed + 1000 * attempt)
        try:
            options = random_options(seed, chip)
            return bitline.compile(model, chip, calib=x, max_error=np.inf, **options), x
        except DoesNotFit:
            assert attempt < 8


def random_limits(seed):
    waits, view_axes, loop_depth = np.random.default_rng(seed).integers((1, 2, 1), (5, 7, 4))
    return {"counters": 1, "waits": waits, "view_axes": view_axes, "loop_depth": loop_depth}


@pytest.mark.long
@pytest.mark.parametrize("seed", range(32))
def test_a_random_network_with_the_fewest_counters_gives_the_same_results(seed):
    """The runs have inferences in flight, in hostile orders, and follow the check for races."""
    free, x = random_program(seed)
    program = tightened(free, **random_limits(seed))
    assert_binary_equals_graph(program, x)
    assert_same_outputs(program, free, x)
    assert program.profile().macs_on_chip == pytest.approx(free.profile().macs_on_chip, abs=1)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", ["npu-multi", "rram-mesh", "pimsim-64"])
def test_compile_meets_all_limits_at_once(chip):
    model, x = small_cnn()
    limits = {"counters": 12, "waits": 2, "view_axes": 4, "loop_depth": 1}
    free, program = (
        bitline.compile(model, limited(chip, **keys), calib=x) for keys in ({}, limits)
    )
    before, after = (asdict(take_census(each._binary.code)) for each in (free, program))
    assert any(before[key] > limit for key, limit in limits.items())
    assert all(after[key] <= limit for key, limit in limits.items())
    assert_binary_equals_graph(program, x[:3])
    assert_same_outputs(program, free, x)


def test_a_counter_is_not_shared_where_a_ring_would_then_deadlock():
    """If c1 went on from c0, the first load would wait for the VEC that waits for it."""
    view = "shared.int8(base=0, shape=[1], strides=[1], at=[d0], size=[1])"
    copy, vec = f"COPY dst={view}, src={view}", f"VEC dst={view}, fn='cast', args=[0]"
    code = assemble(f"""
        COUNTER c0, period=1
        COUNTER c1, period=4
        COUNTER c2, period=4
        QUEUE core=0, context=0, engine='load'
          LOOP count=4
            {copy}, waits=[c1 >= i0], signals=[c2(i0+1)]
          END
        QUEUE core=0, context=0, engine='vector'
          {vec}, waits=[c2 >= 1], signals=[c0(1)]
          LOOP count=4
            {vec}, waits=[c2 >= i0+1], signals=[c1(i0+1)]
          END
        QUEUE core=0, context=0, engine='store'
          {copy}, waits=[c0 >= 1]
    """)
    with pytest.raises(DoesNotFit, match="needs 3 counters"):
        within_limits(code, limited("npu-micro", counters=2))


def test_a_chip_without_limits_keeps_its_code(programs):
    binary = programs["npu-edge"]._binary
    assert within_limits(binary.code, binary.chip) is binary.code


@pytest.mark.parametrize("key", KEYS)
def test_code_beyond_a_limit_is_refused(programs, key):
    program = programs["npu-edge"]
    chip = limited("npu-edge", **{key: 1})
    code = within_limits(program._binary.code, limited("npu-edge", view_axes=3))
    with pytest.raises(Fault, match=f"control.{key} is 1"):
        with_code(program, code, chip)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(("chip", "key"), [("npu-micro", "counters"), ("flash-tiny", "view_axes")])
def test_a_limit_that_cannot_be_met_is_named_with_a_value_that_can(cnn, chip, key):
    model, x = cnn
    with pytest.raises(DoesNotFit, match=rf"has 1 \(control.{key}\); it fits with") as refusal:
        bitline.compile(model, limited(chip, **{key: 1}), calib=x)
    bitline.compile(model, bitline.load_chip(limited(chip), refusal.value.wanted), calib=x)


@pytest.mark.long
def test_code_that_is_too_long_takes_another_plan_or_is_refused(cnn):
    model, x = cnn
    size = code_bytes(bitline.compile(model, "flash-tiny", calib=x)._binary)
    chip = bitline.load_chip("flash-tiny", {"control.code_size": size - 1})
    shorter = bitline.compile(model, chip, calib=x)
    assert code_bytes(shorter._binary) < size
    assert_binary_equals_graph(shorter, x)
    with pytest.raises(DoesNotFit, match=r"\(control.code_size\); it fits with") as refusal:
        bitline.compile(model, bitline.load_chip(chip, {"control.code_size": 256}), calib=x)
    bitline.compile(model, bitline.load_chip(chip, refusal.value.wanted), calib=x)


@pytest.mark.long
def test_a_pipeline_with_more_queues_than_counters_is_planned_in_fewer_contexts():
    net, last = chain((1, 4, 8, 8), 10, 4)
    model, x = net.model(last), net.samples(4)
    free, program = (
        bitline.compile(model, limited("flash-tiny", counters=n), calib=x) for n in (0, 12)
    )
    assert len(program._binary.code.queues) <= 12 < len(free._binary.code.queues)
    assert_binary_equals_graph(program, x)


@pytest.mark.parametrize("shared_bytes", [1 << 18, 2048])
def test_padding_on_six_axes_takes_four_guards(shared_bytes):
    net = Network((2, 3, 2, 3, 2, 3))
    pads = net.constant(np.array([1, 0, 2, 1, 1, 1, 1, 1, 0, 1, 0, 2]))
    model = net.model(net.op("Pad", [net.input, pads], (4, 4, 4, 5, 3, 6)))
    x, chip = net.samples(3), bitline.load_chip("npu-edge", {"memory.shared.size": shared_bytes})
    free, program = (bitline.compile(model, limited(chip, waits=n), calib=x) for n in (0, 4))
    assert max(straying_axes(*nested) for nested in steps(free)) > 4
    assert max(straying_axes(*nested) for nested in steps(program)) == 4
    assert_binary_equals_graph(program, x)
    assert_same_outputs(program, free, x)


def test_a_tensor_of_eight_axes_is_transposed_and_summed_on_npu_micro():
    shape, order = (2, 3, 2, 2, 3, 2, 2, 3), (7, 5, 3, 1, 6, 4, 2, 0)
    net = Network(shape)
    turned = net.op("Transpose", [net.input], [shape[axis] for axis in order], perm=order)
    axes = net.constant(np.array([1, 3, 5, 7]))
    summed = net.op("ReduceSum", [turned, axes], turned[1][::2], keepdims=0)
    model, x = net.model(turned, summed), net.samples(3)
    free, program = (
        bitline.compile(model, c, calib=x) for c in (limited("npu-micro"), "npu-micro")
    )
    assert take_census(free._binary.code).view_axes > 6
    assert_binary_equals_graph(program, x)
    assert_same_outputs(program, free, x)


def test_a_kernel_meets_the_limits():
    spec, chip = (4096, "float32"), limited("npu-multi", counters=6, waits=1, loop_depth=1)
    ports = {"inputs": {"x": spec, "y": spec}, "outputs": {"z": spec}}
    program = build(add_by_tiles, chip, **ports, cores=4)
    x, y = np.random.default_rng(0).standard_normal((2, 3, 4096), np.float32)
    assert any(is_carrier(step) for step, _ in steps(program))
    assert np.array_equal(program.run({"x": x, "y": y})["z"], x + y)


def test_a_kernel_inside_a_model_meets_the_limits():
    register(
        "acme.Plus", add_by_tiles, np.add, tiling=lambda _: {"block_dim": 2}, keep_schedule=True
    )
    net = Network((1024,))
    doubled = net.op("Add", [net.input, net.input], (1024,))
    model = net.model(net.op("Relu", [net.op("Plus", [doubled, net.input], (1024,))], (1024,)))
    model.graph.node[1].domain = "acme"
    model.opset_import.add(domain="acme", version=1)
    x, chips = net.samples(3), (limited("npu-multi"), limited("npu-multi", counters=8, waits=1))
    free, program = (bitline.compile(model, chip, calib=x) for chip in chips)
    assert_same_outputs(program, free, x)


def test_a_language_model_meets_the_limits():
    free = decoder("npu-multi", "llama").profile()
    chip = limited("npu-multi", counters=8, waits=2, view_axes=4)
    assert decoder(chip, "llama").profile().cycles == pytest.approx(free.cycles, rel=0.05)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("dscnn_kws", "npu-micro"),
        ("resnet8_cifar10", "npu-micro"),
        ("mobilenetv1_vww", "npu-micro"),
        ("autoencoder_toycar", "npu-micro"),
        ("dscnn_kws", "flash-tiny"),
    ],
)
def test_the_limits_of_the_presets_cost_under_a_hundredth(workloads, name, chip):
    model = workloads / f"models/mlperf_tiny/{name}_int8.tflite"
    free, program = (bitline.compile(model, each) for each in (limited(chip), chip))
    assert program._binary.chip.control.is_finite
    assert program.profile().cycles <= 1.01 * free.profile().cycles
    assert program.profile().throughput_per_s >= 0.99 * free.profile().throughput_per_s
    shape = program._binary.inputs[0].shape
    assert_same_outputs(
        program, free, np.random.default_rng(0).integers(-128, 128, (3, *shape), np.int8)
    )
