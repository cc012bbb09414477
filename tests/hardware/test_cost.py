"""The costs of a chip's units have one home, and a new kind of matrix unit needs one class."""

import ast
from pathlib import Path

import numpy as np
import pytest
from networks import small_cnn

import bitline
from bitline.hardware.chip.keys import documented_keys
from bitline.hardware.cost.digital import Digital
from bitline.hardware.cost.kinds import KINDS

PACKAGE = Path(bitline.__file__).parent
UNITS = ("per_cycle", "cycles", "pj", "pj_per_byte", "pj_per_op", "_mw", "_mhz")


def reads_of_rates(source):
    """Yield each place that reads a key of the chip whose name has a unit of time or energy."""
    keys = [key.split(".") for key in documented_keys() if key.endswith(UNITS)]
    # `cycles` and `pj` are names of figures too, so they count only after their section's name.
    endings = {".".join(key[-2:]) if key[-1] in ("cycles", "pj") else key[-1] for key in keys}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            if any(f".{text}".endswith(f".{ending}") for ending in endings):
                yield f"line {node.lineno}: {text}"


def test_nothing_outside_hardware_reads_a_rate_or_an_energy():
    assert len([*reads_of_rates("n / far.bytes_per_cycle + chip.vector.cycles + x.cycles")]) == 2
    # What surrounds the Verilog core takes the keys themselves, so that it tests the formulas.
    exempt = {"hardware", "rtl", "rtl.py"}
    paths = [x for x in PACKAGE.rglob("*.py") if not exempt & {*x.relative_to(PACKAGE).parts}]
    assert [f"{path}, {read}" for path in paths for read in reads_of_rates(path.read_text())] == []


def test_a_fourth_kind_of_matrix_unit_is_compiled_for_and_timed(monkeypatch):
    class Slow(Digital):
        def pass_cycles(self, columns, rows=None):
            return 100 * super().pass_cycles(columns, rows)

    monkeypatch.setitem(KINDS, "digital", Slow)
    model, x = small_cnn()
    slow = bitline.compile(model, "sram-cim", calib=x)
    slow_cycles = slow.profile().cycles
    monkeypatch.undo()
    usual = bitline.compile(model, "sram-cim", calib=x)
    assert slow_cycles > 2 * usual.profile().cycles
    assert np.array_equal(*(next(iter(p.run(x).values())) for p in (slow, usual)))


def test_costs_follow_the_chip_file():
    chip = bitline.load_chip("npu-micro")
    assert chip.vector.cost.cycles(np.array([1, 8, 9])).tolist() == [1, 1, 2]
    assert chip.memory.shared.cost.cycles(40, sharers=2) == 5
    assert chip.memory.shared.cost.bursts(40) == 3
    assert chip.cost.static_energy(1, chip.clock_mhz) == pytest.approx(1e3 * chip.core_static_mw)
