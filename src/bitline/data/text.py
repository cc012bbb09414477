"""Between text and the numbers of tokens."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitline._base.extras import extra
from bitline._base.files import read_text
from bitline._base.types import Array
from bitline.data.loading import opened
from bitline.data.samples import as_array
from bitline.errors import BitlineError

_MAX_TEXT_BYTES = 1 << 24  # a tokenizer takes a hundred times as much memory


@contextmanager
def _refusing(message: str) -> Iterator[None]:
    """Report what the tokenizers library says of its input. Any other error is not the input's."""
    try:
        yield
    except Exception as error:
        if type(error) not in (Exception, ValueError):  # before its version 1, and since
            raise
        raise BitlineError(f"{message}: {error}") from None


class AddedToken(NamedTuple):
    number: int
    text: str
    is_special: bool


class Decoding:
    """This gives the text that each token adds. A character may take several tokens."""

    def __init__(
        self, step: Callable[[int], str | None], decode: Callable[[list[int]], str]
    ) -> None:
        self._step, self._decode = step, decode
        self._held: list[int] = []

    def add(self, token: int) -> str:
        piece = self._step(token)
        self._held = [] if piece else [*self._held, token]
        return piece or ""

    def rest(self) -> str:
        """Return the text of the last tokens, which end within a character."""
        return self._decode(self._held)


class Tokenizer:
    """A model's tokenizer, which is made from its JSON when it is first needed."""

    def __init__(self, data: bytes, vocabulary: int) -> None:
        self._data, self.vocabulary = data, vocabulary

    @cached_property
    def _loaded(self) -> Any:
        if not self._data:
            raise BitlineError(
                "the model came with no tokenizer.json, so it takes tokens' numbers and no text"
            )
        tokenizers = extra("tokenizers", "llm")
        version = f"tokenizers {tokenizers.__version__}"
        with _refusing(f"the model's tokenizer.json is malformed, or is not for {version}"):
            made = tokenizers.Tokenizer.from_str(self._data.decode(errors="replace"))
            if hasattr(made, "compile"):  # since version 1, only a compiled tokenizer encodes
                made.truncation = made.padding = None
                return made.compile()
        made.no_truncation()
        made.no_padding()
        return made

    def encode(self, text: str, marked: bool) -> Array:
        """Return a text's tokens. `marked` adds what the model expects at the start of a text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BitlineError(f"the tokenizer cannot take this text: {error}") from None
        loaded = self._loaded
        with _refusing("the tokenizer cannot take this text"):
            tokens = loaded.encode(text, add_special_tokens=marked).ids
        return as_tokens(np.array(tokens, np.int64), self.vocabulary)

    def decoding(self, prompt: Array) -> "Decoding":
        """Return what turns the tokens after a prompt into text, as they come."""
        if hasattr(self._loaded, "decode_stream"):  # since version 1
            step = self._loaded.decode_stream(prompt.tolist(), skip_special_tokens=True).step
        else:
            stream = extra("tokenizers.decoders", "llm").DecodeStream(prompt.tolist(), True)
            step = partial(stream.step, self._loaded)
        return Decoding(step, self._loaded.decode)

    @cached_property
    def added(self) -> list[AddedToken]:
        """The tokens that are matched in a text before it is split."""
        self._loaded  # noqa: B018  # which refuses a malformed one
        entries = json.loads(self._data.decode(errors="replace")).get("added_tokens") or []
        return [AddedToken(x["id"], x["content"], x["special"]) for x in entries]


def as_tokens(value: Any, vocabulary: int) -> Array:
    array = as_array(value, "the tokens")
    if array.ndim not in (1, 2):
        raise BitlineError(f"tokens come as [count] or [N, count], and not as {list(array.shape)}")
    if len(bad := array[~((array >= 0) & (array < vocabulary) & (array == np.floor(array)))]):
        raise BitlineError(f"{bad[0]} is no token: the model's are 0 to {vocabulary - 1}")
    return array.astype(np.int32)


def read_tokens(data: Any, tokenizer: Tokenizer, marked: bool = False) -> Array:
    """Read tokens from a text file, or from numbers in any form that data takes."""
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() not in (".npy", ".npz"):
        text = read_text(data, _MAX_TEXT_BYTES)
        return tokenizer.encode(text.replace("\r\n", "\n").replace("\r", "\n"), marked)
    if isinstance(data := opened(data), Mapping):
        if not (names := [name for name in ("input_ids", "x") if name in data]):
            raise BitlineError("the data has no array for the input 'input_ids' (or 'x')")
        data = data[names[0]]
    return as_tokens(data, tokenizer.vocabulary)
