"""The energy that Bitline charges for a read, against a transient of every cell of the array.

The chip is told the cell's voltages, and capacitances worked out from its layout and its devices.
Nothing is taken from a simulation.
"""

import numpy as np
import pytest
from networks import Network

import bitline
from bitline.hardware.cost.activity import Activity
from bitline.hardware.isa.binary import unpack_image
from bitline.macro import estimate, ngspice, transient
from bitline.macro.checks.behaviour import jobs_of
from bitline.macro.checks.replay import Replay, replayed
from bitline.macro.checks.schematic import read_netlist

ROWS, COLS = 6, 8
BITS = {"input_bits": 1, "dac.signed": False}  # so that a step is one pulse
REST_NS = 0.1


def described(preset, macro, pulse_ns):
    """Returns the macro's chip with its cell's physical figures, and a read of that length."""
    cell = macro.cell
    keys = {"clock_mhz": 1000 / pulse_ns, "matrix.read_cycles": 1}
    if cell.kind == "analog":
        keys |= {"technology.volts": cell.supply_v, "matrix.read_volts": cell.read_v}
        keys |= {"matrix.line_ff": estimate.switched_ff(macro)}
    else:  # whose law has adder trees in it, which are not drawn
        whole, empty = (estimate.read_pj(macro, pulse_ns, level=level) for level in (0.5, 0))
        keys |= {"matrix.cell_pj": whole / (ROWS * COLS), "matrix.input_share": 1.0}
        keys |= {"matrix.weight_share": 1 - empty / whole}
    return bitline.load_chip(preset, {"matrix": {"rows": ROWS, "cols": COLS, **BITS}} | keys)


def states_of(macro, netlist, levels):
    """Returns the states of cells whose levels go from 0 to 1."""
    if macro.cell.kind == "digital":
        return levels.round().astype(int)
    targets_us = np.r_[levels.ravel(), 1] * macro.matrix.device.g_max_us
    return ngspice.program(macro, netlist, targets_us).states[:-1].reshape(levels.shape)


def patterns(digital):
    random = np.random.default_rng(0)
    uniform, sparse = random.random((ROWS, COLS)), random.random((ROWS, COLS)) ** 6
    one_row = np.arange(ROWS) == 4
    for levels, on in [
        (np.ones((ROWS, COLS)), np.ones(ROWS, bool)),
        (np.zeros((ROWS, COLS)), np.arange(ROWS) > 0),
        (uniform, np.arange(ROWS) % 2 == 0),
        (np.where(one_row[:, None], sparse, uniform), one_row),
    ]:
        yield levels.round() if digital else levels, on


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("pulse_ns", [0.5, 500])
@pytest.mark.parametrize("preset", ["rram-mesh", "pcm-64", "flash-tiny", "sram-cim"])
def test_a_read_costs_what_ngspice_finds(built, preset, pulse_ns):
    folder, macro = built(preset, ROWS, COLS, BITS)
    netlist, matrix = read_netlist(macro, folder), described(preset, macro, pulse_ns).matrix
    errors = []
    for levels, on in patterns(macro.cell.kind == "digital"):
        activity = Activity(on.mean(), (on[:, None] * levels).mean())
        pass_pj = matrix.cost.pass_energy(ROWS, matrix.weights_per_row, activity).cells
        timing = transient.Timing(pulse_ns, REST_NS)
        read = transient.read(macro, netlist, states_of(macro, netlist, levels), on, timing)
        errors.append(float(pass_pj / matrix.input_steps / read.energy_pj - 1))
    print(f"{macro.cell.name}, {pulse_ns} ns:", *(f"{error:+.1%}" for error in errors))
    assert np.abs(errors).max() < 0.1


@pytest.mark.parametrize("pulse_ns", [0.5, 500])
@pytest.mark.parametrize("preset", ["rram-mesh", "pcm-64", "flash-tiny"])
def test_a_program_s_profile_has_the_energy_of_its_reads(built, tmp_path, preset, pulse_ns):
    """The layer fills one array. Each step of its input is simulated on the binary's image."""
    folder, macro = built(preset, ROWS, COLS, BITS)
    chip = bitline.load_chip(described(preset, macro, pulse_ns), {"mesh": [1, 1]})
    matrix, net = chip.matrix, Network((1, ROWS))
    model = net.model(net.dense(net.input, matrix.weights_per_row))
    calib = np.abs(net.samples(16))
    program = bitline.compile(model, chip, calib=calib, disable=["replicate"])
    program.save(tmp_path / "p.blp")
    np.savez(tmp_path / "x.npz", x=calib[:1])
    (product,) = replayed(chip, Replay(tmp_path / "p.blp", tmp_path / "x.npz")).products
    (job,) = jobs_of(matrix, product)
    netlist, timing = read_netlist(macro, folder), transient.Timing(pulse_ns, REST_NS)
    states = states_of(macro, netlist, unpack_image(matrix, job.image) / (2**matrix.cell_bits - 1))
    steps = (job.codes[0] >> step & 1 for step in range(matrix.input_steps))
    simulated_pj = sum(transient.read(macro, netlist, states, on, timing).energy_pj for on in steps)
    priced_pj = program.profile(tmp_path / "x.npz").energy_by_part_uj["matrix"] * 1e6
    print(f"{macro.cell.name}, {pulse_ns} ns: {priced_pj / simulated_pj - 1:+.1%}")
    assert priced_pj == pytest.approx(simulated_pj, rel=0.1)
