"""One array of cells: its macro, with the registers that feed it and that hold its sums.

A window says which rows and columns a round uses. It moves on with the round's data, from the
sequencer's fields to the gathering of inputs, to the pass, and to the writing of sums.
"""

from amaranth import Cat, ClockSignal, Const, Instance, Module, Mux, ResetSignal, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from bitline.hardware.chip.cells import OFFSET
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.binary import stored_bits
from bitline.hardware.words.pipeline import SCALE_BITS, SCALES_FOR_EACH_COLUMN
from bitline.hardware.words.shape import NUMBER_BITS, CoreShape, row_bytes
from bitline.hardware.words.walk import Window
from bitline.rtl.core import sram
from bitline.rtl.core.parts import (
    delayed,
    lanes_between,
    picked,
    rotated_down,
    rotated_up,
    total,
    widened,
    wire,
)

WINDOW_PARTS = Window._fields[1:]
_ANALOG_SUM_BITS = 64
WindowSignals = dict[str, Signal]


def scale_count(matrix: Matrix) -> int:
    return SCALES_FOR_EACH_COLUMN * matrix.weights_per_row


def input_lanes(shape: CoreShape) -> int:
    return max(shape.shared_bytes, shape.register_bytes)


def output_lanes(shape: CoreShape) -> int:
    return shape.register_bytes // 4


