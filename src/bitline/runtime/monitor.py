"""The bus monitor: a driver that passes each call on, and logs it with its simulated time."""

from collections.abc import Callable, Sequence
from zlib import crc32

from bitline.hardware.isa import bus
from bitline.hardware.isa.instructions import Call
from bitline.runtime.link import ProgramLink

COLUMNS = "cycle", "time_us", "call", "address", "bytes", "argument", "buffer"
Name = Callable[[int, int | None], str]  # of an address, in the host's turn of that number if any


class Monitor:
    """Logs each call to a driver with its simulated time.

    Loading takes the host link's time, and a launch's turns come when the timing pass has them.
    """

    def __init__(
        self,
        driver: bus.Driver,
        link: ProgramLink,
        name: Name,
        log: Callable[[Sequence[object]], object],
    ) -> None:
        self._driver, self._link, self._name, self._log = driver, link, name, log
        self._chip = link.chip.program.binary.chip
        self._now_cycles = self._launched_cycles = 0
        self._turn: int | None = None
        self._trace = link.chip.trace
        log(COLUMNS)

    def _note(self, call: str, address: int, size_bytes: int, argument: object, name: str) -> None:
        time_us = f"{self._chip.cost.microseconds(self._now_cycles):.3f}"
        self._log((self._now_cycles, time_us, call, f"{address:#018x}", size_bytes, argument, name))

    def _moved(self, call: str, address: int, data: bytes) -> None:
        name = self._name(address, self._turn)
        self._note(call, address, len(data), f"{crc32(data):#010x}", name)
        if self._turn is None:
            link = self._chip.host_link.cost
            self._now_cycles += int(link.whole_cycles(len(data)) + link.delay_cycles(1))

    def write(self, address: int, data: bytes) -> None:
        self._driver.write(address, data)
        self._moved("write", address, data)

    def read(self, address: int, size_bytes: int) -> bytes:
        data = self._driver.read(address, size_bytes)
        self._moved("read", address, data)
        return data

    def launch(self, program: int, parameters: Sequence[int], samples: Sequence[int]) -> None:
        self._driver.launch(program, parameters, samples)
        if parameters:
            self._trace = self._link.chip.timer.trace(parameters)
        self._launched_cycles = self._now_cycles
        self._note("launch", program, 0, " ".join(map(str, parameters)), "the program")

    def wait(self, program: int, turn: int) -> None:
        self._driver.wait(program, turn)
        if turn == bus.DONE:
            self._turn, name, cycles = None, "the end", self._trace.done.max(initial=1)
        else:
            step = self._link.step(turn).instruction
            address = program if isinstance(step, Call) else bus.tensor_address(step, 0)
            self._turn, name = turn, self._name(address, turn)
            cycles = self._trace.start[self._link.chip.host_events[turn]]
        self._now_cycles = max(self._now_cycles, self._launched_cycles + int(cycles))
        self._note("wait", program, 0, turn, name)
