"""What a model's files say about choosing tokens, about stopping, and about how a text starts."""

from collections.abc import Mapping
from typing import Any

from bitline._base.arguments import whole
from bitline.compiler.llm.spoken import language_code
from bitline.errors import BitlineError
from bitline.hardware.isa.language import Mel, TokenRules

_MAX_COUNT = 1 << 31


def token_numbers(table: Mapping[str, Any], key: str, where: str) -> tuple[int, ...]:
    """Return the token or the list of tokens under a key, or none if it is absent."""
    given = table.get(key)
    numbers = [] if given is None else given if isinstance(given, list) else [given]
    if not all(type(number) is int for number in numbers):
        raise BitlineError(f"{where}: {key} must hold tokens' numbers, not {given!r}")
    return tuple(numbers)


def token_rules(table: Mapping[str, Any], where: str) -> TokenRules | None:
    """Return the rules that change which token is the likeliest, if there are any."""

    def count(key: str) -> int:
        return whole(f"{where}: {key}", table.get(key) or 0, 0, _MAX_COUNT)

    penalty = 1 if table.get("repetition_penalty") is None else table["repetition_penalty"]
    if not isinstance(penalty, int | float) or not 0 < penalty < _MAX_COUNT:
        raise BitlineError(
            f"{where}: repetition_penalty must be a positive number, not {penalty!r}"
        )
    rules = TokenRules(
        repetition_penalty=float(penalty),
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        suppress_tokens=token_numbers(table, "suppress_tokens", where),
        # In transformers, this one gives way to `min_new_tokens`.
        min_length=count("min_length") if table.get("min_new_tokens") is None else 0,
        min_new_tokens=count("min_new_tokens"),
        begin_suppress_tokens=token_numbers(table, "begin_suppress_tokens", where),
    )
    return None if rules == TokenRules() else rules


def _by_name(table: Mapping[str, Any], key: str, where: str) -> dict[str, int]:
    given = table.get(key) or {}
    if not isinstance(given, dict):
        raise BitlineError(f"{where}: {key} must be a table of tokens' numbers")
    token_numbers({key: list(given.values())}, key, where)
    return {name.strip("<|>"): token for name, token in given.items()}


def _forced(table: Mapping[str, Any], where: str) -> list[int | None]:
    """Return the tokens that older files set after the first. None leaves the language open."""
    pairs = table.get("forced_decoder_ids") or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and pair[0] == place
        for place, pair in enumerate(pairs, 1)
    ):
        raise BitlineError(f"{where}: forced_decoder_ids must be pairs, for the places from 1 on")
    forced = [token for _, token in pairs]
    token_numbers(
        {"forced_decoder_ids": [x for x in forced if x is not None]}, "forced_decoder_ids", where
    )
    return forced


def encoder_prompt(
    table: Mapping[str, Any], where: str
) -> tuple[tuple[int, ...], tuple[tuple[str, int], ...]]:
    """Return a decoder's first tokens, and the languages of which one follows the very first."""
    start = token_numbers(table, "decoder_start_token_id", where)[:1]
    start = start or token_numbers(table, "pad_token_id", where)[:1]
    if not start:
        raise BitlineError(f"{where} lacks decoder_start_token_id, with which each text starts")
    languages, tasks = (_by_name(table, key, where) for key in ("lang_to_id", "task_to_id"))
    forced, last = _forced(table, where), token_numbers(table, "no_timestamps_token_id", where)
    if not languages or table.get("is_multilingual") is False:
        rest = [token for token in forced if token is not None and token not in last]
        return (*start, *rest, *last), ()
    # A model that was tuned for one language names it. Any other may be told, or finds it out.
    named = {code: token for code, token in languages.items() if token in forced[:1]}
    if (spoken := table.get("language")) is not None:
        if (code := language_code(str(spoken))) not in languages:
            raise BitlineError(f"{where}: lang_to_id has no token for the language {spoken!r:.60}")
        named = {code: languages[code]}
    task = tasks.get(str(table.get("task"))) or next(iter(forced[1:2]), None)
    task = task or tasks.get("transcribe")
    return (*start, *([task] if task else []), *last), tuple((named or languages).items())


def read_mel(table: Mapping[str, Any]) -> Mel:
    """Return how sound is cut into frames, from a preprocessor_config.json or its defaults."""
    usual = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160}
    where = "preprocessor_config.json"
    return Mel(*(whole(f"{where}: {k}", table.get(k, x), 2, 1 << 20) for k, x in usual.items()))
