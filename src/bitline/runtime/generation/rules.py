"""The host's choice of the next token, for a model whose files give rules for it."""

from collections.abc import Sequence

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa.binary import TokenRules


def likeliest(
    scores: Array, text: Sequence[int], new: int, rules: TokenRules, ends: Sequence[int]
) -> int:
    """Return the best token that the rules allow. The last `new` of `text` follow the prompt."""
    tokens, penalty = np.arange(len(scores)), rules.repetition_penalty
    penalised = np.where(scores < 0, scores * penalty, scores / penalty)
    scores = np.where(np.isin(tokens, text), penalised, scores)
    barred = [*rules.suppress_tokens, *_repeating(text, rules.no_repeat_ngram_size)]
    if len(text) < rules.min_length or new < rules.min_new_tokens:
        barred += ends
    return int(np.argmax(np.where(np.isin(tokens, barred), -np.inf, scores)))


def _repeating(text: Sequence[int], size: int) -> list[int]:
    """Return the tokens that would complete a run of `size` tokens that the text has already."""
    if not 0 < size <= len(text):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(text, size)
    start = text[len(text) - size + 1 :]
    return list(runs[(runs[:, :-1] == start).all(axis=1), -1])
