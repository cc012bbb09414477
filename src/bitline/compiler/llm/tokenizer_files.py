"""One tokenizer.json for a program, from all the files in which transformers keeps a tokenizer.

The JSON is written here, since its format is stable and the tokenizers library's classes are not.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from bitline._base.files import read_text
from bitline.compiler.llm.json_files import MAX_FILE_BYTES, optional_table, read_table
from bitline.errors import BitlineError

FILES = (
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_MAX_TEMPLATE_BYTES = 1 << 20
_GPT2_CLASSES = ("GPT2Tokenizer", "GPT2TokenizerFast")
_GPT2_END = "<|endoftext|>"
# In the order in which transformers numbers those that are new.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class _Token(BaseModel):
    """A token that is matched in the text before the text is split."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # unless it is given, an ordinary token is and a special one not
    special: bool = False


class _Vocabulary(BaseModel):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(BaseModel):
    """The parts of a tokenizer.json that the other files add to."""

    model: _Vocabulary
    added_tokens: list[dict[str, Any]] = []
    pre_tokenizer: dict[str, Any] | None = None


class _Numbered(BaseModel):
    added_tokens_decoder: dict[int, _Token]


def _settings(folder: Path) -> dict[str, Any]:
    settings = optional_table(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # which replaced the two older files
        settings |= optional_table(folder / "special_tokens_map.json")
    return settings


def chat_json(folder: Path) -> bytes:
    """Return the chat template and the tokens that it may name, or nothing if there is none."""
    settings, path = _settings(folder), folder / "chat_template.jinja"
    template = (
        read_text(path, _MAX_TEMPLATE_BYTES) if path.is_file() else settings.get("chat_template")
    )
    if isinstance(template, list):  # of several, each with a name
        usual = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(usual, {}).get("template")
    if not isinstance(template, str) or not template:
        return b""
    given = ((role, settings.get(role)) for role in _ROLES)
    texts = {role: x.get("content") if isinstance(x, dict) else x for role, x in given}
    tokens = {role: text for role, text in texts.items() if isinstance(text, str)}
    return json.dumps({"template": template, "tokens": tokens}).encode()


def tokenizer_json(folder: Path, declared_class: object) -> bytes:
    """Return the tokenizer's JSON, or nothing if there is none.

    `declared_class` is from config.json.
    """
    is_whole = (folder / "tokenizer.json").is_file()
    if not is_whole and not all((folder / name).is_file() for name in ("vocab.json", "merges.txt")):
        return b""
    settings = _settings(folder)
    if settings.get("split_special_tokens"):
        raise BitlineError("tokenizer_config.json: split_special_tokens = true is not supported")
    kind = settings.get("tokenizer_class") or declared_class
    is_gpt2 = kind in _GPT2_CLASSES if kind else not is_whole
    if not is_whole and not is_gpt2:
        raise BitlineError(
            f"the tokenizer_class {kind!r} is read only from a tokenizer.json, and the model has "
            "none: save its tokenizer with transformers, which writes one"
        )
    table = read_table(folder / "tokenizer.json") if is_whole else _byte_level(folder)
    try:
        parts = _Tokenizer.model_validate(table)
        vocabulary = _numbers(parts.model)
        if is_gpt2 and (_GPT2_END in vocabulary or not is_whole):
            settings = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _GPT2_END) | settings
        table["added_tokens"] = _added_tokens(folder, settings, vocabulary, parts.added_tokens)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:3]))
        raise BitlineError(
            f"the tokenizer's files in {folder} are malformed: {place}: {first['msg']}"
        ) from None
    if is_gpt2 and "add_prefix_space" in settings and parts.pre_tokenizer:
        table["pre_tokenizer"]["add_prefix_space"] = bool(settings["add_prefix_space"])
    if not is_whole:  # a tokenizer.json says for itself how it marks a text
        table["post_processor"] = _marks(settings, table["added_tokens"])
    return json.dumps(table, separators=(",", ":")).encode()


