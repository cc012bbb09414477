"""The code generator alone: its addresses, its waits and its array images. Nothing here runs."""

from itertools import combinations

import numpy as np
import pytest
from networks import Network

import bitline
from bitline.compiler.codegen import generate
from bitline.compiler.codegen.builder import ProgramBuilder
from bitline.compiler.codegen.memory import allocate
from bitline.compiler.codegen.pending import Allocation
from bitline.compiler.driver.request import first_variant, read_request
from bitline.compiler.mappers import plans
from bitline.errors import DoesNotFit
from bitline.hardware.isa.binary import unpack_image


def live(first, last, size_bytes):
    name = f"groups {first} to {last}"
    return Allocation(
        name, "shared", 0, "int8", (int(size_bytes),), first_group=first, last_group=last
    )


@pytest.mark.parametrize("seed", range(5))
def test_allocations_that_are_live_together_share_no_byte(seed):
    random = np.random.default_rng(seed)
    working = [
        live(first, first + random.integers(4), random.integers(1, 500))
        for first in random.integers(20, size=60)
    ]
    constant = Allocation("table", "shared", 0, "int8", (100,), data=bytes(100))
    allocate([*working, constant], bitline.load_chip("npu-edge"))

    taken = {x: set(range(x.address, x.address + x.size_bytes)) for x in [*working, constant]}
    for a, b in combinations(working, 2):
        if a.first_group <= b.last_group and b.first_group <= a.last_group:
            assert taken[a].isdisjoint(taken[b])
    assert all(taken[constant].isdisjoint(taken[x]) for x in working)
    assert max(map(max, taken.values())) < sum(x.size_bytes for x in working) / 2


def test_memory_runs_out_only_for_allocations_that_are_live_together():
    chip = bitline.load_chip("npu-edge")
    size_bytes = chip.memory.shared.size
    allocate([live(0, 1, size_bytes), live(2, 3, size_bytes)], chip)
    with pytest.raises(DoesNotFit) as refusal:
        allocate([live(0, 1, size_bytes), live(1, 3, size_bytes)], chip)
    assert refusal.value.wanted == {"memory.shared.size": 2 * size_bytes}


def awaited(builder):
    """Return, for each instruction, the numbers of the instructions whose signals it waits for."""
    builder.finish(launch=())
    signaller = {
        signal.counter: number
        for number, pending in enumerate(builder.instructions)
        for signal in pending.signals
    }
    return [{signaller[wait.counter] for wait in pending.waits} for pending in builder.instructions]


def test_readers_wait_for_writers_and_writers_for_readers_in_other_queues():
    builder = ProgramBuilder(bitline.load_chip("npu-edge"))
    source = builder.constant("global", 0, "int8", "n", (64,), np.arange(64))
    # State is never given away, so no wait here comes from bytes that are reused.
    copied, first, second, apart = (builder.state("shared", 0, "int8", n=64) for _ in range(4))
    builder.send(copied, source)
    builder.vec("neg", copied, to=first)
    builder.vec("abs", first, to=second)
    builder.send(apart, source)

    copy, negation, absolute, other_copy = awaited(builder)
    assert negation == {0}
    assert copy == {1}  # the next inference must not overwrite what this one still reads
    assert absolute == set()  # its input comes from its own queue
    assert other_copy == set()


def test_a_writer_of_reused_bytes_waits_for_their_last_reader():
    builder = ProgramBuilder(bitline.load_chip("npu-edge"))
    source = builder.constant("global", 0, "int8", "n", (64,), np.arange(64))
    result = builder.state("shared", 0, "int8", n=64)
    earlier = builder.fetch(source, core=0)
    builder.vec("neg", earlier, to=result)
    later = builder.fetch(source, core=0)

    waits = awaited(builder)
    assert later.allocation.address == earlier.allocation.address
    assert waits[2] == {1}


def test_array_images_hold_each_weight_of_a_layer_that_spans_several_arrays():
    net = Network((1, 300))
    model = net.model(net.dense(net.input, 70))
    request = read_request(model, "sram-cim")
    chip, matrix = request.chip, request.chip.matrix
    graph = first_variant(model, net.samples(4)[:, 0], request)
    plan = next(plans(graph, chip, request.options))
    images = generate(graph, plan, chip).binary.images
    assert len(images) > 1

    held = np.zeros((300, 70), np.int64)
    worths = 1 << (matrix.cell_bits * np.arange(matrix.cells_per_weight))
    for stage in (stage for group in plan.groups for stage in group):
        (first_output, _), (first_input, _) = stage.box[-2:]
        for rect in stage.rects:
            # A digital array holds two's complement, with the lowest bits in the first cell.
            cells = unpack_image(matrix, images[stage.core, rect.array])
            values = (cells.reshape(matrix.rows, -1, len(worths)) @ worths).astype(np.int8)
            row, column = first_input + rect.input, first_output + rect.output
            part = values[rect.row :, rect.column :][: rect.rows, : rect.columns]
            held[row : row + rect.rows, column : column + rect.columns] += part
    (dense,) = (node for node in graph.nodes if node.macs)
    np.testing.assert_array_equal(held.T, dense.inputs[1].data[0])
