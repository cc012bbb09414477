"""How much control programs need without limits, and with those of their chips.

    python benchmarks/census.py --tiny FOLDER

`--tiny` is a folder with MLPerf Tiny's int8 models. It prints the table of docs/control.md, and
exits with 1 if the limits cost a program over 1% of its cycles.
"""

import argparse
import sys
from dataclasses import astuple, fields
from pathlib import Path

import bitline
from bitline.hardware.isa.census import Census, take_census
from bitline.hardware.words.program import code_bytes

MODELS = {
    "DS-CNN": "dscnn_kws",
    "ResNet-8": "resnet8_cifar10",
    "MobileNetV1": "mobilenetv1_vww",
    "Autoencoder": "autoencoder_toycar",
}
CHIPS = "npu-micro", "flash-tiny"
NO_LIMITS = {f"control.{field.name}": 0 for field in fields(Census)} | {"control.code_size": 0}
COLUMNS = "Counters", "Waits", "Axes", "Loop depth", "Instructions", "Bytes of code", "Cycles"
MOST_SLOWDOWN = 1.01


def figures(model: Path, chip: str, overrides: dict[str, int]) -> tuple[int, ...]:
    """Return a program's census, its stored instructions, their bytes and its cycles."""
    program = bitline.compile(model, bitline.load_chip(chip, overrides))
    code = program._binary.code
    sizes = code.stored_instructions, code_bytes(program._binary)
    return *astuple(take_census(code)), *sizes, program.profile().cycles


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", type=Path, required=True, help="holds dscnn_kws_int8.tflite")
    folder, too_slow = parser.parse_args().tiny, False
    print(f"| int8 model | Chip | {' | '.join(COLUMNS)} |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for chip in CHIPS:
        for title, name in MODELS.items():
            model = folder / f"{name}_int8.tflite"
            before, after = figures(model, chip, NO_LIMITS), figures(model, chip, {})
            cells = (f"{a:,}" if a == b else f"{a:,} → {b:,}" for a, b in zip(before, after))
            print(f"| {title} | `{chip}` | {' | '.join(cells)} |", flush=True)
            too_slow |= after[-1] > MOST_SLOWDOWN * before[-1]
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
