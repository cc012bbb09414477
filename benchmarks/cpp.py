"""What it costs to build a kernel from C++, beside its twin in Python.

    python benchmarks/cpp.py

Times are the processor's, and count the compiler and the kernel's own processes.
"""

import os
import runpy
from pathlib import Path

from bitline.kernel import build, from_cpp

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
CORES, TILE, TILES = 8, 128, 5000


def seconds_to_build(kernel, tiles: int, cores: int) -> float:
    operand = (tiles * TILE,), "float32"
    operands = {"inputs": {"x": operand, "y": operand}, "outputs": {"z": operand}}
    before = sum(os.times()[:4])
    build(kernel, "npu-multi", **operands, cores=cores, tiling={"tile": TILE})
    return sum(os.times()[:4]) - before


def main() -> None:
    twin = runpy.run_path(str(EXAMPLES / "cpp_kernels.py"))["add"]
    kernel = from_cpp(EXAMPLES / "cpp" / "add.cpp")
    seconds_to_build(twin, 1, 1)  # so that no figure counts the imports
    print(f"Compiling add.cpp: {seconds_to_build(kernel, 1, 1):.1f} s")
    python_s, cpp_s = (seconds_to_build(each, TILES, CORES) for each in (twin, kernel))
    print(f"Building {TILES:,} tiles: {python_s:.1f} s from Python, {cpp_s:.1f} s from C++")
    print(f"C++ takes {cpp_s / python_s:.1f} times as long")


if __name__ == "__main__":
    main()
