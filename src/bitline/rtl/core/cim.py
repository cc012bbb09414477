"""A matrix unit of arrays of cells. Several units, each with a sequencer, share its two ports.

A unit gathers one vector while its arrays compute the one before, and it writes the sums of the
one before that. An array answers to the unit that last chose it.
"""

from amaranth import (
    Cat,
    ClockSignal,
    Elaboratable,
    Instance,
    Module,
    Mux,
    ResetSignal,
    Signal,
    Value,
    signed,
)
from amaranth.lib.wiring import In

from bitline.hardware.chip.schema import Matrix
from bitline.hardware.words.fields import DTYPES
from bitline.hardware.words.shape import NUMBER_BITS, CoreShape, cell_address, row_bytes
from bitline.rtl.core.array import WINDOW_PARTS, Array, input_lanes, output_lanes, scale_count
from bitline.rtl.core.fields import Fields
from bitline.rtl.core.memories import Port
from bitline.rtl.core.parts import (
    REGISTER,
    any_of,
    chosen,
    delayed,
    first_asking,
    lanes_below,
    lanes_between,
    picked,
    total,
    wire,
)
from bitline.rtl.core.walker import Walker

ARRAY_MODULE = "bitline_array"


class _Job:
    """Where the sums of a vector go."""

    def __init__(self, stage: str, bits: int) -> None:
        self.address = Signal(bits, name=f"{stage}_address")
        self.length = Signal(bits, name=f"{stage}_length")
        self.adds = Signal(name=f"{stage}_adds")
        self.is_last = Signal(name=f"{stage}_is_last")
        self.bits = Cat(*vars(self).values())


class _Unit(Elaboratable):
    """The control of one sequencer's products."""

    def __init__(self, number: int, shape: CoreShape) -> None:
        self._shape, self.fields = shape, Fields(f"matrix{number}", shape)
        slots, bits = shape.slots("matrix"), shape.local_address_bits
        self.walker = Walker(self.fields, slots, 3, bits, {slots - 1: "chunk"}, input_lanes(shape))
        self._level = self.fields.add("level", range(slots)).now  # the slots inside it are a vector
        self._length = self.fields.add("length", bits).now  # of its outputs
        self._keep = self.fields.add("keep", signed(NUMBER_BITS)).now
        self.fill = self.fields.add("operand1_value", 8).now
        self.gathers = Signal()
        self.gather_granted = Signal()
        self.is_computing = Signal()
        self.hands_over = Signal()
        self.latches = Signal()
        self.scatters = Signal()
        self.scatter_granted = Signal()
        self.job = _Job("held", bits)
        self.place = Signal(bits)
        self.is_last_run = Signal()

    def elaborate(self, _: object) -> Module:
        m, walker, fields, bits = Module(), self.walker, self.fields, len(self.place)
        m.submodules.fields, m.submodules.walker = fields, walker
        is_sealed = Signal()
        is_full = Signal()
        is_passing = Signal()
        gathered = _Job("gathered", bits)
        passing = _Job("passing", bits)
        lanes = output_lanes(self._shape)
        m.d.comb += [
            fields.take.eq(fields.pending & ~walker.busy & ~is_sealed),
            walker.lanes.eq(*walker.counts.values()),
            walker.advance.eq(self.gather_granted),
            self.gathers.eq(walker.busy & ~is_sealed),
            self.latches.eq(is_passing & ~self.is_computing & ~self.scatters),
            self.hands_over.eq(is_full & (~is_passing | self.latches)),
            self.is_last_run.eq(self.place + lanes >= self.job.length),
        ]
        with m.If(walker.advance & walker.ends(self._level)):
            job = Cat(walker.operands[0].address, self._length, self._keep > 0, walker.last)
            m.d.sync += [is_sealed.eq(1), gathered.bits.eq(job)]
        m.d.sync += is_full.eq(is_sealed)  # since the last inputs come a cycle after their grant
        with m.If(self.scatter_granted):
            m.d.sync += [self.place.eq(self.place + lanes), self.scatters.eq(~self.is_last_run)]
        with m.If(self.latches):
            m.d.sync += [is_passing.eq(0), self.job.bits.eq(passing.bits)]
            m.d.sync += [self.scatters.eq(1), self.place.eq(0)]
        with m.If(self.hands_over):
            m.d.sync += [is_sealed.eq(0), is_full.eq(0), is_passing.eq(1)]
            m.d.sync += passing.bits.eq(gathered.bits)
        return m


