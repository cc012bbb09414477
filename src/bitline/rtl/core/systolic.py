"""A systolic matrix unit. Weights stay in the grid, inputs go across it, and sums go down.

A tile's weights enter as inputs do, and each column keeps those that are marked as its. So a new
tile follows the last vector of the old one with no gap. One beat may also hold a whole diagonal:
each row then keeps its input in the column of its own number, and clears its other cells.
"""

from amaranth import Cat, Elaboratable, Module, Mux, Signal, Value, signed

from bitline.hardware.chip.schema import Matrix
from bitline.hardware.words.fields import BY_WEIGHTS, DIAGONAL, DIAGONAL_AT_ONCE, DTYPES
from bitline.hardware.words.shape import NUMBER_BITS, CoreShape
from bitline.rtl.core.fields import Fields
from bitline.rtl.core.memories import Port
from bitline.rtl.core.parts import (
    REGISTER,
    data_register,
    delayed,
    lanes_below,
    lanes_between,
    wire,
)
from bitline.rtl.core.walker import Walker

_FACTOR = signed(9)  # which holds an int8 or a uint8


class Grid(Elaboratable):
    """`sums` are those of the `inputs` of `latency` cycles ago."""

    def __init__(self, rows: int, columns: int) -> None:
        self.inputs = [data_register(_FACTOR, f"input{row}") for row in range(rows)]
        self.loads = Signal(rows)  # a bit for each input that is a weight, for `column`
        self.column = Signal(range(max(columns, 2)))
        self.loads_diagonal = Signal()  # each input is a weight, for the column of its own number
        self.sums = [Signal(signed(NUMBER_BITS), name=f"sum{n}") for n in range(columns)]
        self.latency = rows + columns - 1

    def elaborate(self, _: object) -> Module:
        m, columns = Module(), len(self.sums)

        def later(name: str, value: Value, cycles: int) -> Value:
            return delayed(m, name, value, cycles, resets=False)

        # An input reaches the cell of row r and column c after r + c cycles, and so does its mark.
        marks, diagonals = [self.column], [self.loads_diagonal]
        for cycle in range(1, self.latency):
            marks.append(later(f"mark{cycle}", marks[-1], 1))
            diagonals.append(later(f"diagonal{cycle}", diagonals[-1], 1))
        above: list[Value] = [0] * columns
        for row, entering in enumerate(self.inputs):
            x = later(f"skew{row}", entering, row)
            loads = later(f"loads_skew{row}", self.loads[row], row)
            for column in range(columns):
                cell = f"{row}_{column}"
                weight = data_register(_FACTOR, f"weight{cell}")
                with m.If(diagonals[row + column]):
                    m.d.sync += weight.eq(x if row == column else 0)
                with m.Elif(loads & (marks[row + column] == column)):
                    m.d.sync += weight.eq(x)
                partial = data_register(signed(17 + row.bit_length()), f"partial{cell}")
                m.d.sync += partial.eq(above[column] + x * weight)
                above[column] = partial
                if column + 1 < columns:
                    x, loads = later(f"x{cell}", x, 1), later(f"loads{cell}", loads, 1)
        for column, (output, bottom) in enumerate(zip(self.sums, above)):
            m.d.comb += output.eq(later(f"deskew{column}", bottom, columns - 1 - column))
        return m


