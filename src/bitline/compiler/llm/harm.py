"""How much the errors of each matrix harm the scores, found by giving each some noise in turn."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.compiler.llm import weights
from bitline.compiler.llm.config import MatrixShape
from bitline.compiler.llm.quantize import common_row, even_gains, rotated, rounder_for
from bitline.compiler.llm.reference import Floats, Texts
from bitline.compiler.llm.source import ModelFiles
from bitline.compiler.quant.smoothing import centred

# The sizes of the trials are tuned guesses, which trade the estimate's noise for compile time.
_SURVEY_TOKENS, _TRIAL_TOKENS, _ALL_TRIAL_TOKENS = 1024, 48, 12288
_NOISE = 0.1  # of a weight's size: small enough that harms add up
_LIKELY_TOKENS, _OTHER_TOKENS = 16, 512  # whose scores are looked at: for each place, and for all


@dataclass(frozen=True)
class Harm:
    """This is what errors in a matrix would do, if they were as large as its weights are.

    Both figures grow in proportion to the errors' variance.
    """

    surprise: float  # in nats a token, which is what raises the perplexity
    error: float  # the square of the scores' error, as `--max-error` has it
    left: float  # the share of rounding's errors that fitting leaves


@dataclass(frozen=True)
class _Survey:
    mean: Array
    common: Array
    gains: Array
    left: float


class _Surveying(Floats):
    def __init__(self, source: ModelFiles, texts: Texts) -> None:
        super().__init__(source, texts)
        self.found: dict[str, _Survey] = {}

    def product(self, matrix: str, x: Array) -> Array:
        report("Surveying the matrices", len(self.found), len(self.config.matrices))
        dense, (mean, rows) = (
            weights.matrix(self.source, matrix),
            centred(x.reshape(-1, x.shape[-1])),
        )
        common = common_row(dense, mean) if matrix == "head" else np.zeros_like(mean)
        gains = even_gains(dense.weights - common, rows)
        self.found[matrix] = _Survey(
            mean, common, gains, rounder_for(rotated(rows * gains)).noise_left
        )
        return x if matrix == "head" else dense(x)


class _Disturbing(Floats):
    """The first stream is clean. Each other has noise in the matrices of its pool."""

    def __init__(
        self,
        source: ModelFiles,
        texts: Texts,
        surveys: Mapping[str, _Survey],
        pools: Mapping[str, int],
    ) -> None:
        super().__init__(source, texts, 1 + max(pools.values()))
        self._surveys, self._pools, self._random = surveys, pools, np.random.default_rng(0)
        self._begun = 1  # streams that differ so far
        self.others = 0  # the first of the scores, which stand for the whole vocabulary

    def product(self, matrix: str, x: Array) -> Array:
        dense, survey, pool = (
            weights.matrix(self.source, matrix),
            self._surveys[matrix],
            self._pools[matrix],
        )
        report("Finding the matrices that matter", pool, self.streams)
        if matrix == "head":
            likely = np.argpartition(-dense(x[0]), min(_LIKELY_TOKENS, len(dense.bias) - 1))
            others = np.arange(0, len(dense.bias), -(-len(dense.bias) // _OTHER_TOKENS))
            self.others = len(others)
            rows = np.append(others, np.setdiff1d(likely[..., :_LIKELY_TOKENS], others))
            dense = weights.Dense(dense.weights[rows], dense.bias[rows])
        self._begun = max(self._begun, pool + 1)
        y = np.empty((*x.shape[:-1], len(dense.bias)), np.float32)
        y[: self._begun] = dense(x[: self._begun])
        y[self._begun :] = y[0]
        sizes = np.sqrt(np.square((dense.weights - survey.common) / survey.gains).mean(axis=1))
        noise = self._random.standard_normal(y.shape[1:], np.float32)
        lengths = np.linalg.norm((x[pool] - survey.mean) * survey.gains, axis=-1, keepdims=True)
        y[pool] += _NOISE * noise * lengths * sizes
        return y


def _pools(matrices: list[MatrixShape], most: int) -> dict[str, int]:
    """Number the matrices that are tried together, from 1: a layer's experts, or neighbours."""
    keys = [(x.part, x.kind, x.layer if x.expert is None else None) for x in matrices]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    count = min(len(numbers), most)
    pools = {x.name: 1 + numbers[key] * count // len(numbers) for x, key in zip(matrices, keys)}
    return pools | {"head": count + (count < len(numbers))}


def harms(source: ModelFiles, texts: Texts) -> dict[str, Harm]:
    """Return the harm of each matrix. Those that were tried together share theirs evenly."""
    config, length = source.config, texts.tokens.shape[1]
    length += 0 if texts.sources is None else config.source_positions or texts.sources.shape[1]
    surveying = _Surveying(source, texts.first(max(_SURVEY_TOKENS // length, 1)))
    surveying.run()
    trial = texts.first(1, _TRIAL_TOKENS)
    tokens = trial.tokens.size + length - texts.tokens.shape[1]
    pools = _pools([*config.matrices.values()], max(_ALL_TRIAL_TOKENS // tokens, 1))
    unit = _Disturbing(source, trial, surveying.found, pools)
    scores = unit.run()[:, 0].astype(np.float64)
    changes, chances = scores - scores[0], softmax(scores[0], axis=-1)
    spread = (chances * np.square(changes)).sum(-1) - np.square((chances * changes).sum(-1))
    surprises = spread.mean(axis=1) / 2 / _NOISE**2
    usual = max(scores[0, :, : unit.others].var(axis=-1).mean(), 1e-30)
    errors = changes[..., : unit.others].var(axis=-1).mean(axis=1) / usual / _NOISE**2
    sizes = np.bincount([*pools.values()])
    return {
        name: Harm(
            surprises[pool] / sizes[pool], errors[pool] / sizes[pool], surveying.found[name].left
        )
        for name, pool in pools.items()
    }
