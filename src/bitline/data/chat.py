"""A conversation as tokens, by a model's own chat template. What people type stays text."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import numpy as np

from bitline._base.types import Array
from bitline.data.text import Tokenizer
from bitline.errors import BitlineError

Message = Mapping[str, str]  # its role and its content
_RENDERER = Path(__file__).with_name("chat_renderer.py")
_MOST_SECONDS = 30
_BRACKETED = re.compile(r"<\|.+\|>")  # a template may spell such a token in pieces
_PRIVATE_USE = 0xF0000  # the first of the characters that mean nothing


def _rendered(chat: bytes, messages: Sequence[Message]) -> str:
    """Run the template in a process of its own, which bounds its time and its memory."""
    request = json.dumps({"chat": chat.decode(errors="replace"), "messages": messages})
    try:
        done = subprocess.run(
            [sys.executable, "-P", _RENDERER],
            input=request.encode(),
            capture_output=True,
            timeout=_MOST_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        done = None
    if done is None or done.returncode:
        raise BitlineError("the model's chat template takes too much time or memory")
    answer = json.loads(done.stdout)
    if "error" in answer:
        raise BitlineError(f"the model's chat template fails: {answer['error']:.300}")
    return str(answer["text"])


class ChatTemplate:
    def __init__(self, chat: bytes, tokenizer: Tokenizer) -> None:
        if not chat:
            raise BitlineError(
                "the program has no chat template: its model came with none, or an earlier Bitline "
                "compiled it. `bitline generate` continues a text"
            )
        self._chat, self._tokenizer = chat, tokenizer
        # Some models do not mark all the tokens that their template gives a meaning as special.
        written = chat.decode(errors="replace")
        added = [x for x in tokenizer.added if len(x.text.strip()) > 1]
        self._special = [x for x in added if x.is_special]
        self._control = [
            x for x in added if x.is_special or x.text in written or _BRACKETED.fullmatch(x.text)
        ]

    def _broken(self, message: Message, mark: str) -> Message:
        """Put a mark within each control token that a message spells, so that it stays text."""
        # A model's own words may hold tokens such as <think>, which its template looks for.
        tokens = self._special if message["role"] == "assistant" else self._control
        if not tokens:
            return message
        spelt = "|".join(re.escape(token.text) for token in tokens)
        content = re.sub(f"(?=(?:{spelt}))(.)", rf"\1{mark}", message["content"], flags=re.DOTALL)
        unknown = self._tokens(mark, " ").tolist()  # which any strange character may well become
        made = set(self._tokens(content, mark).tolist()) - set(unknown)
        if hidden := [token.text for token in tokens if token.number in made]:
            raise BitlineError(
                f"the tokenizer would turn part of the text into its control token {hidden[0]}"
            )
        return {**message, "content": content}

    def _tokens(self, text: str, mark: str) -> Array:
        """Return a text's tokens, none of which reaches across a mark."""
        return np.concatenate([self._tokenizer.encode(x, marked=False) for x in text.split(mark)])

    def _split_up(self, message: Message, mark: str) -> Message:
        """Put a mark after each character of a person's text that could begin a control token."""
        if message["role"] == "assistant":
            return message
        starts = {token.text[0] for token in self._control}
        content = "".join(x + mark if x in starts else x for x in message["content"])
        return {**message, "content": content}

    def _controls_in(self, tokens: Array) -> list[int]:
        numbers = {token.number for token in self._control}
        return [token for token in tokens.tolist() if token in numbers]

    def prompt(self, messages: Sequence[Message]) -> Array:
        """Return the tokens of a conversation, up to where the model's answer begins."""
        used = "".join(message["content"] for message in messages) + self._chat.decode(
            errors="replace"
        )
        mark = next(x for x in map(chr, count(_PRIVATE_USE)) if x not in used)
        broken = [self._broken(x, mark) for x in messages]
        tokens = self._tokens(_rendered(self._chat, broken), mark)
        # A template that edits a text, as by removing a word, may join its pieces into a token.
        if (split_up := [self._split_up(x, mark) for x in broken]) != broken:
            safe = self._tokens(_rendered(self._chat, split_up), mark)
            if self._controls_in(safe) != self._controls_in(tokens):
                return safe
        return tokens

    @property
    def end_token(self) -> int | None:
        """The token that the tokenizer ends a turn with. A model's other files may not name it."""
        text = json.loads(self._chat).get("tokens", {}).get("eos_token")
        return next((token.number for token in self._special if token.text == text), None)
