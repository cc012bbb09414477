"""`macro characterize`: a Monte Carlo of the cell in ngspice, as a `table` device model."""

import json
from pathlib import Path

import numpy as np

from bitline._base.files import replacing
from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.hardware.chip.keys import describe, flatten
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.measurements import COLUMNS
from bitline.hardware.chip.schema import Chip
from bitline.macro import ngspice, tools
from bitline.macro.checks.schematic import read_netlist
from bitline.macro.design import Macro
from bitline.macro.folder import open_macro
from bitline.macro.spice import Netlist, SpiceError

MAX_VARIATION = 100
_TARGETS = 10  # for a cell with more levels than that
_CROWDING = 2.5  # the power that crowds those targets near 0; a tuned guess
_TABLE = "matrix.device.table"
# The circuit's own errors take the place of these. Stuck cells are defects, and stay.
_REPLACED = ("programming_sigma", "read_sigma", "drift_exponent")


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


def _toml(chip: Chip, remark: str) -> str:
    keys = dict(flatten(describe(chip)))
    rows = "".join(f"    {json.dumps(row)},\n" for row in keys.pop(_TABLE))
    lines = [f"# {remark}", *(f"{key} = {_value(value)}" for key, value in keys.items())]
    return "\n".join([*lines, "", f"# {', '.join(COLUMNS)}", f"{_TABLE} = [\n{rows}]", ""])


def _value(value: object) -> str:
    """Spell a value as TOML, which does so as JSON does but for one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def characterize(folder: Path, output: Path, samples: int, variation: float, seed: int) -> Chip:
    """Write the macro's chip with the cell's errors and the layout's wires, and return it."""
    macro = open_macro(folder)
    if macro.cell.kind == "digital":
        raise BitlineError(
            f"{macro.name} is digital, so its sums are exact and its chip has no device model: "
            "characterize the macro of an analog chip, such as rram-mesh"
        )
    if not 0 <= variation <= MAX_VARIATION:
        raise BitlineError(f"--variation must be from 0 to {MAX_VARIATION}, not {variation:g}")
    tools.require("ngspice")
    try:
        table = _table(macro, read_netlist(macro, folder), samples, variation, seed)
    except SpiceError as error:
        raise BitlineError(str(error)) from None
    rows = [[age, target, *(round(x, 6) for x in rest)] for age, target, *rest in table.tolist()]
    device = {"model": "table", "table": rows, "wire_ohms": macro.wire_ohms}
    chip = load_chip(macro.chip, {"matrix": {"device": device | dict.fromkeys(_REPLACED, 0.0)}})
    remark = (
        f"From `bitline macro characterize` of {macro.name}: {samples} {macro.cell.name} cells a "
        f"target, variation {variation:g}, seed {seed}."
    )
    with replacing(output) as file:
        file.write(_toml(chip, remark).encode())
    return chip
