"""The scores of every next token, and the perplexity that follows from them."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.data.loading import opened
from bitline.data.text import read_tokens
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.bus import Driver
from bitline.runtime.generation.session import (
    Session,
    language_of,
    open_session,
    read_sources,
    tokenizer_of,
)
from bitline.runtime.link import ProgramLink
from bitline.runtime.session import workers
from bitline.sim.analog import Conditions
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.decode.order import Order
from bitline.sim.values.batch import Meter

_MAX_LANES = 8
_BATCH_BYTES = 1 << 30  # of working memory for one thread's texts
_MAX_LOG_PERPLEXITY = 700  # exp() overflows float64 just above this
_LOOKED_AT = 256  # scores of each token, that stand for all when two chips are compared


class Texts(NamedTuple):
    tokens: Array  # [count] or [texts, count]
    sources: Array | None = None  # what the encoder reads for each text


def _fed(session: Session, texts: Texts, numbers: Array) -> Iterator[Array]:
    """Feed some of the texts, and yield the scores of each launch."""
    if texts.sources is not None:
        session.encode(0, texts.sources[numbers])
    return session.feed(np.atleast_2d(texts.tokens)[numbers], with_scores=True)


def _batches(chip: VirtualChip, texts: int, threads: int) -> list[Array]:
    """Return the numbers of the texts that run side by side, for each batch."""
    size = chip.loaded.program.layout.working.size_bytes
    lanes = max(min(_MAX_LANES, _BATCH_BYTES // max(size, 1), -(-texts // threads)), 1)
    return np.split(np.arange(texts), range(lanes, texts, lanes))


def _each_token(
    chip: VirtualChip,
    texts: Texts,
    conditions: Conditions | None,
    how: tuple[int, Order, int],
    keep: Callable[[Array, Array], Array],
) -> Array:
    """Run all windows in batches, and return what `keep` makes of each token's scores.

    `keep` takes scores [texts, count, vocabulary] and the tokens that come next.
    """
    (threads, order, seed), windows = how, np.atleast_2d(texts.tokens)
    batches = _batches(chip, len(windows), threads)
    following = np.roll(windows, -1, axis=1)
    done: list[int] = []

    def run(numbers: Array) -> Array:
        session = open_session(chip, numbers, analog, ExecutionOrder(order, seed))
        parts = []
        for scores in _fed(session, texts, numbers):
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
    texts: Texts,
    conditions: Conditions | None,
    threads: int,
    order: Order,
    seed: int,
) -> Array:
    """Return the scores of the whole vocabulary after each token of the data."""
    chip.loaded  # noqa: B018  # which refuses a program without weights
    scores = _each_token(chip, texts, conditions, (threads, order, seed), lambda y, _: y)
    return scores.reshape(*texts.tokens.shape, -1)


def _refuse_encoder(binary: Binary, what: str) -> None:
    if language_of(binary).serving.encoder:
        raise BitlineError(
            f"{what} is for a model that continues a text, and this one has an encoder: use "
            "`generate`, `verify` or `run`"
        )


def feed_metered(chip: VirtualChip, data: Any, meter: Meter, threads: int) -> int:
    """Feed all of the data's tokens to an ideal chip with a meter, and return their number.

    A text that is longer than the context starts afresh each time that it has filled it.
    """
    binary = chip.program.binary
    _refuse_encoder(binary, "a profile on data")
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


def scores_singly(link: ProgramLink, driver: Driver, texts: Texts) -> Array:
    """Return the same as `all_scores`, but run one text at a time through a driver."""
    numbers = np.arange(len(np.atleast_2d(texts.tokens)))[:, None]
    each = [np.hstack([*_fed(Session(link, driver, number), texts, number)]) for number in numbers]
    return np.concatenate(each).reshape(*texts.tokens.shape, -1)


def fitting_texts(binary: Binary, data: Any) -> Texts:
    """Read the data's tokens and any sources, and refuse them if they do not fit the program."""
    if binary.timing_only:
        raise BitlineError("this program was compiled with --timing-only, so it has no weights")
    language, sources = language_of(binary), None
    if language.serving.encoder:
        is_text = isinstance(data, str | os.PathLike) and Path(data).suffix.lower() != ".npz"
        if (
            is_text
            or not isinstance(data := opened(data), Mapping)
            or "decoder_input_ids" not in data
        ):
            source = "input_features" if language.serving.encoder.mel else "input_ids"
            raise BitlineError(
                f"this model has an encoder, so it takes the arrays '{source}' and "
                "'decoder_input_ids'. `generate` takes a text or a sound"
            )
        sources, data = read_sources(binary, data), data["decoder_input_ids"]
    tokens, context = read_tokens(data, tokenizer_of(binary)), language.context
    if not tokens.size or tokens.shape[-1] > context:
        raise BitlineError(
            f"the program's context is {context:,} tokens, and the data has {tokens.shape[-1]:,}"
            if tokens.size
            else "the data holds no tokens"
        )
    if sources is not None and len(sources) != (count := len(np.atleast_2d(tokens))):
        raise BitlineError(f"the data has {len(sources)} sources for {count} texts")
    return Texts(tokens, sources)


def windows_of(chip: VirtualChip, data: Any, limit: int | None) -> Array:
    """Cut the tokens into whole windows of the context's length, or one if they fill none."""
    binary = chip.program.binary
    chip.loaded  # noqa: B018
    _refuse_encoder(binary, "perplexity")
    tokens = read_tokens(data, tokenizer_of(binary))
    size = min(language_of(binary).context, tokens.shape[-1])
    if size < 2 or not tokens.size:
        raise BitlineError("the data and the program's context must each have two tokens or more")
    return tokens[..., : tokens.shape[-1] // size * size].reshape(-1, size)[:limit]


def window_losses(
    chip: VirtualChip, windows: Array, conditions: Conditions | None, threads: int
) -> tuple[Array, Array]:
    """Return the mean surprise at a token in nats for each window, and a few scores of each token.

    Each window starts afresh, and all but its first token are predicted.
    """

    def surprise(scores: Array, following: Array) -> Array:
        chosen = np.take_along_axis(scores, following[..., None], axis=2)[..., 0]
        some = scores[..., :: -(-scores.shape[2] // _LOOKED_AT)]
        losses = logsumexp(scores, axis=2) - chosen
        return np.dstack([losses, some - some.mean(axis=2, keepdims=True)])

    kept = _each_token(chip, Texts(windows), conditions, (threads, "consumers", 0), surprise)
    # A row for each score, so that its spread over the rows is that among a token's scores.
    return kept[:, :-1, 0].mean(axis=1, dtype=np.float64), kept[..., 1:].reshape(
        -1, kept.shape[2] - 1
    ).T


def perplexity(losses: Array) -> float:
    """Return the perplexity of windows that have these losses."""
    return float(np.exp(min(losses.mean(), _MAX_LOG_PERPLEXITY)))
