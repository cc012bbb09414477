"""The widths and depths of a core's hardware, as they follow from its chip file."""

from dataclasses import dataclass

from bitline.hardware.chip.schema import Chip, Matrix
from bitline.hardware.isa.binary import image_bytes

OPERATION_BITS = 4
LEAST_PORT_BYTES = 8  # so that one access holds any element
_MOST_PORT_BYTES = 64  # no engine could use more, but a tall systolic array
_LEAST_CONSTANT_BITS, _MOST_ADDRESS_BITS = 24, 31
_MOST_COLUMNS_AT_ONCE = 16  # that arrays of cells hand to the accumulators
INDEX_BITS, NUMBER_BITS = 16, 32  # of a loop's index, and of a counter or an accumulator
# What a core is built with where its chip states no limit.
_AMPLE_COUNTERS, _AMPLE_AXES, _AMPLE_LOOPS, _AMPLE_WORDS = 1024, 8, 8, 1 << 18
# A product's walk has its columns, and may have an empty slot for its runs, beside x's dims.
_FURTHER_SLOTS = 2
_HOST_QUEUES = 16


def floor_power(number: float) -> int:
    """Return the largest power of two that is no greater, and at least 1."""
    return 1 << max(int(number).bit_length() - 1, 0)


def ceil_power(number: int) -> int:
    return 1 << (number - 1).bit_length()


@dataclass(frozen=True)
class CoreShape:
    shared_bytes: int  # that one access of `shared` moves, from any address
    register_bytes: int  # likewise
    lanes: int
    wide_lanes: int  # those that compute on 64 bits, and divide
    beats_ahead: int  # that a transfer may ask for before it has written the first
    matrix_sequencers: int  # products on different arrays of cells run at once
    contexts: int
    counters: int
    loops: int
    dims: int  # of a view
    local_address_bits: int
    address_bits: int  # enough for `global` too
    code_size_bytes: int  # 0 for no limit

    @property
    def beat_bytes(self) -> int:
        """The most that a transfer moves at a time."""
        return min(self.shared_bytes, self.register_bytes, _MOST_PORT_BYTES)

    def port_bytes(self, space: str) -> int:
        return {"shared": self.shared_bytes, "register": self.register_bytes}.get(
            space, self.beat_bytes
        )

    @property
    def sequencers(self) -> tuple[str, ...]:
        """Name the engine of each sequencer, in the order in which they are numbered."""
        return "host", "dma", "vector", *("matrix",) * self.matrix_sequencers

    def queues(self, engine: str) -> int:
        """Count the queues that a sequencer holds. DMA has a context's loads and its stores."""
        return {"dma": 2 * self.contexts, "host": max(self.contexts, _HOST_QUEUES)}.get(
            engine, self.contexts
        )

    def slots(self, engine: str) -> int:
        """Count the dims that an engine's address generator walks."""
        return self.dims + (_FURTHER_SLOTS if engine == "matrix" else 1)

    @property
    def target_bits(self) -> int:
        """The part of a word that names a counter, a loop or one of an engine's fields."""
        return max((self.counters + 1).bit_length(), 8 if self.dims <= _AMPLE_AXES else 9)

    @property
    def constant_bits(self) -> int:
        return max(self.address_bits + 1, _LEAST_CONSTANT_BITS)

    @property
    def word_bits(self) -> int:
        return OPERATION_BITS + self.target_bits + self.constant_bits

    @property
    def code_words(self) -> int:
        return self.code_size_bytes * 8 // self.word_bits if self.code_size_bytes else _AMPLE_WORDS


def row_bytes(matrix: Matrix) -> int:
    return image_bytes(matrix) // matrix.rows


def cell_address(matrix: Matrix, array: int, row: int) -> int:
    """Return where a row of cells starts for what writes it. Each part has whole bits."""
    row_pitch = max(ceil_power(row_bytes(matrix)), _MOST_PORT_BYTES)
    return (array * ceil_power(matrix.rows) + row) * row_pitch


def _port(rate: float, useful_bytes: int) -> int:
    return max(min(floor_power(rate), ceil_power(useful_bytes)), LEAST_PORT_BYTES)


def core_shape(chip: Chip) -> CoreShape:
    matrix, memory, control, lanes = chip.matrix, chip.memory, chip.control, chip.vector.lanes
    rows, columns, pipeline = matrix.rows, matrix.cols, chip.pipeline
    if matrix.holds_weights:
        rows, columns = 0, min(matrix.weights_per_row, _MOST_COLUMNS_AT_ONCE)
    local_bits = (max(memory.shared.size, memory.register_.size, 256) - 1).bit_length()
    far_bytes = max(memory.global_.size, cell_address(matrix, matrix.arrays, 0))
    return CoreShape(
        shared_bytes=_port(memory.shared.bytes_per_cycle, max(_MOST_PORT_BYTES, rows)),
        register_bytes=_port(memory.register_.bytes_per_cycle, 4 * max(lanes, columns)),
        lanes=lanes,
        wide_lanes=max(lanes // pipeline.lanes_for_each_wide, 1),
        beats_ahead=pipeline.beats_ahead,
        matrix_sequencers=min(matrix.arrays, pipeline.matrix_sequencers)
        if matrix.holds_weights
        else 1,
        contexts=chip.contexts,
        counters=control.counters or _AMPLE_COUNTERS,
        loops=control.loop_depth or _AMPLE_LOOPS,
        dims=control.view_axes or _AMPLE_AXES,
        local_address_bits=min(local_bits, _MOST_ADDRESS_BITS),
        address_bits=min(max((far_bytes - 1).bit_length(), local_bits), _MOST_ADDRESS_BITS),
        code_size_bytes=control.code_size,
    )
