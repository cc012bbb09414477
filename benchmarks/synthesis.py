"""The area of synthesized cores against the laws, and the board on an FPGA.

    python benchmarks/synthesis.py [--fpga] [--keep FOLDER]

It prints the tables of docs/synthesis.md. It exits with 1 if a core's logic is over 30% from what
the laws give, or with `--fpga` if the board does not reach its clock.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import bitline
from bitline.rtl.synth.asic import synthesize
from bitline.rtl.synth.fpga import route_board

SMALL = {
    "contexts": 4,
    "control.counters": 16,
    "control.view_axes": 4,
    "control.loop_depth": 2,
    "matrix.rows": 8,
    "matrix.cols": 4,
    "vector.lanes": 2,
    "memory.global.size": "1 MiB",
    "memory.shared.size": "32 KiB",
    "memory.shared.bytes_per_cycle": 8,
}
CORES = {"npu-micro": {}, "small": SMALL}
MOST_ERROR = 0.3


def is_near_the_laws(name: str, folder: Path) -> bool:
    result = synthesize(bitline.load_chip("npu-micro", CORES[name]), folder / name)
    rows = [(x.name, x.area_mm2, x.law_area_mm2) for x in result.blocks]
    print(f"\n{name}: {result.clock_mhz:.0f} MHz, {result.power_mw:.0f} mW\n")
    print("| Block | mm² | By law | Ratio |\n|---|---|---|---|")
    for block, area, law in [*rows, ("all logic", result.area_mm2, result.law_area_mm2)]:
        print(f"| {block} | {area:.2f} | {law:.2f} | {area / law:.2f} |", flush=True)
    return abs(result.area_mm2 / result.law_area_mm2 - 1) <= MOST_ERROR


def reaches_its_clock(folder: Path) -> bool:
    routed = route_board(bitline.load_chip("npu-micro"), folder / "board")
    print(f"\n{routed.part}: {routed.clock_mhz:.1f} MHz\n\n| | Used | Of |\n|---|---|---|")
    for name, resource in routed.resources.items():
        print(f"| {name} | {resource.used:,} | {resource.available:,} |")
    return routed.clock_mhz >= routed.board_clock_mhz


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--fpga", action="store_true", help="also place and route, which is slow")
    parser.add_argument("--keep", type=Path, help="a folder for the netlists and the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        passed = [is_near_the_laws(name, folder) for name in CORES]
        if options.fpga:
            passed.append(reaches_its_clock(folder))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
