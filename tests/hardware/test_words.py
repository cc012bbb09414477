"""Instructions as fixed-width words, and which chips are timed by them."""

from dataclasses import replace

import pytest

import bitline
from bitline.errors import BitlineError, Fault
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.container import pack, unpack
from bitline.hardware.isa.validate import validate
from bitline.hardware.words.fields import Operation
from bitline.hardware.words.program import code_bytes, encode
from bitline.hardware.words.scope import is_timed_as_core
from bitline.rtl.loader import image_of
from bitline.sim.chip import VirtualChip

ROW = "shared.int8(base={base}, shape=[1000, 64], strides=[64, 1], at=[{at}], size=[{size}])"


def binary_of(lines, engine="vector", **keys):
    code = assemble("\n".join([f"QUEUE engine='{engine}'", *lines]))
    return Binary(bitline.load_chip("npu-micro", keys), code, (), ())


def filling(count, fn="cast", args="1"):
    row = ROW.format(base=0, at="0, d0", size=64)
    return [f"LOOP count={count}", f"VEC dst={row}, fn='{fn}', args=[{args}]", "END"]


def test_no_loop_is_unrolled():
    (short,), (long,) = (encode(binary_of(filling(count))) for count in (2, 900))
    assert len(short.words) == len(long.words)
    assert [word.operation for word in long.words].count(Operation.START) == 1


def test_the_validator_counts_the_words_against_code_size():
    size = code_bytes(binary_of(filling(2)))
    validate(binary_of(filling(2), **{"control.code_size": size}))
    with pytest.raises(Fault, match=f"{size} bytes of code, and control.code_size is {size - 1}"):
        validate(binary_of(filling(2), **{"control.code_size": size - 1}))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (filling(1 << 16), "a loop has 65,536 rounds, and the limit is 65,535"),
        (filling(2, "pow", "2, 3"), r"instruction 0 \(VEC\): the core's vector unit has no pow"),
    ],
)
def test_a_program_beyond_the_core_is_refused_with_its_limit(lines, message):
    with pytest.raises(BitlineError, match=message):
        image_of(binary_of(lines))


def copy_cycles(at, **keys):
    dst = ROW.format(base=0, at="d0, d1", size="64, 64")
    src = ROW.format(base=65536, at=at, size="64, 64")
    return VirtualChip(binary_of([f"COPY dst={dst}, src={src}"], "load", **keys)).timing.cycles


def test_only_adjacent_bytes_share_a_beat():
    """Each beat reads `shared` and then writes it, and has 16 bytes or else one."""
    assert copy_cycles("d0, d1") == pytest.approx(2 * 64 * 64 / 16, abs=25)
    assert copy_cycles("d1, d0") == pytest.approx(2 * 64 * 64, abs=25)
    assert copy_cycles("d1, d0", **{"pipeline.modelled": False}) == 2 * 64 * 64 / 16


def test_a_write_holds_up_a_read_of_the_same_port():
    """Each beat reads `register` once and `shared` three times, and its write is a fifth cycle."""

    def row(scope, dtype, base):
        item_bytes = 4 if dtype == "int32" else 1
        buffer = f"base={base}, shape=[320], strides=[{item_bytes}]"
        return f"{scope}.{dtype}({buffer}, at=[d0], size=[320])"

    operands = {
        "dst": row("shared", "int8", 0),
        "src": row("register", "int32", 0),
        "bias": row("shared", "int32", 2000),
        "multiplier": row("shared", "int32", 4000),
        "shift": row("shared", "int8", 6000),
    }
    given = ", ".join(f"{name}={view}" for name, view in operands.items())
    line = f"RESCALE {given}, zero=0, low=-128, high=127, rounding='up'"
    trace = VirtualChip(binary_of([line], **{"memory.shared.bytes_per_cycle": 64})).trace
    assert (trace.done - trace.start).tolist() == [204]  # as the Verilog takes


def test_just_the_chips_that_the_core_can_be_are_timed_as_it_runs():
    one_digital = bitline.load_chip("sram-cim", {"mesh": [1, 1], "vector.floats": False})
    assert all(
        map(is_timed_as_core, [one_digital, *map(bitline.load_chip, ("npu-micro", "flash-tiny"))])
    )
    assert not any(is_timed_as_core(bitline.load_chip(x)) for x in ("npu-edge", "sram-cim"))
    stored = unpack(pack(binary_of(filling(2)), []))[0].chip
    assert is_timed_as_core(stored)
    assert not is_timed_as_core(bitline.load_chip(stored, {"mesh": [2, 1]}))


def test_a_chip_that_was_stored_without_a_pipeline_keeps_its_timing():
    binary = binary_of(filling(2))
    unmodelled = bitline.load_chip(binary.chip, {"pipeline.modelled": False})
    data = pack(replace(binary, chip=unmodelled), [])
    assert b"pipeline" not in data
    assert not is_timed_as_core(unpack(data)[0].chip)