class Systolic(Elaboratable):
    def __init__(self, matrix: Matrix, shape: CoreShape) -> None:
        self.fields = fields = Fields("matrix", shape)
        self.units = [fields]
        slots, bits = shape.slots("matrix"), shape.local_address_bits
        lanes, chunks = max(matrix.rows, matrix.cols), {0: "chunk", 1: "run"}
        self._walker = Walker(fields, slots, 3, bits, chunks, lanes)
        self._grid = Grid(matrix.rows, matrix.cols)
        self._loading = fields.add("loading", 2).now
        self._level = fields.add("level", range(slots)).now  # the slots inside it count vectors
        self._summed = fields.add("summed", slots).now  # a bit for each slot that is summed over
        self._pitch, self._row_pitch = (fields.add(x, bits).now for x in ("pitch", "row_pitch"))
        self._keep = fields.add("keep", signed(NUMBER_BITS)).now
        self._fill = fields.add("operand1_value", _FACTOR).now
        self.read = Port("matrix_read", shape, matrix.rows)
        self.totals = Port("matrix_totals", shape, 4 * matrix.cols)
        self.write = Port("matrix_write", shape, 4 * matrix.cols)
        self.writer = Signal()  # the number of the unit that writes, of which there is one

    def _load(self, m: Module) -> tuple[Value, Signal, Signal, Value]:
        """Go through a new tile's weights. Return whether, and the column, row and offset.

        Each read starts as many bytes early as brings its weight into the lane of its row.
        """
        walker = self._walker
        is_loaded = Signal()
        column = Signal.like(self._grid.column, name="column")
        row = Signal.like(walker.lanes, name="row")
        across = Signal.like(self._pitch, name="across")
        down = Signal.like(self._pitch, name="down")
        loads = wire(m, "loads", walker.begins(self._level) & ~is_loaded)
        with m.If(loads & self.read.granted):
            with m.If((self._loading == BY_WEIGHTS) & (row + 1 < walker.counts[1])):
                m.d.sync += [row.eq(row + 1), down.eq(down + self._row_pitch - 1)]
            with m.Elif((self._loading != DIAGONAL_AT_ONCE) & (column + 1 < walker.counts[0])):
                m.d.sync += [row.eq(0), down.eq(0), column.eq(column + 1)]
                m.d.sync += across.eq(across + self._pitch - (self._loading == DIAGONAL))
            with m.Else():
                m.d.sync += [x.eq(0) for x in (row, down, column, across)]
                m.d.sync += is_loaded.eq(1)
        with m.If(walker.advance):
            m.d.sync += is_loaded.eq(0)
        return loads, column, row, across + down

    def _feed(self, m: Module) -> None:
        """Read a beat of weights or a vector, and give it to the grid two cycles later."""
        walker, read, grid, rows = self._walker, self.read, self._grid, len(self._grid.inputs)
        _, x, w = walker.operands
        loads, column, row, offset = self._load(m)
        is_at_once = self._loading == DIAGONAL_AT_ONCE
        is_diagonal = is_at_once | (self._loading == DIAGONAL)
        m.d.comb += [
            walker.lanes.eq(Mux(is_diagonal, walker.counts[0], walker.counts[1])),
            walker.advance.eq(read.granted & ~loads),
            read.valid.eq(walker.busy),
            read.space.eq(Mux(loads, w.space, x.space)),
            read.address.eq(Mux(loads, w.address + offset, x.address)),
        ]
        lone = Mux(is_diagonal, column, row)
        is_lone = (self._loading == DIAGONAL) | (self._loading == BY_WEIGHTS)
        first = Mux(loads, lone, x.first)
        stop = Mux(loads, Mux(is_lone, lone + 1, walker.lanes), x.stop)
        is_read = delayed(m, "is_read", lanes_between(first, stop, rows))
        is_used = delayed(m, "is_used", lanes_below(Mux(loads, 0, walker.lanes), rows))
        is_int8 = Mux(loads, w.dtype, x.dtype) == DTYPES.index("int8")
        is_signed = delayed(m, "is_signed", is_int8)
        for number, entering in enumerate(grid.inputs):
            byte = read.data.word_select(number, 8)
            padding = Mux(is_used[number], self._fill, 0)
            m.d.sync += entering.eq(Mux(is_read[number], Cat(byte, byte[-1] & is_signed), padding))
        # Where weights come one at a time, the rows above keep those that they have just got.
        loaded_rows = Mux(loads & read.granted, ~lanes_below(row, rows), 0)
        m.d.comb += grid.loads.eq(delayed(m, "loaded_rows", loaded_rows, 2))
        m.d.comb += grid.column.eq(delayed(m, "loaded_column", column, 2))
        loads_diagonal = loads & read.granted & is_at_once
        m.d.comb += grid.loads_diagonal.eq(delayed(m, "loaded_diagonal", loads_diagonal, 2))

    def _accumulate(self, m: Module) -> None:
        """Read the accumulators a cycle before the sums come, and write them back."""
        walker, write, result = self._walker, self.write, self._walker.operands[0]
        adds = (self._keep > 0) | (self._summed & ~walker.at_first).any()
        parts = {
            "address": result.address,
            "count": walker.counts[0],
            "valid": walker.advance,
            "adds": adds,
            "last": walker.last,
        }
        cycles = self._grid.latency + 1
        early = {
            name: delayed(m, f"beat_{name}", x, cycles, resets=name == "valid")
            for name, x in parts.items()
        }
        now = {name: delayed(m, f"summed_{name}", x) for name, x in early.items()}
        before = wire(m, "before", Mux(now["adds"], self.totals.data, 0))
        sums = [
            (x + before.word_select(n, NUMBER_BITS))[:NUMBER_BITS]
            for n, x in enumerate(self._grid.sums)
        ]
        m.d.comb += [
            self.totals.address.eq(early["address"]),
            write.valid.eq(now["valid"]),
            write.space.eq(REGISTER),
            write.address.eq(now["address"]),
            write.data.eq(Cat(sums)),
            write.mask.eq(lanes_below(4 * now["count"], len(write.mask))),
            self.fields.done.eq(now["valid"] & now["last"]),
        ]

    def elaborate(self, _: object) -> Module:
        m, fields = Module(), self.fields
        m.submodules.fields = fields
        m.submodules.walker = self._walker
        m.submodules.grid = self._grid
        self._feed(m)
        self._accumulate(m)
        m.d.comb += fields.take.eq(fields.pending & ~self._walker.busy)
        return m
