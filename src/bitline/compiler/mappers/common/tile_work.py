"""The cycles for which each way to tile a stage keeps the matrix unit and the vector unit."""

from math import prod
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.runs import product_tile
from bitline.compiler.mappers.common.tiles import Tiles, TilingProblem, product_over
from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.core import PRODUCT_WORDS, CoreCosts, core_costs
from bitline.hardware.cost.sizes import ceil_div


class UnitCycles(NamedTuple):
    """Each figure is for the whole stage."""

    matrix: Array
    vector: Array
    latency: Array  # in which a tile of results is on its way, and takes neither unit
    busy: Array  # the least in which both units can do their work


def _matrix_cycles(problem: TilingProblem, tiles: Tiles, chip: Chip) -> Array:
    total = tiles.steps * float(chip.cost.instruction_cycles)
    if problem.pass_cycles:
        return total + problem.pass_cycles * prod(
            problem.nest.shape[axis] for axis in tiles.chains[0]
        )
    roles = [problem.nest.axes(role) for role in ("group", "row", "depth", "column")]
    for times, sizes in tiles.kinds():
        shape = [product_over(sizes, axes) for axes in roles]
        port = chip.memory.shared.cost.cycles(chip.matrix.cost.streamed_read_bytes(*shape))
        total = total + times * np.maximum(chip.matrix.cost.streamed_cycles(*shape), port)
    return np.asarray(total)


def _vector_cycles(problem: TilingProblem, tiles: Tiles, chip: Chip) -> Array:
    def cycles(steps: Array, elements: int) -> Array:
        step_cycles = (
            chip.vector.cost.cycles(ceil_div(elements, steps)) + chip.cost.instruction_cycles
        )
        return np.asarray(steps * step_cycles)

    outputs = prod(problem.nest.shape[axis] for axis in tiles.chains[0] + tiles.chains[1])
    total = problem.operations * cycles(tiles.output_steps, outputs)
    if problem.unit == "vector" and problem.nest.kind != "map":
        total = total + cycles(tiles.steps, prod(problem.nest.shape))
    return np.asarray(total)


def _on_core(problem: TilingProblem, tiles: Tiles, core: CoreCosts) -> UnitCycles:
    """Count beats and decoding. The two units take turns at the port of `shared`."""
    nest, on_matrix = problem.nest, problem.unit == "matrix"
    rows, columns, depth = tiles.chains
    depth_steps = product_over(tiles.count, depth)
    matrix = vector = port = np.zeros(1)
    for times, sizes in tiles.kinds():
        beats = core.vector_beats(product_over(sizes, rows), product_over(sizes, columns))
        formulas = times / depth_steps
        vector = vector + formulas * problem.operations * core.vector_cycles(beats)
        if on_matrix:
            tile = product_tile(nest, sizes)
            if problem.pass_cycles:
                reads = tile.vectors * core.gather_beats(tile)
                cycles = core.array_cycles(tile, problem.pass_cycles)
            else:
                reads = cycles = core.systolic_beats(tile)
            matrix = matrix + times * np.maximum(cycles, PRODUCT_WORDS)
            port = port + times * reads + formulas * beats
        elif problem.unit == "vector" and nest.kind != "map":
            factors = 2 if nest.kind == "product" else 1  # each takes an access
            vector = vector + times * core.vector_cycles(
                factors * beats * product_over(sizes, depth)
            )
    latency = tiles.output_steps * (core.handover_cycles if on_matrix else 0)
    return UnitCycles(matrix, vector, latency, np.maximum(np.maximum(matrix, vector), port))


def unit_cycles(problem: TilingProblem, tiles: Tiles, chip: Chip) -> UnitCycles:
    if core := core_costs(chip):
        return _on_core(problem, tiles, core)
    on_matrix = problem.unit == "matrix"
    matrix = _matrix_cycles(problem, tiles, chip) if on_matrix else np.zeros(1)
    vector = _vector_cycles(problem, tiles, chip)
    latency = tiles.output_steps * (chip.matrix.cost.result_delay_cycles if on_matrix else 0)
    return UnitCycles(matrix, vector, latency, np.maximum(matrix, vector))
