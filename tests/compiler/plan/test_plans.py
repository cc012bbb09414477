import re

import pytest
from checks import assert_binary_equals_graph
from networks import chain

import bitline
from bitline.errors import DoesNotFit


def compiled(net, output, chip, keys):
    x = net.samples(3)
    chip = bitline.load_chip(chip, keys)
    return bitline.compile(net.model(output), chip, calib=x, disable=["multi-point"]), x


def stages(program):
    return [stage for group in program._debug.plan.groups for stage in group]


def test_buffers_are_reused_by_lifetime():
    shallow, deep = (
        compiled(*chain((1, 8, 32, 32), layers, 8), "npu-edge", {})[0]
        .profile()
        .peak_bytes["shared"]
        for layers in (16, 48)
    )
    assert deep < 1.2 * shallow


@pytest.mark.parametrize(("chip", "mesh"), [("npu-edge", [1, 1]), ("rram-mesh", [2, 2])])
def test_code_does_not_grow_with_pixels(chip, mesh):
    small, large = (
        compiled(*chain((1, 3, side, side), 3, 8), chip, {"mesh": mesh})[0].profile().instructions
        for side in (48, 192)
    )
    assert large < 1.3 * small


def test_a_layer_larger_than_a_core_is_cut_and_its_sums_are_joined():
    program, x = compiled(*chain((1, 40, 6, 6), 1, 40), "rram-mesh", {"matrix.arrays": 2})
    assert len({stage.core for stage in stages(program) if stage.rects}) > 3
    assert any(stage.next is not None for stage in stages(program))
    assert_binary_equals_graph(program, x)


def test_small_layers_share_one_array():
    keys = {"mesh": [1, 1], "matrix.arrays": 1}
    program, x = compiled(*chain((1, 4, 6, 6), 5, 4), "rram-mesh", keys)
    assert program.profile().arrays_used == 1
    assert_binary_equals_graph(program, x)


def test_tensors_too_large_for_shared_go_by_global():
    program, x = compiled(*chain((1, 8, 40, 40), 2, 8), "npu-edge", {"memory.shared.size": 4096})
    assert program.profile().peak_bytes["global"] > 3 * 8 * 40 * 40
    assert_binary_equals_graph(program, x)


def test_several_cores_share_a_layer():
    one, eight = (
        compiled(*chain((1, 32, 48, 48), 3, 32), "npu-multi", {"mesh": mesh})[0].profile()
        for mesh in ([1, 1], [2, 4])
    )
    assert eight.cores_used == 8 and eight.cycles < one.cycles / 3


@pytest.mark.parametrize(
    ("chip", "keys", "message"),
    [
        (
            "rram-mesh",
            {"mesh": [1, 1], "matrix.arrays": 2},
            r"4,608 weights need 4 arrays.*has 2 arrays",
        ),
        ("npu-micro", {"memory.shared.size": "16 KiB"}, r"needs \d\d\S* KiB of shared.*has 16 KiB"),
        ("npu-edge", {"memory.global.size": "2 KiB"}, r"needs \S+ KiB of global.*has 2 KiB"),
        ("npu-edge", {"memory.register.size": 2}, r"needs 8 B of register.*has 2 B"),
    ],
)
def test_a_model_that_does_not_fit_says_what_it_needs(chip, keys, message):
    with pytest.raises(DoesNotFit, match=message):
        compiled(*chain((1, 16, 32, 32), 2, 16), chip, keys)


def test_the_memory_that_an_error_asks_for_is_enough():
    with pytest.raises(DoesNotFit) as refusal:
        compiled(*chain((1, 4, 5, 5), 2, 4), "npu-micro", {"memory.shared.size": 100})
    needed = int(re.search(r"needs (\d+) B of shared", str(refusal.value))[1])
    program, x = compiled(*chain((1, 4, 5, 5), 2, 4), "npu-micro", {"memory.shared.size": needed})
    assert_binary_equals_graph(program, x)