class Cim(Elaboratable):
    def __init__(self, matrix: Matrix, shape: CoreShape, macro_name: str) -> None:
        self._matrix, self._shape = matrix, shape
        self._units = [_Unit(number, shape) for number in range(shape.matrix_sequencers)]
        self.units = [unit.fields for unit in self._units]
        self.array = Array(matrix, shape, macro_name)  # which is made once, as a module of its own
        self.read = Port("matrix_read", shape, input_lanes(shape))
        self.totals = Port("matrix_totals", shape, shape.register_bytes)
        self.write = Port("matrix_write", shape, shape.register_bytes)
        self.writer = Signal(range(len(self.units) + 1))
        self.cells = Port("cells", shape, shape.beat_bytes)  # at the start of a beat in its row
        self.cells_address = Signal(shape.address_bits)
        self.write_scale = Signal()
        self.scale = Signal(NUMBER_BITS)
        self.scale_address = Signal(NUMBER_BITS)

    def _gather(self, m: Module) -> tuple[dict[str, Value], list[Value]]:
        """Read a run for one unit. Return what all arrays see of it, and which unit it is for."""
        units, read, lanes = self._units, self.read, input_lanes(self._shape)
        turns = first_asking(m, "gather_turn", [unit.gathers for unit in units])
        sources = [unit.walker.operands[1] for unit in units]

        def of_turn(name: str, values: list[Value]) -> Signal:
            return wire(m, f"run_{name}", chosen(zip(turns, values)))

        m.d.comb += [
            read.valid.eq(any_of(turns)),
            read.space.eq(of_turn("space", [x.space for x in sources])),
            read.address.eq(of_turn("address", [x.address for x in sources])),
            *(unit.gather_granted.eq(turn & read.granted) for unit, turn in zip(units, turns)),
        ]
        first = of_turn("first", [x.first for x in sources])
        stop = of_turn("stop", [x.stop for x in sources])
        is_read = delayed(m, "is_read", lanes_between(first, stop, lanes))
        fill = delayed(m, "fill", of_turn("fill", [unit.fill for unit in units]))
        place = of_turn("place", [unit.walker.operands[2].address for unit in units])
        count = of_turn("count", [unit.walker.lanes for unit in units])
        inputs = Cat(Mux(is_read[n], read.data.word_select(n, 8), fill) for n in range(lanes))
        run = {
            "inputs": wire(m, "inputs", inputs),
            "input_place": delayed(m, "input_place", place),
            "input_count": delayed(m, "input_count", count),
        }
        return run, [delayed(m, f"captures{n}", x.gather_granted) for n, x in enumerate(units)]

    def _scatter(self, m: Module, sums: Value) -> Signal:
        """Add a run of one unit's sums to the accumulators, and return its place."""
        units, write = self._units, self.write
        turns = first_asking(m, "scatter_turn", [unit.scatters for unit in units])
        m.d.comb += [unit.scatter_granted.eq(turn) for unit, turn in zip(units, turns)]
        job = _Job("scattered", self._shape.local_address_bits)
        place = wire(m, "output_place", chosen(zip(turns, (unit.place for unit in units))))
        m.d.comb += job.bits.eq(chosen(zip(turns, (unit.job.bits for unit in units))))
        m.d.comb += self.totals.address.eq(job.address + 4 * place)
        m.d.sync += [
            write.valid.eq(any_of(turns)),
            write.address.eq(self.totals.address),
            write.mask.eq(lanes_below((4 * (job.length - place))[:], len(write.mask))),
            self.writer.eq(chosen((turn, number) for number, turn in enumerate(turns))),
            *(
                x.fields.done.eq(turn & x.is_last_run & job.is_last)
                for x, turn in zip(units, turns)
            ),
        ]
        before = wire(m, "before", Mux(delayed(m, "adds", job.adds), self.totals.data, 0))
        lanes = range(output_lanes(self._shape))
        added = (
            before.word_select(n, NUMBER_BITS) + sums.word_select(n, NUMBER_BITS) for n in lanes
        )
        m.d.comb += [write.space.eq(REGISTER), write.data.eq(Cat(x[:NUMBER_BITS] for x in added))]
        return place

    def _fill_row(self, m: Module, written: Value) -> tuple[dict[str, Value], Value]:
        """Collect the bytes of a row of cells. Return it, and the array that is to write it."""
        matrix, cells, lanes = self._matrix, self.cells, self._shape.beat_bytes
        row_bit, array_bit = (cell_address(matrix, *x).bit_length() - 1 for x in ((0, 1), (1, 0)))
        beat, size = self.cells_address[(lanes - 1).bit_length() : row_bit], row_bytes(matrix)
        held = [Signal.like(cells.data, name=f"cell_bytes{n}") for n in range(-(-size // lanes))]
        mask = wire(m, "cell_mask", Cat(bit.replicate(8) for bit in cells.mask))
        is_writing = Signal()
        for number, part in enumerate(held):
            with m.If(cells.valid & (beat == number)):
                m.d.sync += part.eq((part & ~mask) | (cells.data & mask))
        comes = cells.valid & (beat == len(held) - 1) & cells.mask[(size - 1) % lanes]
        m.d.sync += is_writing.eq(comes & ~written)  # the last byte starts the write
        m.d.comb += cells.granted.eq(~comes | written)
        row = {"write_row": self.cells_address[row_bit:array_bit], "write_bytes": Cat(held)}
        return row, Mux(is_writing, self.cells_address[array_bit:], matrix.arrays)

    def _orders(
        self, m: Module, number: int, captures: list[Value]
    ) -> tuple[dict[str, Value], Signal]:
        """Return what an array is told by the unit that owns it, and the number of that unit."""
        owner = Signal.like(self.writer, name=f"array{number}_owner")
        is_chosen = Signal(name=f"array{number}_is_chosen")

        def puts(fields: Fields, part: str) -> Value:
            return fields.put & (fields.target == fields.numbers[f"window_{part}"])

        def of_owner(values: list[Value]) -> Value:
            return picked(owner, values)

        chooses = [puts(fields, "array") & (fields.value == number) for fields in self.units]
        with m.If(any_of(chooses)):
            m.d.sync += [owner.eq(chosen((x, n) for n, x in enumerate(chooses))), is_chosen.eq(1)]
        with m.Elif(of_owner([puts(fields, "array") for fields in self.units])):
            m.d.sync += is_chosen.eq(0)
        parts = of_owner(
            [Cat(puts(fields, part) for part in WINDOW_PARTS) for fields in self.units]
        )
        dtype = of_owner([unit.walker.operands[1].dtype for unit in self._units])
        orders = {
            "choose": any_of(chooses),
            "forget": of_owner([fields.clear for fields in self.units]),
            "put": Mux(is_chosen, parts, 0),
            "value": of_owner([fields.value for fields in self.units]),
            "take": of_owner([fields.take for fields in self.units]),
            "hand_over": of_owner([unit.hands_over for unit in self._units]),
            "latch": of_owner([unit.latches for unit in self._units]),
            "capture": of_owner(captures),
            "is_signed": dtype == DTYPES.index("int8"),
        }
        return orders, owner

    def _place_array(self, m: Module, number: int, inputs: dict[str, Value]) -> dict[str, Signal]:
        """Add an instance of the array's module, and return the signals on its ports."""
        members = self.array.signature.members
        ports = {
            x: Signal(member.shape, name=f"array{number}_{x}") for x, member in members.items()
        }
        m.d.comb += [ports[name].eq(value) for name, value in inputs.items()]
        wires = {f"{'i' if members[x].flow == In else 'o'}_{x}": port for x, port in ports.items()}
        m.submodules[f"array{number}"] = Instance(
            ARRAY_MODULE, i_clk=ClockSignal(), i_rst=ResetSignal(), **wires
        )
        return ports

    def elaborate(self, _: object) -> Module:
        m = Module()
        sums = Signal.like(self.write.data, name="sums")
        written = Signal()
        for number, unit in enumerate(self._units):
            m.submodules[f"unit{number}"] = unit
        run, captures = self._gather(m)
        row, written_array = self._fill_row(m, written)
        scale_bits = (scale_count(self._matrix) - 1).bit_length()
        common = run | row | {"output_place": self._scatter(m, sums), "scale": self.scale}
        common["scale_place"] = self.scale_address[:scale_bits]
        arrays = []
        for number in range(self._matrix.arrays):
            orders, owner = self._orders(m, number, captures)
            orders["write"] = written_array == number
            orders["write_scale"] = self.write_scale & (self.scale_address[scale_bits:] == number)
            arrays.append((owner, self._place_array(m, number, common | orders)))
        m.d.comb += written.eq(any_of(ports["written"] for _, ports in arrays))
        for number, unit in enumerate(self._units):
            computing = ((owner == number) & ports["is_computing"] for owner, ports in arrays)
            m.d.comb += unit.is_computing.eq(any_of(computing))
        given = [Mux(owner == self.writer, ports["sums"], 0) for owner, ports in arrays]
        given = [wire(m, f"array{number}_given", x) for number, x in enumerate(given)]
        for lane in range(output_lanes(self._shape)):
            terms = [x.word_select(lane, NUMBER_BITS) for x in given]
            m.d.comb += sums.word_select(lane, NUMBER_BITS).eq(total(terms))
        return m
