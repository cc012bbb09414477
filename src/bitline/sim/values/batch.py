"""The values pass: a batch of samples goes through the program, and the host gets its turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from math import prod
from threading import get_ident

import numpy as np

from bitline._base.types import Array
from bitline.errors import Fault
from bitline.hardware.isa.operands import ITEM_BYTES, View
from bitline.hardware.isa.packed import unpack_weights
from bitline.hardware.isa.validate import end_address
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import OPERANDS, Decoded, Step, launched, turning_rings
from bitline.sim.decode.walk import run_list
from bitline.sim.hazards import Sharing
from bitline.sim.kernel_cache import compile_ahead
from bitline.sim.native import aligned_zeros
from bitline.sim.values.arrays import Images, Panels
from bitline.sim.values.dots import STRIP
from bitline.sim.values.execute import execute
from bitline.sim.values.machine import BLOCK_ELEMENTS, IN_DISPUTE, UNREAD, Machine
from bitline.sim.values.transfer import Host
from bitline.sim.values.watch import Watch

_EVENTS_AT_ONCE = 1 << 12  # between them, Python can notice an interrupt

# The interpreter takes longest to compile, so that begins while the rest is still being imported.
_HELPER = compile_ahead(execute)


def _use_the_wait() -> None:
    """While the helper is at work, compile the analog kernel. Importing its module does that."""
    if _HELPER and _HELPER.poll() is None:
        import_module("bitline.sim.analog.reading")


@dataclass(frozen=True)
class Loaded:
    """A program that has passed its checks, with all that its batches share."""

    program: Decoded
    events: Events
    sharing: Sharing
    images: Images
    panels: Panels
    constants: Array


def load_constants(program: Decoded) -> Array:
    memory = aligned_zeros((program.layout.constants.size_bytes,), np.uint8)
    for segment in program.binary.constants:
        if place := program.layout.constants.place(segment):
            memory[place] = np.frombuffer(segment.data, np.uint8)
    for view in program.layout.packed:  # no instruction can change them, so once is enough
        stored = program.layout.constants.offset(("global", 0), view.base, end_address(view))
        if stored is None:
            raise Fault(f"read of unwritten memory: global bytes from {view.base} are no constant")
        weights = unpack_weights(memory[stored:], view.bits, view.unpacked_bytes)
        memory[program.layout.locate(view)[1] :][: len(weights)] = weights.view(np.uint8)
    return memory


@dataclass(frozen=True)
class AnalogArrays:
    """The arrays of one manufactured chip at one age, as `kernel` reads them."""

    kernel: int
    steps: Array  # the address of each MATMUL's record, or 0
    scratch_bytes: int
    kept: object = None  # whatever those addresses lead to


@dataclass(frozen=True)
class Meter:
    """Adds up the activity of the matrix units in one run, as `kernel` counts it."""

    kernel: int
    steps: Array  # the address of each MATMUL's record
    size: int  # of the counts
    by_thread: dict[int, Array] = field(default_factory=dict)

    def counts(self) -> Array:
        """Return the calling thread's counts. They are integers, so their sum has no order."""
        if get_ident() not in self.by_thread:
            self.by_thread[get_ident()] = np.zeros(self.size, np.int64)
        return self.by_thread[get_ident()]


@dataclass(frozen=True)
class Turn:
    """An event at which the chip hands over to the host."""

    step: Step
    inference: int
    number: int  # of the step
    index: Array
    event: int


