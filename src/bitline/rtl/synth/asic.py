"""A core's area, clock and power by block, from synthesis and from the laws."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from bitline._base.files import make_folder
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.area import area_by_part_mm2, matrix_area_mm2
from bitline.hardware.laws.core_logic import control_blocks_um2
from bitline.hardware.words.shape import core_shape
from bitline.macro.tools import require
from bitline.rtl.generate import TOP, verilog_files, write_files
from bitline.rtl.scope import check_chip
from bitline.rtl.synth import cells
from bitline.rtl.synth.liberty import Library, read_library

# The block of an instance is that of the first pattern which matches the start of its path.
_BLOCKS = {
    "multipliers": r"matrix/grid",
    "cells and adders": r"matrix/array\d+/macro",
    "array buffers": r"matrix/array\d+",
    "address generators": r".*/(fields|walker)$",
    "lanes": r"vector(/|$)",
    "sequencers": r"\w+_sequencer",
    "counters": r"counters",
    "transfers": r"host|dma",
    "matrix feed": r"matrix",
    "memory ports": r"",
}
_SRAM_PARTS = "shared", "register", "code"


@dataclass(frozen=True)
class Block:
    """A figure is None if no law gives it. A block's clock is None if no path ends in it."""

    name: str
    area_mm2: float
    law_area_mm2: float | None
    clock_mhz: float | None
    power_mw: float
    law_power_mw: float | None


@dataclass(frozen=True)
class Synthesis:
    library: str
    node_nm: float
    volts: float
    blocks: list[Block]
    area_mm2: float  # of all the logic
    law_area_mm2: float
    law_sram_mm2: float  # which is not synthesized
    clock_mhz: float
    power_mw: float  # at that clock
    activity: float


def block_of(path: str) -> str:
    return next(name for name, pattern in _BLOCKS.items() if re.match(pattern, path))


def as_built(chip: Chip, library: Library, node_nm: float | None) -> Chip:
    """Return a chip in the library's technology, with the limits that its Verilog has."""
    shape = core_shape(chip)
    keys = {
        "technology.node_nm": node_nm or library.node_nm,
        "technology.volts": library.volts,
        "control.counters": shape.counters,
        "control.view_axes": shape.dims,
        "control.loop_depth": shape.loops,
    }
    return load_chip(chip, {key: value for key, value in keys.items() if value is not None})


def law_areas_mm2(chip: Chip) -> dict[str, float]:
    """Return what a chip's figures give for each block of logic."""
    parts, control = area_by_part_mm2(chip), control_blocks_um2(chip)
    areas = {x: parts["control"] * um2 / sum(control.values()) for x, um2 in control.items()}
    matrix = {} if chip.matrix.is_analog else matrix_area_mm2(chip)
    return matrix | {"lanes": parts["vector"]} | areas


def _law_energies_pj(chip: Chip) -> dict[str, float]:
    """Return the energy of a cycle in which every multiplier and every lane multiplies."""
    matrix, vector = chip.matrix, chip.vector
    energies = {"lanes": vector.cost.energy(float(vector.lanes), "mul")}
    if not matrix.holds_weights:
        energies["multipliers"] = float(matrix.cost.streamed_energy(1, matrix.rows * matrix.cols))
    return energies


def _blocks(chip: Chip, instances: Mapping[str, cells.Instance], clock_mhz: float) -> list[Block]:
    members = defaultdict[str, list[cells.Instance]](list)
    for path, instance in instances.items():
        if cells.BLACK_BOX not in path.split("/"):
            members[block_of(path)].append(instance)
        else:  # a path that ends at a black box belongs to the block around it
            members[block_of(path)].append(cells.Instance(delay_ns=instance.delay_ns))
    areas, energies, blocks = law_areas_mm2(chip), _law_energies_pj(chip), []
    for name in _BLOCKS:
        if area_um2 := sum(x.area_um2 for x in members[name]):
            delay_ns = max(x.delay_ns for x in members[name])
            block = Block(
                name,
                area_um2 / 1e6,
                areas.get(name),
                1000 / delay_ns if delay_ns else None,
                sum(x.power_mw for x in members[name]),
                energies[name] * clock_mhz / 1000 if name in energies else None,
            )
            blocks.append(block)
    return blocks


def synthesize(
    chip: Chip, folder: Path, liberty: Path | None = None, node_nm: float | None = None
) -> Synthesis:
    """Write a core's Verilog, its netlist and its longest path to a folder."""
    check_chip(chip)
    require("yosys", "sta")
    library = read_library(liberty)
    built = as_built(chip, library, node_nm)
    make_folder(folder)
    files = verilog_files(chip)
    write_files(files, folder)
    boxed = cells.with_black_boxes(chip, files)
    period_ns, instances = cells.map_to_cells(boxed, TOP, library, folder)
    blocks, parts = _blocks(built, instances, 1000 / period_ns), area_by_part_mm2(built)
    return Synthesis(
        library.name,
        built.technology.node_nm,
        built.technology.volts,
        blocks,
        area_mm2=sum(x.area_mm2 for x in blocks),
        law_area_mm2=sum(law_areas_mm2(built).values()),
        law_sram_mm2=sum(parts.get(name, 0) for name in _SRAM_PARTS),
        clock_mhz=1000 / period_ns,
        power_mw=sum(x.power_mw for x in blocks),
        activity=cells.ACTIVITY,
    )
