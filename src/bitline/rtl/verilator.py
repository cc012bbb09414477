"""Building Verilog with Verilator, and keeping what was built."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bitline._base.extras import extra
from bitline._base.progress import report
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip
from bitline.hardware.words.shape import core_shape
from bitline.macro.tools import require, run
from bitline.rtl.generate import CORE, DATA, TOP, verilog_files

_PACKAGE = Path(__file__).parent.parent
_SOURCES = (
    "rtl/core/*.py", "rtl/data/*", "rtl/generate.py", "rtl/readable.py", "rtl/registers.py",
    "rtl/verilator.py", "hardware/isa/instructions.py", "hardware/words/fields.py",
    "hardware/words/pipeline.py", "hardware/words/shape.py", "hardware/words/walk.py",
    "macro/verilog.py", "macro/data/templates/*.v.j2", "macro/data/cells/*",
)  # fmt: skip
# The keys of a matrix unit that its Verilog depends on. Its energies are not among them.
_PLAIN_KEYS = (
    "kind", "cell", "rows", "cols", "arrays", "cell_bits", "weight_bits", "differential",
    "input_bits", "read_cycles", "write_cycles",
)  # fmt: skip
_MATRIX_KEYS: dict[str, Any] = dict.fromkeys(_PLAIN_KEYS, True)
_MATRIX_KEYS |= {"dac": {"bits"}, "adc": {"count", "cycles", "all_columns"}}
FLAGS = "-Wno-fatal", "-Wno-lint", "-Wno-style", "--x-assign", "fast", "--x-initial", "fast"


def cached(parts: Iterable[str], build: Callable[[Path], Path]) -> Path:
    """Return the file that `build` makes in an empty folder, unless it is kept from these parts."""
    require("verilator", "g++", "make")
    digest = hashlib.sha256(run(_PACKAGE, "verilator", "--version").encode())
    for part in parts:
        digest.update(hashlib.sha256(part.encode()).digest())
    kept = (
        Path(extra("platformdirs", "rtl").user_cache_dir("bitline"), "rtl")
        / digest.hexdigest()[:32]
    )
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        # Make takes no spaces in the path of its folder, and a home folder may have some.
        with tempfile.TemporaryDirectory() as folder:
            partial = shutil.copy(build(Path(folder)), f"{kept}.{os.getpid()}")
        os.replace(partial, kept)
    return kept


def design_parts(chip: Chip) -> list[str]:
    """Return all that a core's Verilog depends on, which is quicker than to make it."""
    extra("amaranth", "rtl")
    files = sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))
    sizes = chip.memory.shared.size, chip.memory.register_.size
    return [
        version("amaranth"),
        repr((core_shape(chip), sizes)),
        chip.matrix.model_dump_json(include=_MATRIX_KEYS),
        *(path.read_text(encoding="utf-8") for path in files),
    ]


def verilate(folder: Path, files: Mapping[str, str], top: str, flags: Sequence[str]) -> Path:
    """Write Verilog and C++ files to a folder, and return the program that is built from them."""
    report("Building the core with Verilator")
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    speed = "-O3", "-MAKEFLAGS", "OPT_FAST=-O1 OPT_SLOW=-O0", "-j", str(os.cpu_count() or 1)
    words = "--cc", "--exe", "--build", "--top-module", top, "-o", "built", *speed, *FLAGS, *flags
    run(folder, "verilator", *words, *files)
    return folder / "obj_dir" / "built"


def _bench_module(core: str) -> str:
    """Return the core with a flip-flop on each input.

    Verilator works out all that depends on a top-level input whenever it is called, and nearly
    everything depends on the reset. This makes it three times as fast.
    """
    top = re.search(rf"(?ms)^module {TOP}\b.*?^endmodule", core)
    ports = re.findall(r"(?m)^\s*(input|output) +(\[\d+:0\] +)?(\w+);", top[0] if top else "")
    if not ports:
        raise BitlineError(f"{CORE} has no module {TOP}")
    held = [(width, name) for kind, width, name in ports if kind == "input" and name != "clk"]
    wires = {name: name for _, _, name in ports} | {name: f"{name}_held" for _, name in held}
    lines = [
        f"module bench({', '.join(f'{kind} {width}{name}' for kind, width, name in ports)});",
        *(f"  reg {width}{name}_held;" for width, name in held),
        *(f"  always @(posedge clk) {name}_held <= {name};" for _, name in held),
        f"  {TOP} core({', '.join(f'.{name}({wire})' for name, wire in wires.items())});",
        "endmodule\n",
    ]
    return "\n".join(lines)


def core_library(chip: Chip, waves: bool, edited: Mapping[str, str] | None = None) -> Path:
    """Return a shared library of a core and its harness. `edited` replaces its Verilog."""
    shape = core_shape(chip)
    defines = f"-DADDRESS_BITS={shape.address_bits} -DLOCAL_ADDRESS_BITS={shape.local_address_bits}"
    flags = ["-CFLAGS", f"-std=c++17 -fPIC {defines}", "-LDFLAGS", "-shared", *["--trace"] * waves]

    def build(folder: Path) -> Path:
        files = dict(edited or verilog_files(chip))
        files["bench.v"] = _bench_module(files[CORE])
        files["harness.cpp"] = (DATA / "harness.cpp").read_text(encoding="utf-8")
        return verilate(folder, files, "bench", flags)

    return cached([*design_parts(chip), *flags, *(edited or {}).values()], build)
