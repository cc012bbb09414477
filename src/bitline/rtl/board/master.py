"""A board that runs in Verilator, as the SPI master beside it sees it."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineError, Fault
from bitline.hardware.chip.schema import Chip
from bitline.rtl.board import pins
from bitline.rtl.board.pins import Pin, Transaction
from bitline.rtl.board.system import CLOCK_MHZ, DATA, TOP, Command, system_files
from bitline.rtl.generate import ARRAY, CORE, MACRO, SRAM, verilog_files
from bitline.rtl.verilator import cached, design_parts, verilate

_CYCLES_AT_ONCE = 1 << 14  # between them, Python can notice an interrupt
_MOST_CYCLES = 1 << 32  # that the board's counter can count
_FLAGS = (
    "--trace", "-DBOARD_PRELOAD", "-CFLAGS", f"-std=c++17 -fPIC -DCLOCK_MHZ={CLOCK_MHZ}",
    "-LDFLAGS", "-shared",
)  # fmt: skip
# A waveform stops at the core's ports. It then costs so little that one build serves all runs.
_UNTRACED = "`verilator_config\n" + "".join(
    f'tracing_off -file "{name}"\n' for name in (CORE, SRAM, ARRAY, MACRO)
)
# The result and the arguments of each function of harness.cpp.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "open": (c_void_p, c_char_p, c_int),
    "close": (None, c_void_p),
    "waves": (c_int, c_void_p, c_char_p),
    "drive": (None, c_void_p, c_char_p, c_int, c_int),
    "wait": (c_int, c_void_p, c_int, c_int),
    "count_changes": (c_int64, c_void_p),
    "take_changes": (None, c_void_p, c_void_p),
}


def board_library(chip: Chip, ram_bytes: int, global_bytes: int) -> Path:
    """Return a shared library of a board and its harness. No firmware is part of it."""
    files = {"untraced.vlt": _UNTRACED, **system_files(chip, ram_bytes, global_bytes)}
    files["harness.cpp"] = (DATA / "harness.cpp").read_text(encoding="utf-8")
    return cached(
        [*design_parts(chip), *_FLAGS, *files.values()],
        lambda folder: verilate(folder, files | verilog_files(chip), TOP, _FLAGS),
    )


class Master:
    """Drives a board's pins. `monitor` gets each transaction, as it is decoded from them.

    The board's memory starts with the bytes of `preloaded`.
    """

    def __init__(
        self, library: Path, preloaded: bytes, monitor: Callable[[Transaction], object]
    ) -> None:
        self._library, self._monitor = ctypes.CDLL(str(library)), monitor
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(self._library, f"board_{name}")
            function.restype, function.argtypes = result, arguments
        self._handle = self._library.board_open(preloaded, len(preloaded))
        self._drive(bytes([Pin.CS_N | Pin.RST, Pin.CS_N]))
        self._capture()  # which drops what the pins did before the reset
        self._captures: list[Array] = []  # that the UART's decoder has not seen

    def _call(self, name: str, *arguments: object) -> Any:
        return getattr(self._library, f"board_{name}")(self._handle, *arguments)

    def close(self) -> None:
        self._call("close")

    def write_waves(self, path: Path | None) -> None:
        """Start a waveform, or with None end it."""
        if not self._call("waves", os.fsencode(path or "")):
            raise BitlineError(f"cannot write {path}")

    def _drive(self, levels: bytes) -> None:
        for first in range(0, len(levels), _CYCLES_AT_ONCE):
            part = levels[first : first + _CYCLES_AT_ONCE]
            self._call("drive", part, len(part), pins.LEVEL_CYCLES)

    def _capture(self) -> Array:
        capture = np.empty((self._call("count_changes"), 2), np.int64)
        self._call("take_changes", capture.ctypes.data)
        return capture

    def _transact(self, command: Command, address: int = 0, data: bytes = b"") -> bytes:
        self._drive(pins.spi_levels(command, address, data))
        self._captures.append(self._capture())
        (transaction,) = pins.spi_transactions(self._captures[-1])
        self._monitor(transaction)
        return transaction.data

    def write(self, address: int, data: bytes) -> None:
        self._transact(Command.WRITE, address, data)

    def read(self, address: int, size_bytes: int) -> bytes:
        return self._transact(Command.READ, address, bytes(size_bytes))

    def run(self) -> None:
        """Send a RUN, and wait until the firmware has answered it."""
        self._transact(Command.RUN)
        for _ in range(_MOST_CYCLES // _CYCLES_AT_ONCE):
            levels = self._call("wait", Pin.READY | Pin.TRAPPED, _CYCLES_AT_ONCE)
            if levels & Pin.TRAPPED:
                raise Fault("the board's host has stopped at an instruction that it cannot run")
            if levels & Pin.READY:
                return
        raise Fault(f"the firmware has not answered after {_MOST_CYCLES:,} cycles")

    def uart_text(self) -> str:
        """Return what the UART has sent since the last call."""
        capture = np.concatenate([*self._captures, self._capture()])
        self._captures.clear()
        return pins.uart_bytes(capture).decode("ascii", "replace")
