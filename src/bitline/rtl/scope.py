"""The chips and the programs that a generated core can take. Each refusal names its limit."""

from collections import Counter
from collections.abc import Iterator

from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary, stored_bits
from bitline.hardware.isa.census import take_census
from bitline.hardware.isa.operands import ITEM_BYTES
from bitline.hardware.isa.validate import peak_bytes
from bitline.hardware.words import arrays
from bitline.hardware.words.fields import GUARDS
from bitline.hardware.words.pipeline import SCALES_FOR_EACH_COLUMN
from bitline.hardware.words.program import Encoded, EncodedQueue
from bitline.hardware.words.shape import INDEX_BITS, CoreShape, cell_address, core_shape
from bitline.hardware.words.walk import Walk
from bitline.rtl.registers import REGION_SHIFT

MOST_LANES, MOST_MULTIPLIERS, MOST_CELLS = 128, 64 * 64, 1 << 23
MOST_GLOBAL_BYTES = 1 << 31  # that a program may use
_MOST_AXES, _MOST_COUNTERS = 16, 4096


def _chip_problems(chip: Chip) -> Iterator[str]:
    matrix, shape = chip.matrix, core_shape(chip)
    cells = matrix.rows * matrix.cols
    if chip.cores > 1:
        yield f"it has {chip.cores} cores, and the limit is one (mesh = [1, 1], chips = 1)"
    if chip.vector.floats:
        yield "its vector unit has floats, and the core's has none (vector.floats = false)"
    if chip.single_issue:
        yield "it has single_issue, and the core's engines all run at once"
    if chip.vector.cycles > 1:
        yield "the core's lanes take an operation in every cycle (vector.cycles = 1)"
    amounts = [
        ("vector.lanes", chip.vector.lanes, MOST_LANES),
        ("control.view_axes", shape.dims, _MOST_AXES),
        ("control.counters", shape.counters, _MOST_COUNTERS),
        ("memory.shared.size", chip.memory.shared.size, 1 << REGION_SHIFT),
        ("memory.register.size", chip.memory.register_.size, 1 << REGION_SHIFT),
        ("control.code_size", shape.code_size_bytes, 1 << REGION_SHIFT - 4),
    ]
    if not matrix.holds_weights:
        amounts.append(("matrix.rows times matrix.cols", cells, MOST_MULTIPLIERS))
    else:
        amounts.append(("the number of cells in its arrays", matrix.arrays * cells, MOST_CELLS))
        amounts.append(
            ("their addresses' reach", cell_address(matrix, matrix.arrays, 0), 1 << REGION_SHIFT)
        )
        if matrix.rows_summed < matrix.rows:
            yield "a macro reads all its rows at once (matrix.rows_at_once = matrix.rows)"
        if matrix.cols * stored_bits(matrix) % 8:
            yield "a row of cells must be whole bytes (matrix.cols times matrix.cell_bits)"
    for what, amount, limit in amounts:
        if amount > limit:
            yield f"{what} is {amount:,}, and the limit is {limit:,}"


def check_chip(chip: Chip) -> None:
    if problems := list(_chip_problems(chip)):
        raise BitlineError(f"{chip.name} is beyond the Verilog core: {'; '.join(problems)}")


def _walk_problems(walk: Walk, shape: CoreShape, engine: str) -> Iterator[str]:
    bits = shape.address_bits if engine in ("dma", "host") else shape.local_address_bits
    if len(walk.guards) > GUARDS:
        yield f"it pads {len(walk.guards)} axes, and the limit is {GUARDS}"
    sizes = [slot.most for slot in walk.slots] + [guard.length for guard in walk.guards]
    if max(sizes, default=0) > 1 << bits:
        yield f"a dim has {max(sizes):,} elements, and the limit is {1 << bits:,}"
    if engine == "matrix" and any(guard.operand != arrays.INPUTS for guard in walk.guards):
        yield "only x may have padding"
    if engine == "matrix" and walk.streams[2].turns:
        yield "w may not cross the end of a ring"


def _product_problems(binary: Binary, step: isa.Matmul) -> Iterator[str]:
    if step.w and binary.chip.matrix.holds_weights:
        yield "the core has no work arrays, so it cannot multiply two activations on its arrays"
    if step.settings is not None and len(binary.settings[step.settings].digital_terms):
        yield "the core has no digital terms beside its arrays: compile with --disable high-bit"
    if step.rects:
        dst, pitch = step.dst, ITEM_BYTES[step.dst.dtype]
        for dim in reversed(dst.dims[-1 - step.groups :]):
            size, is_ring = dim.size.at(()), dst.ring and dim.axis == dst.ring_axis
            if size > 1 and (is_ring or dim.step * dst.strides[dim.axis] != pitch):
                yield "the outputs of a vector must be adjacent"
            pitch *= size


def _step_problems(binary: Binary, encoded: Encoded, engine: str) -> Iterator[str]:
    step = encoded.instruction
    if max(encoded.counts, default=0) >= 1 << INDEX_BITS:
        yield f"a loop has {max(encoded.counts):,} rounds, and the limit is {2**INDEX_BITS - 1:,}"
    if isinstance(step, isa.Vec) and step.fn == "pow":
        yield "the core's vector unit has no pow"
    if isinstance(step, isa.Lut) and abs(step.offset) >= 1 << 31:
        yield "its offset has more than 32 bits"
    if isinstance(step, isa.Matmul):
        yield from _product_problems(binary, step)
    for walk, _ in encoded.starts:
        yield from _walk_problems(walk, core_shape(binary.chip), engine)


def _program_problems(binary: Binary, queues: list[EncodedQueue]) -> Iterator[str]:
    shape, census = core_shape(binary.chip), take_census(binary.code)
    if binary.code.launch:
        yield "its launches have parameters, and the core's have none"
    amounts = [
        ("control.counters", census.counters, shape.counters),
        ("control.view_axes", census.view_axes, shape.dims),
        ("control.loop_depth", census.loop_depth, shape.loops),
    ]
    for key, amount, limit in amounts:
        if amount > limit:
            yield f"it needs {key} = {amount:,}, and a chip that states none gets {limit:,}"
    if (words := sum(len(queue.words) for queue in queues)) > shape.code_words:
        yield f"it has {words:,} words of code, and the limit is {shape.code_words:,}"
    for sequencer, count in Counter(queue.sequencer for queue in queues).items():
        engine = shape.sequencers[sequencer]
        if count > shape.queues(engine):
            yield f"it has {count} {engine} queues, and the limit is {shape.queues(engine)}"
    if peak_bytes(binary)["global"] > MOST_GLOBAL_BYTES:
        yield f"it uses more than {MOST_GLOBAL_BYTES:,} bytes of global memory"
    scales = SCALES_FOR_EACH_COLUMN * binary.chip.matrix.weights_per_row
    used = (place + x.columns for x, place in arrays.scale_places(binary.code).items())
    if binary.chip.matrix.is_analog and max(used, default=0) > scales:
        yield f"the rectangles of one array have more than {scales:,} columns in all"
    for queue in queues:
        for position, step in enumerate(queue.steps):
            where = (
                f"{queue.queue}, instruction {position} ({isa.mnemonic(type(step.instruction))})"
            )
            for problem in _step_problems(binary, step, shape.sequencers[queue.sequencer]):
                yield f"{where}: {problem}"


def check_program(binary: Binary, queues: list[EncodedQueue]) -> None:
    if problem := next(_program_problems(binary, queues), None):
        raise BitlineError(f"this program is beyond the Verilog core: {problem}")
