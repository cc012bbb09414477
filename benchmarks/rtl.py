"""The Verilog core against the virtual chip: the same bytes, and how near `profile` comes.

    python benchmarks/rtl.py --workloads FOLDER [--networks 200] [--only models networks faults]

It prints the tables of docs/rtl.md, and exits with 1 if a target is missed. The first run builds a
core for each chip, which takes some minutes each.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from core_faults import FAULTS, FIRST_TO_DIFFER, switched_on, with_faults
from core_programs import LARGE, SMALL, compared, compiled_network

import bitline
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.rtl.generate import verilog_files

ONE_DIGITAL_CORE = {"mesh": [1, 1], "vector.floats": False, "vector.lanes": 16, "matrix.arrays": 16}
MODELS = [
    ("DS-CNN", "dscnn_kws", "kws", "npu-micro", {}),
    ("ResNet-8", "resnet8_cifar10", "cifar10", "npu-micro", {}),
    ("MobileNetV1", "mobilenetv1_vww", "vww", "npu-micro", {}),
    ("Autoencoder", "autoencoder_toycar", "toycar", "npu-micro", {}),
    ("DS-CNN", "dscnn_kws", "kws", "flash-tiny", {}),
    ("DS-CNN", "dscnn_kws", "kws", "sram-cim", ONE_DIGITAL_CORE),
]
ARRAYS = {"5 x 3": SMALL, "16 x 8": {}, "32 x 16": LARGE}
MOST_MODEL_ERROR, MOST_NETWORK_ERROR, LEAST_SHARE, LEAST_CYCLES = 0.05, 0.10, 0.95, 5000
SAMPLES = 2


def model_program(workloads: Path, name: str, data: str, chip: Chip):
    model = workloads / "models" / "mlperf_tiny" / f"{name}_int8.tflite"
    samples = workloads / "data" / data / "calib.npz"
    return bitline.compile(model, chip, calib=samples), samples


def models(workloads: Path) -> bool:
    print(
        "| int8 model | Chip | Same bytes | Core's cycles | `profile` | Error |\n"
        + "|---" * 6
        + "|"
    )
    is_met = True
    for title, name, data, preset, keys in MODELS:
        program, samples = model_program(workloads, name, data, bitline.load_chip(preset, keys))
        result = compared(program, samples, SAMPLES)
        error = result.model_cycles / (result.rtl_cycles or 1) - 1
        cells = f"{result.rtl_cycles or 0:,} | {result.model_cycles:,} | {error:+.1%}"
        print(f"| {title} | `{preset}` | {'yes' if result.ok else 'NO'} | {cells} |", flush=True)
        is_met &= result.ok and abs(error) <= MOST_MODEL_ERROR
    return is_met


def networks(total: int) -> bool:
    print(
        "| Array | Networks | Same bytes | Of 5,000 cycles or more | Within 10% | Median | Worst |"
    )
    print("|---" * 7 + "|")
    is_met, seed = True, 0
    for place, (title, keys) in enumerate(ARRAYS.items()):
        chip, results = bitline.load_chip("npu-micro", keys), {}
        count = len(range(place, total, len(ARRAYS)))
        while len(results) < count:
            try:
                results[seed] = compared(*compiled_network(seed, chip))
            except DoesNotFit as refusal:
                print(f"seed {seed} does not fit: {refusal}", file=sys.stderr)
            seed += 1
        wrong = [seed for seed, result in results.items() if not result.ok]
        long = [x for x in results.values() if (x.rtl_cycles or 0) >= LEAST_CYCLES]
        errors = np.array([abs(x.model_cycles / x.rtl_cycles - 1) for x in long] or [np.nan])
        share = (errors <= MOST_NETWORK_ERROR).mean()
        counts = f"{count} | {count - len(wrong)} | {len(long)} | {share:.1%}"
        print(f"| {title} | {counts} | {np.median(errors):.1%} | {errors.max():.1%} |", flush=True)
        if wrong:
            print(f"these seeds differ: {wrong}", file=sys.stderr)
        is_met &= not wrong and share >= LEAST_SHARE
    return is_met


def faults(workloads: Path) -> bool:
    print("| Fault | First difference |\n|---|---|")
    chip, is_met = bitline.load_chip("npu-micro"), True
    program, samples = model_program(workloads, "dscnn_kws", "kws", chip)
    files = with_faults(verilog_files(chip))
    is_met &= compared(program, samples, SAMPLES, files).ok  # with every fault switched off
    for name in FAULTS:
        with switched_on(name):
            first = compared(program, samples, SAMPLES, files).first_difference
        found = f"{first.instruction}: {first.problem}" if first else "NONE"
        print(f"| {name} | {found} |", flush=True)
        is_met &= first is not None and first.assembly.startswith(FIRST_TO_DIFFER[name])
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", type=Path, required=True)
    parser.add_argument(
        "--networks", type=int, default=200, help="shared among three sizes of array"
    )
    parts = "models", "networks", "faults"
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    runs = {
        "models": lambda: models(given.workloads),
        "networks": lambda: networks(given.networks),
        "faults": lambda: faults(given.workloads),
    }
    met = [runs[part]() for part in given.only]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