def _byte_level(folder: Path) -> dict[str, Any]:
    """Return GPT-2's tokenizer, as it is before any tokens are added."""
    lines = read_text(folder / "merges.txt", MAX_FILE_BYTES).splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    bytes_as_text = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "pre_tokenizer": dict(bytes_as_text),
        "decoder": dict(bytes_as_text),
        "model": {"type": "BPE", "vocab": read_table(folder / "vocab.json"), "merges": merges},
    }


def _numbers(model: _Vocabulary) -> dict[str, int]:
    if isinstance(model.vocab, dict):
        return model.vocab
    return {text: number for number, (text, _) in enumerate(model.vocab)}


def _token(given: Any) -> _Token:
    return _Token.model_validate({"content": given} if isinstance(given, str) else given)


def _special_tokens(settings: Mapping[str, Any]) -> Iterator[_Token]:
    """Yield the tokens that have a role, and then those that are only listed as special."""
    named = [settings.get(role) for role in _ROLES]
    named += [
        value
        for key, value in settings.items()
        if key.endswith("_token") and key not in _ROLES and isinstance(value, str)
    ]
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    more = list(more.values()) if isinstance(more, dict) else more
    for given in filter(None, named + (more if isinstance(more, list) else [more])):
        yield _token(given).model_copy(update={"special": True})


def _numbered_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, _Token]:
    if "added_tokens_decoder" in settings:
        return _Numbered.model_validate(settings).added_tokens_decoder
    older = optional_table(folder / "added_tokens.json")
    tokens = {str(number): {"content": text} for text, number in older.items()}
    return _Numbered.model_validate({"added_tokens_decoder": tokens}).added_tokens_decoder


def _added_tokens(
    folder: Path,
    settings: Mapping[str, Any],
    vocabulary: Mapping[str, int],
    present: list[dict[str, Any]],
) -> list[dict[str, Any]]:
    """Return the entries of `added_tokens`: those present, and those that the other files give."""
    entries = {_token(entry).content: entry for entry in present}
    special = {token.content: token for token in _special_tokens(settings)}

    def add(token: _Token) -> int:
        """Add a token and return its number, which is the next one if the vocabulary lacks it."""
        known = entries.get(token.content, {}).get("id", vocabulary.get(token.content))
        number = len(vocabulary.keys() | entries.keys()) if known is None else known
        is_special = token.special or token.content in special
        normalized = not is_special if token.normalized is None else token.normalized
        flags = token.model_dump() | {"special": is_special, "normalized": normalized}
        entries[token.content] = {"id": number, **flags}
        return int(number)

    for stated, token in sorted(_numbered_tokens(folder, settings).items()):
        if (number := add(token)) != stated:
            raise BitlineError(
                f"the tokenizer's files in {folder} disagree: the added token {token.content!r} "
                f"has the number {stated}, and by the vocabulary it is {number}"
            )
    for token in special.values():
        if token.content not in entries:
            add(token)
    return list(entries.values())


def _marks(settings: Mapping[str, Any], added: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the post-processor that puts a start or an end token around a prompt."""
    numbers = {entry["content"]: entry["id"] for entry in added}

    def mark(role: str) -> list[str]:
        is_wanted = settings.get(f"add_{role}") and settings.get(role)
        return [_token(settings[role]).content] if is_wanted else []

    def pieces(kind: str, names: list[str]) -> list[dict[str, Any]]:
        return [{kind: {"id": name, "type_id": 0}} for name in names]

    start, end = mark("bos_token"), mark("eos_token")
    if not start and not end:
        return None
    single = pieces("SpecialToken", start) + pieces("Sequence", ["A"]) + pieces("SpecialToken", end)
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + pieces("Sequence", ["B"]),
        "special_tokens": {x: {"id": x, "ids": [numbers[x]], "tokens": [x]} for x in start + end},
    }
