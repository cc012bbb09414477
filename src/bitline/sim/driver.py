"""The virtual chip behind the four calls of a driver."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import ref

import numpy as np

from bitline._base.types import Array
from bitline.errors import Fault
from bitline.hardware.isa import bus
from bitline.hardware.isa.instructions import Call
from bitline.sim.board import DeviceMemory
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.values.batch import AnalogArrays, Batch, Meter, Turn
from bitline.sim.values.watch import Watch


@dataclass
class _Running:
    """A program's working memory, which its next launches use again."""

    chip: VirtualChip
    base: int
    analog: AnalogArrays | None
    batch: Batch | None = None
    turns: Iterator[Turn] = field(default_factory=lambda: iter(()))
    launches: list[tuple[Sequence[int], Sequence[int]]] = field(default_factory=list)


class VirtualDriver:
    """The driver of a virtual chip.

    Unlike hardware, it takes several `samples` side by side, and their tensors end to end.

    Launches that come before a wait run `back_to_back`, or else the host gave up on all but the
    last. The host must take its turns in the order of `pace`. Drivers of one board share its
    programs, and each has its own working memory.
    """

    def __init__(
        self,
        board: DeviceMemory,
        pace: ExecutionOrder,
        programmed: Callable[[VirtualChip], AnalogArrays | None] = lambda _: None,
        watch: Watch | None = None,
        back_to_back: bool = True,
        meter: Meter | None = None,
    ) -> None:
        self._back_to_back, self._meter = back_to_back, meter
        self._board, self._pace, self._programmed, self._watch = board, pace, programmed, watch
        self._running: dict[int, _Running] = {}
        self._open: dict[int, tuple[Batch, Turn]] = {}  # by the address that the turn takes
        # A program that is decoded already. It is used only if the bytes written are its own.
        self.known: VirtualChip | None = None

    def write(self, address: int, data: bytes) -> None:
        if opened := self._open.pop(address, None):
            batch, turn = opened
            batch.write(turn, data)
        elif bus.place_of(address)[0] == "program":
            self._install(address, data)
        else:
            self._board.write(address, data)

    def read(self, address: int, size_bytes: int) -> bytes:
        if opened := self._open.pop(address, None):
            batch, turn = opened
            return batch.read(turn).tobytes()[:size_bytes]
        return self._board.read(address, size_bytes)

    def _install(self, address: int, block: bytes) -> None:
        """Load and check the program that a block describes. An empty block removes a program."""
        if old := self._running.pop(address, None):
            self._abandon(old)
        self._board.programs.pop(address, None)
        if not block:
            return
        base, outline = bus.split_block(block)
        chip, self.known = self.known or (old.chip if old else None), None
        if chip is None or not self._board.holds(chip, outline, base):
            chip = VirtualChip(bus.filled_in(outline, base, self._board.read))
        chip.loaded  # noqa: B018  # which finds its faults
        self._running[address] = _Running(chip, base, self._programmed(chip))
        self._board.programs[address] = ref(chip), base

    def _program(self, address: int) -> _Running:
        if address not in self._running:
            installed, base = self._board.programs.get(address, (lambda: None, 0))
            if (chip := installed()) is None:
                raise Fault(f"there is no program at the address {address:#x}")
            self._running[address] = _Running(chip, base, self._programmed(chip))
        return self._running[address]

    def launch(self, program: int, parameters: Sequence[int], samples: Sequence[int]) -> None:
        running = self._program(program)
        earlier = running.launches if self._back_to_back else []
        running.launches = [*earlier, (parameters, samples)]

    def choices(self, program: int) -> Array:
        """Return the choices that a program's last launch made, by inference and lane."""
        batch = self._program(program).batch
        assert batch is not None
        return batch.choices

    def _abandon(self, running: _Running) -> None:
        """Close the turns of a launch that the host gave up on, lest they take a later transfer."""
        for address, (batch, _) in self._open.copy().items():
            if batch is running.batch:
                del self._open[address]

    def _start(self, running: _Running) -> None:
        """Begin the launches that are waiting, as one batch."""
        parameters, _ = running.launches[0]
        samples = np.array([row for _, row in running.launches])
        running.launches.clear()
        self._abandon(running)
        if running.batch is None or running.batch.lanes != samples.shape[1]:
            if running.batch and running.chip.program.binary.is_stream:
                raise Fault("a program with state must get as many samples in each launch")
            loaded = running.chip.loaded
            running.batch = Batch(loaded, samples, running.analog, self._watch, self._meter)
        running.batch.launch(parameters, samples)
        running.turns = running.batch.run(running.chip.schedule(len(samples), self._pace).events)

    def wait(self, program: int, turn: int) -> None:
        running, reached = self._program(program), bus.DONE
        if running.launches:
            self._start(running)
        if stop := next(running.turns, None):
            assert running.batch is not None
            reached = int(np.searchsorted(running.chip.host_events, stop.event))
            if reached == turn and not isinstance(step := stop.step.instruction, Call):
                self._open[bus.tensor_address(step, running.base)] = running.batch, stop
        if reached != turn:
            raise Fault(f"the host waits for its turn {turn}, and the chip is at turn {reached}")
