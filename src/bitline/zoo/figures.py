"""What benchmarks/zoo.py has measured of each model on each preset, from the binaries."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from bitline._base.files import replacing

PRESETS = "sram-cim", "npu-edge", "npu-multi", "rram-mesh", "pcm-64", "npu-micro", "flash-tiny"
FILE = Path(__file__).with_name("data") / "figures.json"


@dataclass(frozen=True)
class Measured:
    """Cycles and energy are those of `profile`: for an image, or a language model's last token."""

    metric: str  # "top1", "perplexity", or "words" or "answers" that are the float model's
    score: float
    float_score: float | None  # None where the float model is what the score is against
    samples: int
    cycles: int
    energy_uj: float


@dataclass(frozen=True)
class Refused:
    reason: str


# By the model, and then by the preset. A pair that is absent has not been measured.
Figures = dict[str, dict[str, Measured | Refused]]


def read_figures(path: Path = FILE) -> Figures:
    return {
        model: {chip: (Refused if "reason" in x else Measured)(**x) for chip, x in chips.items()}
        for model, chips in json.loads(path.read_bytes()).items()
    }


def write_figures(figures: Figures, path: Path = FILE) -> None:
    with replacing(path) as file:
        file.write(json.dumps(figures, default=asdict, indent=1, sort_keys=True).encode() + b"\n")


def score_text(measured: Measured) -> str:
    """Say a score beside the float model's, with the number of samples that it rests on."""
    score, in_floats, count = measured.score, measured.float_score, measured.samples
    if measured.metric == "top1":
        return f"top-1 {score:.1%}, float {in_floats:.1%}, on {count} photos"
    if measured.metric == "perplexity":
        return f"perplexity {score:.2f}, float {in_floats:.2f}, on {count} tokens"
    return f"{round(score * count)} of {count} {measured.metric} as in float"
