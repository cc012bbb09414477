"""MATMUL on analog arrays, with their errors."""

from dataclasses import dataclass
from typing import get_args

from bitline.hardware.analog.devices import Source


@dataclass(frozen=True)
class Conditions:
    """The state of the analog arrays in a run.

    A seed stands for one manufactured chip. Errors can be confined to some sources or layers, to
    see what each one costs.
    """

    seed: int = 0
    age_s: float = 0
    sources: frozenset[Source] = frozenset(get_args(Source))
    layers: frozenset[int] | None = None  # the tags of the instructions that err; None for all
