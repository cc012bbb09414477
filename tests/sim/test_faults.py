"""The virtual chip refuses what no chip allows."""

import re
from dataclasses import replace

import numpy as np
import pytest

import bitline
from bitline.errors import Fault
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.container import pack


def view(base, at="d0", size=4):
    return f"shared.int32(base={base}, shape=[4], strides=[4], at=[{at}], size=[{size}])"


# The host writes x, the vector unit doubles it, and the host reads the result.
DOUBLE = f"""
COUNTER c0, period=1
COUNTER c1, period=1
COUNTER c2, period=1
QUEUE engine='host'
  WRITE dst={view(0)}, slot=0, waits=[c1 >= 0], signals=[c0(1)]
QUEUE engine='vector'
  VEC dst={view(16)}, fn='mul', args=[{view(0)}, 2], waits=[c0 >= 1, c2 >= 0], signals=[c1(1)]
QUEUE context=1, engine='host'
  READ src={view(16)}, slot=1, waits=[c1 >= 1], signals=[c2(1)]
"""
X = np.arange(400, dtype=np.int32).reshape(100, 4)


def run(text):
    ports = (Port("x", (4,), "int32", 0),), (Port("y", (4,), "int32", 1),)
    binary = Binary(bitline.load_chip("npu-edge"), assemble(text), *ports)
    return bitline.Program(pack(binary, [])).run(X)["y"]


def test_a_program_written_by_hand_runs():
    assert np.array_equal(run(DOUBLE), 2 * X)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("waits=[c0 >= 1, c2 >= 0]", "waits=[c2 >= 0]", "no wait puts core 0 vector queue 0"),
        ("waits=[c0 >= 1, c2 >= 0]", "waits=[c0 >= 1]", "race on byte 16 of core 0's shared"),
        ("waits=[c1 >= 0]", "waits=[]", "race on byte 0"),
        ("waits=[c1 >= 0]", "waits=[c2 >= 1]", "deadlock, in a circle of waits"),
        (", signals=[c0(1)]", "", "c0 >= 1, which no signal reaches"),
        (f"args=[{view(0)}", f"args=[{view(32)}", "read of unwritten memory"),
        (f"args=[{view(0)}", f"args=[{view(0, 'd0+1')}", "access out of range"),
        (f"dst={view(16)}", f"dst={view(2 << 20)}", "access out of range"),
        (f"args=[{view(0)}", f"args=[{view(0, size=3)}", "differ in size"),
        ("signals=[c2(1)]", "signals=[c0(1)]", "another queue also signals c0"),
    ],
)
def test_a_broken_program_faults(old, new, fault):
    assert old in DOUBLE
    with pytest.raises(Fault, match=re.escape(fault)):
        run(DOUBLE.replace(old, new))


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_no_matrix_unit_can_do_without_its_waits(programs, cnn, chip):
    binary = programs[chip]._binary
    queues = binary.code.queues
    for careless in (queue for queue in queues if queue.engine == "matrix"):
        edited = replace(careless, body=tuple(replace(step, waits=()) for step in careless.body))
        code = replace(binary.code, queues=tuple(edited if q is careless else q for q in queues))
        with pytest.raises(Fault, match=r"race|unwritten"):
            bitline.Program(pack(replace(binary, code=code), [])).run(cnn[1], ideal=True)


def test_the_chip_needs_no_debug_section(programs, cnn):
    for program in programs.values():
        stripped = bitline.Program(pack(program._binary, []))
        (got,), (wanted,) = (p.run(cnn[1], ideal=True).values() for p in (stripped, program))
        assert np.array_equal(got, wanted)
