"""The cycles and the energy of each event, before any waiting."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bitline._types import Array
from bitline.hardware.chip import costs
from bitline.hardware.chip.costs import ceil_div
from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.instructions import Matmul, Setw
from bitline.sim import measure as m
from bitline.sim import resources as r
from bitline.sim.events import Events
from bitline.sim.tables import OPERANDS, Decoded


@dataclass(frozen=True)
class Costs:
    table: Array  # with the columns that `resources` names
    matrix_cycles: Array
    energy_pj: dict[str, Array]  # by part of the chip
    macs: Array  # of the matrix unit
    scope_bytes: dict[str, Array]  # read and written


def per_vector(program: Decoded) -> Array:
    """For each step on arrays: cycles; energy in cells, converters and digital terms; products.

    The terms take the vector unit's time and energy, after the arrays' passes. To split inputs,
    it looks at each once, and fetches a row of weights for each high part that there may be.
    """
    chip, matrix = program.binary.chip, program.binary.chip.matrix

    @cache
    def of_rects(rects: tuple[tuple[int, int, int], ...]) -> tuple[float, ...]:
        array, rows, columns = np.array(rects).T
        busiest = np.bincount(array, costs.pass_cycles(matrix, columns)).max()
        return busiest, *(pj.sum() for pj in costs.pass_pj(matrix, rows, columns)), 0

    result = np.zeros((len(program.steps), 5))
    for row, step in zip(result, program.steps):
        if isinstance(own := step.instruction, Matmul) and own.rects:
            row[:4] = of_rects(tuple((rect.array, rect.height, rect.width) for rect in own.rects))
            row[4] = sum(rect.rows * rect.columns for rect in own.rects)
            if own.settings is not None:
                settings = program.binary.settings[own.settings]
                split = [rect for rect in own.rects if settings.high_count(rect)]
                fetched = sum(settings.high_count(rect) * rect.columns for rect in split)
                looked_at = sum(rows for _, rows in {(rect.input, rect.rows) for rect in split})
                terms = len(settings.digital_terms) + fetched + looked_at
                row[0] += costs.vector_cycles(chip, terms)
                row[3] = terms * chip.vector.pj_per_op + fetched * chip.memory.shared.pj_per_byte
    return result


def cost(program: Decoded, events: Events, resources: r.Resources, passes: Array) -> Costs:
    """`passes` is the result of `per_vector`."""
    chip, step, work = program.binary.chip, events.step, m.measure(program, events)
    engine = np.array([s.queue.engine for s in program.steps], str)
    on_matrix, on_vector, on_host = ((engine == x)[step] for x in ("matrix", "vector", "host"))
    size_bytes = work[:, m.BYTES : m.BYTES + OPERANDS]
    vectors = work[:, m.VECTORS]
    table = np.zeros((len(step), r.BUS + 1), np.int64)
    energy: dict[str, Array] = {}

    cycles, cells_pj, adc_pj, terms_pj = passes[step, :4].T * vectors
    streams = on_matrix & (passes[step, 0] == 0)  # its weights come from `shared`
    shape = np.maximum(work[streams, : m.BYTES], 1).T
    matrix_cycles = cycles.astype(np.int64)
    matrix_cycles[streams] = costs.streamed_cycles(chip.matrix, *shape)
    cells_pj[streams] = costs.streamed_pj(chip.matrix, shape[1], shape[[0, 2, 3]].prod(axis=0))
    energy |= {"matrix": cells_pj} | ({"adc": adc_pj} if chip.matrix.holds_weights else {})
    size_bytes[streams, 1] = costs.streamed_read_bytes(chip.matrix, *shape) - size_bytes[streams, 2]
    # Each tile of rows after the first reads the accumulators and writes them back.
    size_bytes[streams, 0] *= 2 * ceil_div(work[streams, m.DEPTH], chip.matrix.rows) - 1
    if not chip.matrix.holds_weights and chip.matrix.weight_slots > 1:
        table[on_matrix, r.LATENCY] = costs.systolic_skew_cycles(chip.matrix)
    energy["vector"] = on_vector * vectors * chip.vector.pj_per_op + terms_pj

    level, scope_bytes = resources.scope[step], {}
    for own, scope in enumerate(SCOPES):
        memory, touched = chip.memory[scope], size_bytes * (level == own)
        scope_bytes[str(scope)] = touched.sum(axis=1)
        energy[scope] = scope_bytes[scope] * memory.pj_per_byte
        if scope == "global":
            table[:, r.PORT : r.MESH] += work[:, m.BURSTS :] * (level == own)
        else:
            table[:, r.PORT : r.MESH] += ceil_div(touched, memory.bytes_per_cycle)
    table[on_matrix, r.PORT] = 0  # the matrix unit has its own path to the accumulators

    moved = np.where(level[:, 1] >= 0, size_bytes[:, 1], size_bytes[:, 0])
    links = (
        (chip.mesh_link, resources.mesh_hops[step]),
        (chip.chip_link, resources.chip_hops[step]),
        (chip.host_link, on_host * (moved > 0)),
    )
    energy["links"] = sum((moved * hops * link.pj_per_byte for link, hops in links), moved * 0.0)
    table[:, r.LATENCY] += sum(hops * link.latency_cycles for link, hops in links)
    table[:, r.LATENCY] += (level == 0).any(axis=1) * chip.memory.global_.latency_cycles
    table[:, r.MESH] = ceil_div(moved, chip.mesh_link.bytes_per_cycle)
    table[:, r.CHIPS] = ceil_div(moved, chip.chip_link.bytes_per_cycle)
    table[:, r.BUS] = ceil_div(moved, chip.memory.global_.bytes_per_cycle)
    rewrites = np.array([isinstance(s.instruction, Setw) for s in program.steps], bool)[step]
    rows_written = rewrites * size_bytes[:, 0] * chip.matrix.rows
    energy["matrix"] = energy["matrix"] + rows_written * chip.matrix.cols * chip.matrix.write_pj
    table[:, r.ENGINE] = resources.engine[step]
    table[:, r.CYCLES] = (
        chip.issue_cycles
        + matrix_cycles
        + rows_written * chip.matrix.write_cycles
        + on_vector * costs.vector_cycles(chip, vectors)
        + on_host * ceil_div(moved, chip.host_link.bytes_per_cycle)
    )
    dense = work[:, : m.BYTES].prod(axis=1)
    macs = np.where(streams, dense, passes[step, 4] * vectors)
    return Costs(table, matrix_cycles, energy, macs, scope_bytes)