class Batch:
    """The memory of samples that go through the chip side by side.

    `samples` numbers them, with a row for each inference and a column for each lane.
    """

    def __init__(
        self,
        loaded: Loaded,
        samples: Array,
        analog: AnalogArrays | None = None,
        watch: Watch | None = None,
        meter: Meter | None = None,
    ) -> None:
        _use_the_wait()
        if watch:
            loaded = replace(loaded, program=replace(loaded.program, tables=watch.tables))
        self._kept = watch, meter  # which keep their arrays alive
        program, working, lanes = loaded.program, loaded.program.layout.working, samples.shape[1]
        self.loaded, self.lanes = loaded, lanes
        self._parameters: Sequence[int] = ()
        self._rings = turning_rings(program.tables) if program.binary.is_stream else None
        self._launched = self.earlier = 0  # inferences of a stream: so far, and before this launch
        self._analog = analog or AnalogArrays(0, np.zeros(len(program.steps), np.int64), 0)
        self._scratch = np.zeros(self._analog.scratch_bytes, np.uint8)
        # A product adds zeros to as much as a strip after its sums.
        room = aligned_zeros((lanes * working.size_bytes + 4 * STRIP,), np.uint8)
        self._memory = room[: lanes * working.size_bytes].reshape(lanes, working.size_bytes)
        for segment in *program.binary.constants, *program.binary.states_at_start():
            if place := working.place(segment):
                self._memory[:, place] = np.frombuffer(segment.data, np.uint8)
        self._runs = [run_list(program.largest_view) for _ in range(OPERANDS)]
        # The extra length keeps rows off each other's cache lines, and holds a product's padding.
        length = max(program.largest_view + -program.largest_view % 8, BLOCK_ELEMENTS) + 40
        self._rows = aligned_zeros((OPERANDS + 1, length), np.int64)
        a, b, c, d, e = (runs.ctypes.data for runs in self._runs)
        p, q, r, s, u, spare = (row.ctypes.data for row in self._rows)
        self._machine = Machine(
            loaded.constants.ctypes.data,
            self._memory.ctypes.data,
            working.size_bytes,
            lanes,
            (a, b, c, d, e),
            (p, q, r, s, u),
            spare,
            loaded.sharing.steps,
            loaded.sharing.views,
            self._analog.kernel,
            self._analog.steps,
            self._scratch.ctypes.data,
            np.array(samples, np.int64),
            watch.steps if watch else np.zeros((0, 0), np.int64),
            meter.kernel if meter else 0,
            meter.steps if meter else np.zeros(0, np.int64),
            meter.counts().ctypes.data if meter else 0,
            self._no_choices(samples),
        )

    def _no_choices(self, samples: Array) -> Array:
        count = len(self.loaded.program.binary.code.choices)
        return np.full((*samples.shape, count), UNREAD, np.int8)

    @property
    def choices(self) -> Array:
        """Whether each choice has held in the last launch, by inference and lane."""
        return np.asarray(self._machine.choices == 1)

    @property
    def samples(self) -> Array:
        return self._machine.samples

    def launch(self, parameters: Sequence[int], samples: Array) -> None:
        """Set the parameters of what runs next, and keep the memory.

        Read noise goes by `samples`.
        """
        if len(parameters):
            self.loaded = replace(self.loaded, program=launched(self.loaded.program, parameters))
        if self._rings:  # a history goes on from where the launch before left it
            self.earlier, self._launched = self._launched, self._launched + len(samples)
            program = replace(self.loaded.program, tables=self._rings(self.earlier))
            self.loaded = replace(self.loaded, program=program)
        self._machine = self._machine._replace(
            samples=np.array(samples, np.int64), choices=self._no_choices(samples)
        )
        self._parameters = parameters

    def fork(self, analog: AnalogArrays) -> "Batch":
        """Return a copy that goes on from where this batch is, with other arrays."""
        other = Batch(self.loaded, self.samples, analog)
        other._parameters = self._parameters
        other._memory[:], other._machine.choices[:] = self._memory, self._machine.choices
        return other

    def run(self, order: Array) -> Iterator[Turn]:
        """Execute events. The host's are left to the caller."""
        events, place = self.loaded.events, 0
        while place < len(order):
            part = order[place : place + _EVENTS_AT_ONCE]
            ran = self._execute(part)
            place += ran
            if ran < len(part):
                inference, event = divmod(int(order[place]), len(events.step))
                number = int(events.step[event])
                step = self.loaded.program.steps[number]
                yield Turn(step, inference, number, events.rounds[event], event)
                place += 1

    def _execute(self, order: Array, host: Host = (0, False)) -> int:
        program, events, panels = self.loaded.program, self.loaded.events, self.loaded.panels
        ran = execute(
            program.tables, events, self._machine, panels, order, program.host_steps, host
        )
        if ran < 0:
            step = program.steps[events.step[order[-1 - ran] % len(events.step)]]
            if (self._machine.choices == IN_DISPUTE).any():
                raise Fault(f"{step} reads a flag that disagrees with another of its choice")
            raise Fault(f"access out of range: {step} was given an index beyond its table")
        return ran

    def _view(self, turn: Turn) -> tuple[View, list[int]]:
        """Return the view that the turn writes, or else reads, and its sizes."""
        view = turn.step.instruction.writes or turn.step.instruction.reads[0]
        assert isinstance(view, View)
        return view, [dim.size.at(turn.index.tolist(), self._parameters) for dim in view.dims]

    def read(self, turn: Turn) -> Array:
        view, sizes = self._view(turn)
        values = np.empty((self.lanes, *sizes), view.dtype)
        self._transfer(turn, False, values)
        return values

    def write(self, turn: Turn, data: bytes) -> None:
        """Write the host's data, which is the packed tensor of each lane in turn."""
        view, sizes = self._view(turn)
        if len(data) != (size := self.lanes * prod(sizes) * ITEM_BYTES[view.dtype]):
            raise Fault(f"{turn.step} takes {size:,} bytes, and the host wrote {len(data):,}")
        self._transfer(turn, True, np.frombuffer(data, view.dtype))

    def _transfer(self, turn: Turn, writes: bool, values: Array) -> None:
        number = turn.inference * len(self.loaded.events.step) + turn.event
        self._execute(np.array([number], np.int64), (values.ctypes.data, writes))

    def memory(self, view: View) -> Array:
        """Return the first lane's bytes from a view's base on, as they are now."""
        is_constant, offset = self.loaded.program.layout.locate(view)
        return (self.loaded.constants if is_constant else self._memory[0])[offset:]
