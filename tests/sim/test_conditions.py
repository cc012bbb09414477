"""Instructions that a launch's parameters, or a flag that the chip has computed, may skip."""

import numpy as np
import pytest

import bitline
from bitline.errors import Fault
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.disassemble import disassemble
from bitline.sim.timing.overlap import Launched

SIZE = 640


def view(base, step="d0"):
    return f"shared.int32(base={base}, shape=[{SIZE}], strides=[4], at=[{step}], size=[{SIZE}])"


def scalar(dtype, base):
    return f"shared.{dtype}(base={base}, shape=[1], strides=[4], at=[0], size=[])"


X, Y, SQUARE = view(0), view(4096), view(8192)
FLAG, OTHER = scalar("bool", 12288), scalar("bool", 12292)
WHEN = f"when=[choice(0, {FLAG})]"
# y is 5, and gains the square of x if x's first element is positive.
TEXT = f"""
LAUNCH p0 < 2
CHOICES 0
COUNTER c0, period=1
COUNTER c1, period=1
COUNTER c2, period=1
QUEUE engine='host'
  WRITE dst={X}, slot=0, waits=[c1 >= 0], signals=[c0(1)]
QUEUE engine='vector'
  VEC dst={FLAG}, fn='lt', args=[0, {scalar("int32", 0)}], waits=[c0 >= 1, c2 >= 0]
  VEC dst={OTHER}, fn='cast', args=[1]
  VEC dst={Y}, fn='cast', args=[5]
  VEC dst={Y}, fn='neg', args=[{Y}], when=[1 <= p0 <= 1]
  VEC dst={SQUARE}, fn='mul', args=[{X}, {X}], {WHEN}
  VEC dst={Y}, fn='add', args=[{Y}, {SQUARE}], signals=[c1(1)], {WHEN}
QUEUE context=1, engine='host'
  READ src={Y}, slot=1, waits=[c1 >= 1], signals=[c2(1)]
"""
INPUTS = np.random.default_rng(0).integers(-9, 9, (50, SIZE), np.int32)


def program(text, chip="npu-edge"):
    ports = (Port("x", (SIZE,), "int32", 0),), (Port("y", (SIZE,), "int32", 1),)
    return bitline.Program(pack(Binary(bitline.load_chip(chip), assemble(text), *ports), []))


@pytest.mark.parametrize("order", ["consumers", "producers", "random"])
def test_each_sample_makes_its_own_choice(order):
    got = program(TEXT).run(INPUTS, order=order)["y"]
    np.testing.assert_array_equal(got, 5 + (INPUTS[:, :1] > 0) * INPUTS**2)


def test_conditions_round_trip():
    code = program(TEXT)._binary.code
    assert assemble(disassemble(code)) == code == assemble(TEXT)


def test_a_skipped_instruction_costs_only_its_issue():
    chip = program(TEXT)._chip
    lines = [line for line in TEXT.splitlines() if "when=" not in line]
    bare = program("\n".join(lines).replace("args=[5]", "args=[5], signals=[c1(1)]"))
    skipped, chosen, negated = (
        chip.timer.in_turn([Launched(*launch)], 1, chip.activities)[0]
        for launch in (([0], [0]), ([0], [1]), ([1], [0]))
    )
    assert skipped == bare.profile().cycles + 3 and chosen > negated > skipped
    stated = program(TEXT).profile()
    assert stated.cycles == skipped
    for part in "vector", "shared":
        assert stated.energy_by_part_uj[part] == pytest.approx(
            bare.profile().energy_by_part_uj[part]
        )


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (f"signals=[c1(1)], {WHEN}", "signals=[c1(1)]", "may run when .* is skipped"),
        (f"args=[{Y}, {SQUARE}]", f"args=[{X}, {SQUARE}]", "READ.* may run when"),
        ("args=[5]", "args=[5], when=[0 <= p0 <= 0]", "may run when"),
        (f"signals=[c1(1)], {WHEN}", f"signals=[c1(1)], when=[choice(0, {OTHER})]", "disagrees"),
        (f"{X}], {WHEN}", f"{X}], when=[choice(0, {scalar('bool', 12296)})]", "unwritten memory"),
        ("waits=[c0 >= 1, c2 >= 0]", "waits=[c0 >= 1]", "race"),
        ("CHOICES 0", "", "choice is not declared"),
        ("1 <= p0", "1 <= p1", "p1 is not declared"),
        (f"{X}], {WHEN}", f"{X}], when=[choice(0, {X})]", "one bool"),
        ("slot=1,", f"slot=1, {WHEN},", "the core that reads it"),
    ],
)
def test_a_program_that_some_choice_would_break_faults(old, new, fault):
    assert old in TEXT
    with pytest.raises(Fault, match=fault):
        program(TEXT.replace(old, new)).run(INPUTS)


def test_the_verilog_core_takes_no_conditions():
    with pytest.raises(Fault, match="take no conditions"):
        program(TEXT, "npu-micro")
