"""The cycles and the energy of each event, before any waiting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.cost.sizes import ceil_div
from bitline.hardware.isa.instructions import Instruction, Lut, Matmul, Reduce, Rescale, Setw, Vec
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import FLOATS, OPCODE, OPERANDS, Decoded, working_steps
from bitline.sim.timing import measure as m
from bitline.sim.timing import resources as r
from bitline.sim.timing.energy import Multiplied


@dataclass(frozen=True)
class Costs:
    table: Array  # with the columns that `resources` names
    matrix_cycles: Array
    energy_pj: dict[str, Array]  # by part of the chip, without the products, which follow the data
    multiplied: Multiplied
    macs: Array  # of the matrix unit
    scope_bytes: dict[str, Array]  # read and written


_RESULT, _SOURCE, _WEIGHTS = range(3)  # the first operands of an instruction, as columns
# What one vector costs in a step on arrays, or one element in a step of the vector unit.
_PASS_FIELDS = "cycles", "vector_unit_pj", "macs"
_PASS = np.dtype([(name, float) for name in (*_PASS_FIELDS, "digital_cycles")])


def per_vector(program: Decoded) -> Array:
    """Return what one vector costs in each step on arrays, and one element on the vector unit.

    The digital terms take the vector unit's time and energy, after the arrays' passes. To split
    inputs, it looks at each once, and fetches a row of weights for each high part there may be.
    """
    chip = program.binary.chip

    @cache
    def pass_cycles(rects: tuple[tuple[int, int, int], ...], weight_bits: int) -> float:
        array, rows, columns = np.array(rects).T
        unit = chip.matrix.for_weight_bits(weight_bits).cost
        return float(np.bincount(array, unit.pass_cycles(columns, rows)).max())

    result = np.zeros(len(program.steps), _PASS)
    result["vector_unit_pj"] = _element_energies(program)
    for costs, step in zip(result, program.steps):
        if not (isinstance(matmul := step.instruction, Matmul) and matmul.rects):
            continue
        sizes = tuple((rect.array, rect.height, rect.width) for rect in matmul.rects)
        costs["cycles"] = pass_cycles(sizes, matmul.weight_bits)
        costs["macs"] = sum(rect.rows * rect.columns for rect in matmul.rects)
        if matmul.settings is not None:
            settings = program.binary.settings[matmul.settings]
            split = [rect for rect in matmul.rects if settings.high_count(rect)]
            fetched = sum(settings.high_count(rect) * rect.columns for rect in split)
            looked_at = sum(rows for _, rows in {(rect.input, rect.rows) for rect in split})
            terms = len(settings.digital_terms) + fetched + looked_at
            vector_unit, shared = chip.vector.cost, chip.memory.shared.cost
            costs["digital_cycles"] = vector_unit.cycles(terms)
            costs["cycles"] += costs["digital_cycles"]
            costs["vector_unit_pj"] = vector_unit.energy(terms, "mad") + shared.energy(fetched)
    return result


def _function_of(instruction: Instruction) -> str:
    """Return the function of VEC that costs what an instruction does for one element."""
    if isinstance(instruction, Vec):
        return instruction.fn
    multiplies = isinstance(instruction, Reduce) and instruction.times is not None
    return "mad" if multiplies or isinstance(instruction, Rescale) else "add"


def _element_energies(program: Decoded) -> Array:
    """Return the picojoules for one element of each step of the vector unit, and 0 elsewhere."""
    unit, energies = program.binary.chip.vector.cost, np.zeros(len(program.steps))
    in_floats = program.tables.steps[:, FLOATS].tolist()
    for number, step in enumerate(program.steps):
        if step.queue.engine == "vector":
            computes_floats = in_floats[number] and not isinstance(step.instruction, Lut)
            energies[number] = unit.energy(1.0, _function_of(step.instruction), computes_floats)
    return energies


def cost(
    program: Decoded,
    events: Events,
    resources: r.Resources,
    passes: Array,
    choices: Sequence[int] | None = None,
) -> Costs:
    """Return the costs of all events. `passes` is the result of `per_vector`.

    An event that is skipped costs only its issue. Without `choices`, the stated ones hold.
    """
    chip, step = program.binary.chip, events.step
    works = working_steps(program, choices)[step]
    work = m.measure(program, events, works)
    on_matrix, on_vector, on_host = (
        (program.engines == x)[step] & works for x in ("matrix", "vector", "host")
    )
    size_bytes = work[:, m.BYTES : m.BYTES + OPERANDS]
    vectors = work[:, m.VECTORS]
    table = np.zeros((len(step), r.BUS + 1), np.int64)
    energy: dict[str, Array] = {}

    cycles, vector_unit_pj, array_macs = (passes[name][step] * vectors for name in _PASS_FIELDS)
    streams = on_matrix & (passes["cycles"][step] == 0)  # its weights come from `shared`
    shape = np.maximum(work[streams, : m.BYTES], 1).T
    matrix_cycles = cycles.astype(np.int64)
    matrix_cycles[streams] = chip.matrix.cost.streamed_cycles(*shape)
    weights = shape[[m.GROUPS, m.DEPTH, m.COLUMNS]].prod(axis=0)
    by_step = np.bincount(step, vectors, len(passes))
    multiplied = Multiplied(by_step, step[streams], shape[m.VECTORS], weights)
    read_bytes = chip.matrix.cost.streamed_read_bytes(*shape)
    size_bytes[streams, _SOURCE] = read_bytes - size_bytes[streams, _WEIGHTS]
    # Each tile of rows after the first reads the accumulators and writes them back.
    size_bytes[streams, _RESULT] *= 2 * ceil_div(work[streams, m.DEPTH], chip.matrix.rows) - 1
    table[on_matrix, r.LATENCY] = chip.matrix.cost.result_delay_cycles
    energy["vector"] = vector_unit_pj

    level, scope_bytes = resources.scope[step], {}
    for number, scope in enumerate(SCOPES):
        memory, touched = chip.memory[scope].cost, size_bytes * (level == number)
        scope_bytes[str(scope)] = touched.sum(axis=1)
        energy[scope] = memory.energy(scope_bytes[scope])
        if scope == "global":
            table[:, r.PORT : r.MESH] += work[:, m.BURSTS :] * (level == number)
        else:
            table[:, r.PORT : r.MESH] += memory.bursts(touched)
    table[on_matrix, r.PORT] = 0  # the matrix unit has its own path to the accumulators

    moved = np.where(level[:, _SOURCE] >= 0, size_bytes[:, _SOURCE], size_bytes[:, _RESULT])
    links = (
        (chip.mesh_link.cost, resources.mesh_hops[step]),
        (chip.chip_link.cost, resources.chip_hops[step]),
        (chip.host_link.cost, on_host * (moved > 0)),
    )
    energy["links"] = sum((link.energy(moved * hops) for link, hops in links), moved * 0.0)
    table[:, r.LATENCY] += sum(link.delay_cycles(hops) for link, hops in links)
    table[:, r.LATENCY] += (level == 0).any(axis=1) * chip.memory.global_.cost.delay_cycles
    table[~works, r.LATENCY] = 0
    table[:, r.MESH] = chip.mesh_link.cost.whole_cycles(moved)
    table[:, r.CHIPS] = chip.chip_link.cost.whole_cycles(moved)
    table[:, r.BUS] = chip.memory.global_.cost.bursts(moved)
    rewrites = program.tables.steps[step, OPCODE] == Setw.opcode
    rows_written = rewrites * size_bytes[:, _RESULT] * chip.matrix.rows
    energy["matrix"] = chip.matrix.cost.rewrite_energy(rows_written)
    table[:, r.ENGINE] = resources.engine[step]
    table[:, r.CYCLES] = (
        chip.cost.instruction_cycles
        + matrix_cycles
        + chip.matrix.cost.rewrite_cycles(rows_written)
        + on_vector * chip.vector.cost.cycles(vectors)
        + on_host * chip.host_link.cost.whole_cycles(moved)
    )
    dense = work[:, : m.BYTES].prod(axis=1)
    macs = np.where(streams, dense, array_macs)
    return Costs(table, matrix_cycles, energy, multiplied, macs, scope_bytes)
