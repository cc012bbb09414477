"""A core that runs in Verilator, with the memory and the link that its chip file gives it."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineError, Fault
from bitline.hardware.chip.schema import Chip
from bitline.rtl.registers import Control, Region, word_address

STARTS, ENDS, WRITES = range(3)  # the kinds of record in a trace
_RECORD_NUMBERS = 5
_REACHED, _IDLE = range(2)
_CYCLES_AT_ONCE = 1 << 14  # between them, Python can notice an interrupt
_WRITES_AT_ONCE = 1 << 14
# The result and the arguments of each function of harness.cpp, after the bench itself.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "close": (None,),
    "reset": (None,),
    "waves": (c_int, c_char_p),
    "global": (None, c_uint64, c_char_p, c_uint64),
    "write": (c_uint64, c_void_p, c_uint64, c_uint64),
    "read": (c_uint32, c_uint32),
    "run": (c_int, c_uint32, c_uint32, c_uint64),
    "send": (None, c_char_p, c_uint64),
    "receive": (c_uint64, c_void_p, c_uint64),
    "trace": (None, c_int),
    "records": (POINTER(c_int64), POINTER(c_uint64)),
}


class Bench:
    def __init__(self, library: Path, chip: Chip, global_bytes: int) -> None:
        self._library, memory, link = ctypes.CDLL(str(library)), chip.memory.global_, chip.host_link
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(self._library, f"bench_{name}")
            function.restype, function.argtypes = result, [c_void_p, *arguments]
        self._library.bench_open.restype = c_void_p
        self._library.bench_open.argtypes = [c_uint64, c_double, c_uint64, c_double, c_uint64]
        self._handle = self._library.bench_open(
            global_bytes,
            memory.bytes_per_cycle,
            memory.latency_cycles,
            link.bytes_per_cycle,
            link.latency_cycles,
        )
        self._most_write_cycles = chip.matrix.write_cycles + _CYCLES_AT_ONCE
        self.reset()

    def _call(self, name: str, *arguments: object) -> Any:
        return getattr(self._library, f"bench_{name}")(self._handle, *arguments)

    def close(self) -> None:
        self._call("close")

    def reset(self) -> None:
        self._call("reset")

    def write_waves(self, path: Path | None) -> None:
        """Start a waveform, or with None end it."""
        if not self._call("waves", os.fsencode(path or "")):
            raise BitlineError(f"cannot write {path}")

    def fill_global(self, address: int, data: bytes) -> None:
        self._call("global", address, data, len(data))

    def write(self, writes: Array) -> None:
        """Make writes on the bus, each a row with its address, its data and its mask of bytes."""
        for first in range(0, len(writes), _WRITES_AT_ONCE):
            part = np.ascontiguousarray(writes[first : first + _WRITES_AT_ONCE], np.uint32)
            if self._call("write", part.ctypes.data, len(part), self._most_write_cycles) < len(
                part
            ):
                raise Fault("the core does not answer a write on its bus")

    def set(self, region: Region, number: int, value: int) -> None:
        self.write(np.array([[word_address(region, number), value % (1 << 32), 0b1111]]))

    def read(self, register: Control) -> int:
        return int(self._call("read", word_address(Region.CONTROL, register)))

    def run_until(self, register: Control, value: int, most_cycles: int) -> None:
        """Run until a register has a value. It is a fault if the core stops or goes on for ever."""
        address = word_address(Region.CONTROL, register)
        for _ in range(0, most_cycles, _CYCLES_AT_ONCE):
            stop = self._call("run", address, value % (1 << 32), _CYCLES_AT_ONCE)
            if stop == _REACHED:
                return
            if stop == _IDLE:
                raise Fault("deadlock: every queue of the core waits")
        raise Fault(f"the core has not finished after {most_cycles:,} cycles")

    def send(self, data: bytes) -> None:
        self._call("send", data, len(data))

    def receive(self, size_bytes: int) -> bytes:
        data = np.zeros(size_bytes, np.uint8)
        if (sent := self._call("receive", data.ctypes.data, size_bytes)) != size_bytes:
            raise Fault(f"the host reads {size_bytes:,} bytes, and the core sent {sent:,}")
        return data.tobytes()

    def start_trace(self) -> None:
        self._call("trace", 1)

    def end_trace(self) -> Array:
        """Return a row for each record: its kind and its sequencer, and then three numbers.

        STARTS has its cycle and its instruction, ENDS its cycle, and WRITES a byte's space, address
        and value.
        """
        count = c_uint64()
        numbers = self._call("records", ctypes.byref(count))
        records = (
            np.ctypeslib.as_array(numbers, (count.value,)).copy()
            if count.value
            else np.zeros(0, np.int64)
        )
        self._call("trace", 0)
        return records.reshape(-1, _RECORD_NUMBERS)
