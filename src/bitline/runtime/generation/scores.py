"""The scores of every next token, and the perplexity that follows from them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.data.text import read_tokens
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.bus import Driver
from bitline.runtime.generation.session import Session, language_of, open_session, tokenizer_of
from bitline.runtime.link import ProgramLink
from bitline.runtime.session import workers
from bitline.sim.analog import Conditions
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.decode.order import Order
from bitline.sim.values.batch import Meter

_MAX_LANES = 8
_BATCH_BYTES = 1 << 30  # of working memory for one thread's texts
_MAX_LOG_PERPLEXITY = 700  # exp() overflows float64 just above this


def _batches(chip: VirtualChip, texts: int, threads: int) -> list[Array]:
    """Return the numbers of the texts that run side by side, for each batch."""
    size = chip.loaded.program.layout.working.size_bytes
    lanes = max(min(_MAX_LANES, _BATCH_BYTES // max(size, 1), -(-texts // threads)), 1)
    return np.split(np.arange(texts), range(lanes, texts, lanes))


def _each_token(
    chip: VirtualChip,
    windows: Array,
    conditions: Conditions | None,
    how: tuple[int, Order, int],
    keep: Callable[[Array, Array], Array],
) -> Array:
    """Run all windows in batches, and return what `keep` makes of each token's scores.

    `keep` takes scores [texts, count, vocabulary] and the tokens that come next.
    """
    threads, order, seed = how
    batches = _batches(chip, len(windows), threads)
    following = np.roll(windows, -1, axis=1)
    done: list[int] = []

    def run(numbers: Array) -> Array:
        session = open_session(chip, numbers, analog, ExecutionOrder(order, seed))
        parts = []
        for scores in session.feed(windows[numbers], with_scores=True):
            parts.append(
                keep(scores, following[numbers, : session.position][:, -scores.shape[1] :])
            )
            done.append(scores[..., 0].size)
            report("Running", sum(done), windows.size)
        return np.concatenate(parts, axis=1)

    with workers(threads) as pool:
        analog = chip.analog(conditions) if conditions else None
        return np.concatenate([*pool.map(run, batches)])


def all_scores(
    chip: VirtualChip,
    data: Any,
    conditions: Conditions | None,
    threads: int,
    order: Order,
    seed: int,
) -> Array:
    """Return the scores of the whole vocabulary after each token of the data."""
    chip.loaded  # noqa: B018  # which refuses a program without weights
    tokens = fitting_tokens(chip.program.binary, data)
    how, windows = (threads, order, seed), np.atleast_2d(tokens)
    return _each_token(chip, windows, conditions, how, lambda y, _: y).reshape(*tokens.shape, -1)


def feed_metered(chip: VirtualChip, data: Any, meter: Meter, threads: int) -> int:
    """Feed all of the data's tokens to an ideal chip with a meter, and return their number.

    A text that is longer than the context starts afresh each time that it has filled it.
    """
    binary = chip.program.binary
    texts = np.atleast_2d(read_tokens(data, tokenizer_of(binary)))
    if not texts.size:
        raise BitlineError("the data holds no tokens")
    context = language_of(binary).context
    whole = texts.shape[1] // context * context
    parts = texts[:, :whole].reshape(-1, context), texts[:, whole:]
    batches = [x[rows] for x in parts if x.size for rows in _batches(chip, len(x), threads)]
    done: list[int] = []

    def feed(tokens: Array) -> None:
        session = open_session(chip, np.arange(len(tokens)), None, meter=meter)
        for likeliest in session.feed(tokens, with_scores=False):
            done.append(likeliest.size)
            report("Running", sum(done), texts.size)

    with workers(threads) as pool:
        list(pool.map(feed, batches))
    return texts.size


def scores_singly(link: ProgramLink, driver: Driver, tokens: Array) -> Array:
    """Return the same as `all_scores`, but run one text at a time through a driver."""
    texts = [
        np.hstack([*Session(link, driver, np.array([number])).feed(text[None], with_scores=True)])
        for number, text in enumerate(np.atleast_2d(tokens))
    ]
    return np.concatenate(texts).reshape(*tokens.shape, -1)


def fitting_tokens(binary: Binary, data: Any) -> Array:
    """Read the data's tokens, and refuse them if they do not fit the program's context."""
    tokens, context = read_tokens(data, tokenizer_of(binary)), language_of(binary).context
    if not tokens.size or tokens.shape[-1] > context:
        raise BitlineError(
            f"the program's context is {context:,} tokens, and the data has {tokens.shape[-1]:,}"
            if tokens.size
            else "the data holds no tokens"
        )
    return tokens


def windows_of(chip: VirtualChip, data: Any, limit: int | None) -> Array:
    """Cut the tokens into whole windows of the context's length, or one if they fill none."""
    binary = chip.program.binary
    chip.loaded  # noqa: B018
    tokens = read_tokens(data, tokenizer_of(binary))
    size = min(language_of(binary).context, tokens.shape[-1])
    if size < 2 or not tokens.size:
        raise BitlineError("perplexity needs a context and a text of two tokens or more")
    return tokens[..., : tokens.shape[-1] // size * size].reshape(-1, size)[:limit]


def window_losses(
    chip: VirtualChip, windows: Array, conditions: Conditions | None, threads: int
) -> Array:
    """Return the mean surprise at a token, in nats, for each window.

    Each starts afresh, and all but its first token are predicted.
    """

    def surprise(scores: Array, following: Array) -> Array:
        chosen = np.take_along_axis(scores, following[..., None], axis=2)[..., 0]
        return np.asarray(logsumexp(scores, axis=2) - chosen, np.float64)

    losses = _each_token(chip, windows, conditions, (threads, "consumers", 0), surprise)
    return np.asarray(losses[:, :-1].mean(axis=1))


def perplexity(losses: Array) -> float:
    """Return the perplexity of windows that have these losses."""
    return float(np.exp(min(losses.mean(), _MAX_LOG_PERPLEXITY)))