class Array(wiring.Component):
    def __init__(self, matrix: Matrix, shape: CoreShape, macro_name: str) -> None:
        self._matrix, self._shape, self._macro_name = matrix, shape, macro_name
        self._bits = bits = max(shape.local_address_bits, scale_count(matrix).bit_length()) + 1
        ports = {
            # From the sequencer.
            "choose": In(1),
            "forget": In(1),
            "put": In(len(WINDOW_PARTS)),
            "value": In(bits),
            # Each of these moves the window, and its data, one stage on.
            "take": In(1),
            "hand_over": In(1),
            "latch": In(1),
            "is_computing": Out(1),
            # A run of inputs, with the place of its first in the vector.
            "capture": In(1),
            "input_place": In(bits),
            "input_count": In(range(input_lanes(shape) + 1)),
            "inputs": In(8 * input_lanes(shape)),
            "is_signed": In(1),
            # A run of outputs, whose sums come a cycle later.
            "output_place": In(bits),
            "sums": Out(NUMBER_BITS * output_lanes(shape)),
            # A row of cells, and an analog column's scale.
            "write": In(1),
            "write_row": In(range(max(matrix.rows, 2))),
            "write_bytes": In(8 * row_bytes(matrix)),
            "written": Out(1),
            "write_scale": In(1),
            "scale_place": In(bits),
            "scale": In(NUMBER_BITS),
        }
        super().__init__(ports)

    def _windows(self, m: Module) -> list[WindowSignals]:
        """Return the window of each stage. An array that a round does not use has no columns."""
        stages = "next", "gather", "pass", "held"
        windows = [
            {x: Signal(self._bits, name=f"{stage}_{x}") for x in WINDOW_PARTS} for stage in stages
        ]
        for part, puts in zip(WINDOW_PARTS, self.put):
            with m.If(self.choose | self.forget):
                m.d.sync += windows[0][part].eq(0)
            with m.Elif(puts):
                m.d.sync += windows[0][part].eq(self.value)
        for moves, before, after in zip(
            (self.take, self.hand_over, self.latch), windows, windows[1:]
        ):
            with m.If(moves):
                m.d.sync += [after[part].eq(before[part]) for part in WINDOW_PARTS]
        return windows[1:]

    def _gather(self, m: Module, window: WindowSignals) -> tuple[list[Signal], Signal]:
        """Keep the inputs that fall into the window. Return those of the pass, and their sum."""
        rows, lanes = self._matrix.rows, input_lanes(self._shape)
        start = wire(m, "start", self.input_place - window["input"])
        stop = start + self.input_count
        first = wire(m, "first", Mux(start < 0, 0, start)[: self._bits])
        stop = wire(m, "stop", Mux(stop < 0, 0, Mux(stop > window["rows"], window["rows"], stop)))
        takes = wire(
            m, "takes", lanes_between(window["row"] + first, window["row"] + stop[:], rows)
        )
        aligned = wire(m, "aligned", rotated_up(self.inputs, window["row"] + start))
        gathered = [Signal(8, name=f"gathered{row}") for row in range(rows)]
        driven = [Signal(8, name=f"driven{row}") for row in range(rows)]
        gathered_sum = Signal(NUMBER_BITS)
        driven_sum = Signal(NUMBER_BITS)
        with m.If(self.hand_over):
            m.d.sync += [x.eq(y) for x, y in zip([*driven, driven_sum], [*gathered, gathered_sum])]
            m.d.sync += [x.eq(0) for x in (*gathered, gathered_sum)]
        with m.Elif(self.capture):
            for row, byte in enumerate(gathered):
                with m.If(takes[row]):
                    m.d.sync += byte.eq(aligned.word_select(row % lanes, 8))
            if self._matrix.is_analog and not self._matrix.paired:
                counts = lanes_between(
                    (first - start)[:], Mux(stop > first, stop - start, 0)[:], lanes
                )
                codes = (self.inputs.word_select(n, 8) for n in range(lanes))
                terms = [
                    Mux(c, Cat(x, x[-1] & self.is_signed).as_signed(), 0)
                    for c, x in zip(counts, codes)
                ]
                m.d.sync += gathered_sum.eq(gathered_sum + total(terms))
        return driven, driven_sum

    def _pass(
        self, m: Module, gathered: WindowSignals, window: WindowSignals, x: list[Signal]
    ) -> list[Value]:
        """Send the inputs through the macro, and return the sum of each of its columns."""
        matrix = self._matrix
        ready = Signal()
        is_signed = Signal(name="x_signed")
        sum_bits = _ANALOG_SUM_BITS if matrix.is_analog else NUMBER_BITS
        y = Signal(sum_bits * matrix.weights_per_row)
        with m.If(self.hand_over):
            m.d.sync += [
                self.is_computing.eq(gathered["columns"] != 0),
                is_signed.eq(self.is_signed),
            ]
        with m.Elif(ready & ~self.write):
            m.d.sync += self.is_computing.eq(0)
        cells = (self.write_bytes.word_select(n, stored_bits(matrix)) for n in range(matrix.cols))
        if matrix.is_analog:
            ports = {
                "i_x": Cat(Cat(byte, byte[-1] & is_signed) for byte in x),
                "i_first_weight": widened(window["column"], 16),
                "i_weights": widened(window["converted"], 16),
                "i_adc_steps": Const(1, 32).replicate(matrix.weights_per_row * matrix.slices),
            }
        else:
            ports = {"i_x": Cat(byte[bit] for bit in range(8) for byte in x)}
        m.submodules.macro = Instance(
            self._macro_name,
            i_clk=ClockSignal(),
            i_reset=ResetSignal(),
            i_write=self.write,
            i_write_row=self.write_row,
            i_write_data=Cat(cell[: matrix.cell_bits] for cell in cells),
            i_compute=self.is_computing,
            i_x_signed=is_signed,
            o_ready=ready,
            o_y=y,
            **ports,
        )
        m.d.comb += self.written.eq(ready & self.write)
        return [y.word_select(n, sum_bits)[:NUMBER_BITS] for n in range(matrix.weights_per_row)]

    def _unscaled(
        self, m: Module, sums: list[Value], place: Value, input_sum: Value
    ) -> list[Value]:
        """Take from an analog column's sums the offset of its cells, and undo its gain."""
        lanes = len(sums)
        address = Mux(self.write_scale, self.scale_place, place)
        data, mask = widened(self.scale, NUMBER_BITS * lanes), widened(self.write_scale, lanes)
        scales = sram.one_port(m, "scales", scale_count(self._matrix), address, data, mask)
        exact = [(x - OFFSET * input_sum)[:NUMBER_BITS].as_signed() for x in sums]
        products = (x * scales.word_select(n, NUMBER_BITS) for n, x in enumerate(exact))
        return [((x + (1 << SCALE_BITS - 1)) >> SCALE_BITS)[:NUMBER_BITS] for x in products]

    def _give(self, m: Module, window: WindowSignals, y: list[Value], driven_sum: Signal) -> None:
        """Give the sums that fall into a run of outputs, and 0 in its other lanes."""
        lanes = output_lanes(self._shape)
        held = [Signal(NUMBER_BITS, name=f"held{n}") for n in range(len(y))]
        held_sum = Signal.like(driven_sum)
        with m.If(self.latch):
            m.d.sync += [a.eq(b) for a, b in zip([*held, held_sum], [*y, driven_sum])]
        start = wire(m, "output_start", self.output_place - window["output"])
        room = window["columns"] - start
        inside = lanes_between(Mux(start < 0, -start, 0)[:], Mux(room < 0, 0, room)[:], lanes)
        column = delayed(m, "output_column", (window["column"] + start)[: self._bits])
        # Each lane of the port serves every so many columns, as the banks of a memory do.
        lane_bits = (lanes - 1).bit_length()
        banks = [
            picked(
                (column[lane_bits:] + (column[:lane_bits] > n)),
                held[n::lanes] or [Const(0, NUMBER_BITS)],
            )
            for n in range(lanes)
        ]
        run = wire(m, "output_run", rotated_down(Cat(banks), column, NUMBER_BITS))
        sums = [run.word_select(n, NUMBER_BITS) for n in range(lanes)]
        if self._matrix.is_analog:
            sums = self._unscaled(m, sums, (window["scales"] + start)[: self._bits], held_sum)
        gives = delayed(m, "gives", inside)
        m.d.comb += self.sums.eq(Cat(Mux(bit, x, 0) for bit, x in zip(gives, sums)))

    def elaborate(self, _: object) -> Module:
        m = Module()
        gathering, passing, holding = self._windows(m)
        driven, driven_sum = self._gather(m, gathering)
        self._give(m, holding, self._pass(m, gathering, passing, driven), driven_sum)
        return m
