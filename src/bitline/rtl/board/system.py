"""The Verilog of a board, and the numbers that its hardware, firmware and SPI master agree on."""

from enum import IntEnum
from math import ceil
from pathlib import Path

import jinja2

from bitline._base.extras import extra
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip
from bitline.hardware.words.shape import core_shape
from bitline.rtl.generate import verilog_files

DATA = Path(__file__).parent / "data"
TOP = "bitline_board"
CLOCK_MHZ, UART_BIT_CYCLES = 25, 25  # which makes a million baud
# The host's addresses. Its RAM starts at 0, and `global` follows that.
DEVICES_ADDRESS, CORE_ADDRESS = 1 << 30, 1 << 31
# With these an FPGA takes a keyword model, and has block RAM left for the core.
RAM_BYTES, GLOBAL_BYTES = 96 << 10, 64 << 10
_PARTS = "memory.v", "pace.v", "answers.v", "bridge.v", "spi.v", "uart.v"


class Command(IntEnum):
    """The first byte of an SPI transaction."""

    WRITE = 0x02  # then four bytes of an address, highest first, and the data
    READ = 0x0B  # then the address and one byte of pause, after which the data comes
    RUN = 0x10  # starts the firmware, and after that an inference


class Device(IntEnum):
    """The 32-bit registers at DEVICES_ADDRESS."""

    CYCLES = 0  # of the board's clock, since its reset
    UART = 1  # a write sends a byte, and waits for the one before it
    REQUEST = 2  # 1 after a RUN. A write clears it, which raises the pin `ready`
    CORE_RESET = 3  # a write resets the core
    LINK_ADDRESS = 4  # of the next byte of RAM that the core's link reads or writes
    # Of the next write to the core: the top 4 bits mark bytes that it skips, and the others count
    # the further words that it fills.
    NEXT_WRITE = 5


def rendered(name: str, **values: object) -> str:
    """Return the text that a template in DATA gives."""
    text = (DATA / f"{name}.j2").read_text(encoding="utf-8")
    template = jinja2.Template(
        text, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    return str(template.render(Command=Command, Device=Device, **values))


def picorv32() -> str:
    package = extra("pythondata_cpu_picorv32", "rtl")
    return Path(package.data_location, "picorv32.v").read_text(encoding="utf-8")


def _cycles_by_size(lanes: int, bytes_per_cycle: float) -> str:
    """Return a Verilog table of the cycles that an access takes, for each number of bytes."""
    cycles = (ceil(size_bytes / bytes_per_cycle) for size_bytes in range(lanes, -1, -1))
    return "{" + ", ".join(f"32'd{count}" for count in cycles) + "}"


def system_files(chip: Chip, ram_bytes: int, global_bytes: int) -> dict[str, str]:
    """Return the Verilog of all that surrounds the core."""
    shape, memory, link = core_shape(chip), chip.memory.global_, chip.host_link
    if ram_bytes + global_bytes > DEVICES_ADDRESS:
        raise BitlineError(
            f"a board has at most {DEVICES_ADDRESS:,} bytes for its RAM and `global`, and this one "
            f"needs {ram_bytes + global_bytes:,}"
        )
    top = rendered(
        "board.v",
        chip=chip,
        shape=shape,
        ram_bytes=ram_bytes,
        global_bytes=global_bytes,
        uart_bit_cycles=UART_BIT_CYCLES,
        global_cycles=_cycles_by_size(shape.beat_bytes, memory.bytes_per_cycle),
        link_cycles=_cycles_by_size(shape.beat_bytes, link.bytes_per_cycle),
    )
    parts = {name: (DATA / name).read_text(encoding="utf-8") for name in _PARTS}
    # PicoRV32 comes first, since its `timescale then holds for all the files.
    return {"picorv32.v": picorv32(), "board.v": top} | parts


def board_files(
    chip: Chip, ram_bytes: int = RAM_BYTES, global_bytes: int = GLOBAL_BYTES
) -> dict[str, str]:
    """Return the text of each file of a board, by its name. Its top module is TOP.

    The board's `global` may be smaller than the chip file's, and need only hold its programs.
    """
    return system_files(chip, ram_bytes, global_bytes) | verilog_files(chip)
