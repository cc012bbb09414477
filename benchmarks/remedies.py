"""Whether default flags keep models working on analog chips, and how near the estimates come.

    python benchmarks/remedies.py [--workloads FOLDER] [--only MODEL ...] [--estimates]

Scores are means over five chips, a day old. `--estimates` also runs each layer's errors alone, on
the calibration data, which takes some minutes more. Exits with 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from speed import Row, show

import bitline

WORKLOADS = Path(__file__).resolve().parents[2] / "shared" / "workloads"
TRIALS, AGE, NEAR = 5, "1d", 1.5
OTHER_SEED = 3  # the chips before this one are those that `compile` measures on


@dataclass(frozen=True)
class Case:
    model: str
    data: str  # with {} for calib or test
    chips: tuple[str, ...]
    least: float  # of the top-1 in percent, or of the frames that agree with float
    most_cycles: int | None = None
    options: dict[str, Any] = field(default_factory=dict)


CASES = {
    "resnet8": Case(
        "mlperf_tiny/resnet8_cifar10_float.onnx", "cifar10/{}.npz", ("pcm-64",), 90.0 - 2, 30_000
    ),
    "dscnn": Case("mlperf_tiny/dscnn_kws_float.onnx", "kws/{}.npz", ("pcm-64",), 89.1 - 2, 8_000),
    "vad": Case(
        "wild/silero_vad_16k.onnx",
        "speech/{}.wav",
        ("flash-tiny", "rram-mesh", "pcm-64"),
        365,
        options={"shapes": {"input": (1, 576)}, "hop": 512, "states": {"state": "stateN"}},
    ),
}


def worst_estimate(program: bitline.Program, data: Path, model: Path | None) -> tuple[float, str]:
    """Return the largest factor between a layer's estimated error and its measured one."""
    estimates = {layer.name: layer.error_after for layer in program._debug.info.analog}
    chips = {"age": AGE, "trials": 3, "seed": OTHER_SEED}
    measured = program.evaluate(data, model=model, explain=True, **chips).layers
    ratios = {layer.name: estimates[layer.name] / layer.output_error for layer in measured}
    worst = max(ratios, key=lambda name: abs(np.log(ratios[name])))
    span = f"{len(ratios)} layers, from {min(ratios.values()):.2f} to {max(ratios.values()):.2f}"
    return max(ratios[worst], 1 / ratios[worst]), span


def rows(case: Case, chip: str, folder: Path, with_estimates: bool) -> Iterator[Row]:
    model = folder / "models" / case.model
    calib, test = (folder / "data" / case.data.format(part) for part in ("calib", "test"))
    is_stream = "states" in case.options
    reference = model if is_stream else None
    for flags, bound in ("--max-error inf", "inf"), ("default", None):
        program = bitline.compile(model, chip, calib=calib, max_error=bound, **case.options)
        result = program.evaluate(test, model=reference, age=AGE, trials=TRIALS)
        scale = result.samples if is_stream else 100
        figures, error = program.profile(), program._debug.info.output_error
        score, spread = scale * result.score, scale * result.score_std
        cost = f"{figures.cycles:,} | {figures.energy_uj:.3g}"
        print(
            f"| {chip} | {flags} | {error:.1%} | {score:.1f} ± {spread:.1f} | {cost} |", flush=True
        )
    yield "score", score, ">=", case.least, ""
    if case.most_cycles:
        yield "cycles", figures.cycles, "<=", case.most_cycles, ""
    if with_estimates:
        factor, span = worst_estimate(program, calib, reference)
        yield "estimate, worst factor", factor, "<=", NEAR, span


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", type=Path, default=WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--estimates", action="store_true")
    options = parser.parse_args()
    met = [
        show(f"{name} on {chip}", [*rows(CASES[name], chip, options.workloads, options.estimates)])
        for name in options.only
        for chip in CASES[name].chips
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
