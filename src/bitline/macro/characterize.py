"""`macro characterize`: a read of the array and a Monte Carlo of its cell, as a chip file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.files import replacing
from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.hardware.chip.load import load_chip, stated_keys
from bitline.hardware.chip.measurements import COLUMNS
from bitline.hardware.chip.schema import Chip
from bitline.macro import estimate, ngspice, tools
from bitline.macro.checks.schematic import read_netlist
from bitline.macro.design import Macro
from bitline.macro.folder import chip_keys, open_macro
from bitline.macro.measure import Measured, measure
from bitline.macro.pricing import priced_by_circuit
from bitline.macro.spice import Netlist, SpiceError

MAX_VARIATION = 100
_TARGETS = 10  # for a cell with more levels than that
_CROWDING = 2.5  # the power that crowds those targets near 0; a tuned guess
_TABLE = "matrix.device.table"
# The circuit's own errors take the place of these. Stuck cells are defects, and stay.
_REPLACED = ("programming_sigma", "read_sigma", "drift_exponent")


@dataclass(frozen=True)
class Characterized:
    macro: Macro
    read: Measured
    chip: Chip  # as it was written

    def figures(self) -> dict[str, Any]:
        """Return the read's figures with the datasheet's, and the chip's with the macro's."""
        macro, read = self.macro, self.read
        keys = "cell_pj", "read_cycles"
        return {
            "read_ns": read.pulse_ns,
            "read_pj": read.energy_pj,
            "settling_ns": read.settling_ns,
            "datasheet": {
                "read_pj": estimate.read_pj(macro, read.pulse_ns),
                "settling_ns": estimate.settling_ns(macro),
            },
            **{key: getattr(self.chip.matrix, key) for key in keys},
            "before": {key: getattr(macro.matrix, key) for key in keys},
        }


def _targets_us(macro: Macro) -> Array:
    """Return the conductances to characterize.

    They lie closer together near 0, where most cells of a program are, and where the curves bend.
    """
    levels = 1 << macro.matrix.cell_bits
    shares = (
        np.linspace(0, 1, levels)
        if levels <= _TARGETS
        else np.linspace(0, 1, _TARGETS) ** _CROWDING
    )
    return np.asarray(shares * macro.matrix.device.g_max_us)


def _normals(count: int, samples: int, seed: int) -> Array:
    """Return draws [count, samples] with mean 0, variance 1 and, if enough, no correlation.

    Sampling error would otherwise enter the table as a bias that every cell of a chip shares.
    """
    draws = np.random.default_rng(seed).standard_normal((samples, count))
    draws -= draws.mean(axis=0)
    draws = np.linalg.qr(draws)[0] if 0 < count < samples else draws
    return np.asarray((draws / draws.std(axis=0)).T)


def _table(macro: Macro, netlist: Netlist, samples: int, variation: float, seed: int) -> Array:
    """Return the rows of the device table, from each cell without read variation and with it."""
    sources = macro.cell.variation
    targets = _targets_us(macro)
    ages = np.unique(macro.cell.ages_s)
    states = ngspice.program(macro, netlist, targets).states
    reads = np.arange(2 if any(source.each_read for source in sources.values()) else 1)
    cells = {"state": np.broadcast_to(states[:, None], (len(reads), len(ages), len(states), 1))}
    cells |= {"age": ages[:, None, None]} if ages.any() else {}
    for (name, source), draws in zip(sources.items(), _normals(len(sources), samples, seed)):
        acts = reads[:, None, None, None] if source.each_read else 1
        cells[name] = draws * source.sigma * variation * acts
    measured = ngspice.conductances_us(macro, netlist, cells)
    stored = measured[0]
    noise = measured[-1] - measured[0]
    columns = ages[:, None], targets, stored.mean(-1).clip(0), stored.std(-1), noise.std(-1)
    return np.stack(np.broadcast_arrays(*columns), axis=-1).reshape(-1, len(COLUMNS))


def _toml(chip: Chip, remarks: list[str]) -> str:
    keys = stated_keys(chip)
    rows = "".join(f"    {json.dumps(row)},\n" for row in keys.pop(_TABLE, ()))
    lines = [f"# {remark}" for remark in remarks]
    lines += [f"{key} = {_value(value)}" for key, value in keys.items()]
    if rows:
        lines += ["", f"# {', '.join(COLUMNS)}", f"{_TABLE} = [\n{rows}]"]
    return "\n".join([*lines, ""])


def _value(value: object) -> str:
    """Spell a value as TOML, which does so as JSON does but for one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _with_device_table(chip: Chip, table: Array, wire_ohms: float) -> Chip:
    rows = [[age, target, *(round(x, 6) for x in rest)] for age, target, *rest in table.tolist()]
    device = {"model": "table", "table": rows, "wire_ohms": wire_ohms}
    return load_chip(chip, {"matrix": {"device": device | dict.fromkeys(_REPLACED, 0.0)}})


def characterize(
    folder: Path, output: Path, samples: int, variation: float, seed: int
) -> Characterized:
    """Write the macro's chip with the array's read and, if analog, its errors and its wires."""
    macro = open_macro(folder)
    if not 0 <= variation <= MAX_VARIATION:
        raise BitlineError(f"--variation must be from 0 to {MAX_VARIATION}, not {variation:g}")
    tools.require("ngspice")
    try:
        netlist = read_netlist(macro, folder)
    except SpiceError as error:
        raise BitlineError(str(error)) from None
    read = measure(macro, netlist)
    chip = priced_by_circuit(macro, chip_keys(folder), read)
    remarks = [
        f"From `bitline macro characterize` of {macro.name}, with {macro.cell.name} cells.",
        f"A read settles in {read.settling_ns:.4g} ns, and matrix.read_cycles must cover that.",
        f"A pulse of {read.pulse_ns:.4g} ns on half of the rows takes {read.energy_pj:.4g} pJ.",
    ]
    if macro.cell.kind == "analog":
        table = _table(macro, netlist, samples, variation, seed)
        chip = _with_device_table(chip, table, macro.wire_ohms)
        remarks.append(
            f"The table is of {samples} cells a target, variation {variation:g}, seed {seed}."
        )
    with replacing(output) as file:
        file.write(_toml(chip, remarks).encode())
    return Characterized(macro, read, chip)
