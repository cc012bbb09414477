"""The host's choice of the next token: by a model's own rules, and by chance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite

import numpy as np
from scipy.special import softmax

from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.hardware.isa.language import Language, TokenRules


@dataclass(frozen=True)
class Sampling:
    """This says how tokens are drawn. At a temperature of 0, the likeliest is taken."""

    temperature: float = 0.0
    top_k: int = 0  # only so many of the likeliest may be drawn; 0 is for all
    top_p: float = 1.0  # likewise, the fewest whose chances reach this
    seed: int = 0

    def __post_init__(self) -> None:
        if not isfinite(self.temperature) or self.temperature < 0:
            raise BitlineError(f"--temperature must be 0 or more, not {self.temperature}")
        if self.top_k < 0:
            raise BitlineError(f"--top-k must be 0 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise BitlineError(f"--top-p must be above 0 and at most 1, not {self.top_p}")


def needs_scores(language: Language, sampling: Sampling, new: int) -> bool:
    """Tell whether the chip's own likeliest token will not do, once a text has so many new ones."""
    rules = language.rules or TokenRules()
    if language.serving.suppresses:
        rules = replace(rules, suppress_tokens=())
    if new:
        rules = replace(rules, begin_suppress_tokens=())
    return sampling.temperature > 0 or rules != TokenRules()


def _repeating(text: Sequence[int], size: int) -> list[int]:
    """Return the tokens that would complete a run of `size` tokens that the text has already."""
    if not 0 < size <= len(text):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(text, size)
    start = text[len(text) - size + 1 :]
    return list(runs[(runs[:, :-1] == start).all(axis=1), -1])


def ruled(scores: Array, text: Sequence[int], new: int, language: Language) -> Array:
    """Return the scores under a model's rules. The last `new` of `text` follow the prompt."""
    if not (rules := language.rules):
        return scores
    tokens, penalty = np.arange(len(scores)), rules.repetition_penalty
    penalised = np.where(scores < 0, scores * penalty, scores / penalty)
    scores = np.where(np.isin(tokens, text), penalised, scores)
    barred = [*rules.suppress_tokens, *_repeating(text, rules.no_repeat_ngram_size)]
    if not new:
        barred += rules.begin_suppress_tokens
    if len(text) < rules.min_length or new < rules.min_new_tokens:
        barred += language.end_tokens
    return np.where(np.isin(tokens, barred), -np.inf, scores)


def chances(scores: Array, sampling: Sampling) -> Array:
    """Return each token's chance: at the temperature, among the top k, and then among the top p."""
    order = np.argsort(-scores, kind="stable")[: sampling.top_k or None]
    with np.errstate(over="ignore"):  # at a tiny temperature, all but the best go to -inf
        kept = softmax((scores[order].astype(np.float64) - scores[order[0]]) / sampling.temperature)
    if sampling.top_p < 1:
        kept[np.cumsum(kept) - kept >= sampling.top_p] = 0
    return np.bincount(order, kept / kept.sum(), len(scores))


def drawn(scores: Array, sampling: Sampling, random: np.random.Generator) -> int:
    if not sampling.temperature or not np.isfinite(scores.max()):
        return int(np.argmax(scores))
    return int(random.choice(len(scores), p=chances(scores, sampling)))
