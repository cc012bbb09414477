"""Random networks on random small chips."""

import numpy as np
import onnxruntime
import pytest
from checks import assert_binary_equals_graph
from networks import random_chip, random_network, random_options

import bitline
from bitline.errors import DoesNotFit
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.codec import encode
from bitline.hardware.isa.disassemble import disassemble


def compiled(seed):
    """On the first of the seed's chips that it fits."""
    model, x = random_network(seed)
    for attempt in range(8):
        try:
            chip = random_chip(seed + 1000 * attempt)
            return model, x, bitline.compile(model, chip, calib=x, **random_options(seed, chip))
        except DoesNotFit:
            continue
    pytest.fail("it fits on none of eight chips")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60))
def test_the_binary_equals_the_integer_graph_and_follows_onnx_runtime(seed):
    model, x, program = compiled(seed)
    assert_binary_equals_graph(program, x)
    assert program.profile().host_ops == []
    session = onnxruntime.InferenceSession(model.SerializeToString())
    wanted = zip(*(session.run(None, {"x": sample}) for sample in x))
    for got, reference in zip(program.run(x, ideal=True).values(), wanted, strict=True):
        assert np.linalg.norm(got - reference) <= 0.15 * np.linalg.norm(reference)


@pytest.mark.long_cases(keep_every=11)
@pytest.mark.parametrize("seed", range(200, 220))
def test_the_least_memory_changes_no_layer(seed):
    """With `global` read-only, layers must be fused or work in place."""
    model, x = random_network(seed, tall=True)
    chip = bitline.load_chip("npu-micro", {"memory.shared.size": "8 MiB"})
    program = bitline.compile(model, chip, calib=x, goal="memory", max_error="inf")
    assert_binary_equals_graph(program, x[:3])


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("seed", range(300, 312))
def test_rewriting_arrays_changes_no_layer(seed):
    model, x = random_network(seed)
    keys = {"mesh": [4, 2], "matrix.arrays": 1 + seed % 3, "contexts": 1 + seed % 2}
    chip = bitline.load_chip("sram-cim", keys | {"matrix.rows": 1024, "matrix.cols": 8})
    assert_binary_equals_graph(bitline.compile(model, chip, calib=x, max_error="inf"), x[:3])


@pytest.mark.long_cases(keep_every=7)
@pytest.mark.parametrize("seed", range(100, 112))
def test_compiling_repeats_and_assembly_round_trips(seed):
    program = compiled(seed)[2]
    assert compiled(seed)[2]._data == program._data
    code = program._binary.code
    assert encode(assemble(disassemble(code))) == encode(code)
