"""A conversation with a language model, whose cache is kept from turn to turn."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from bitline._base.types import Array
from bitline.data.chat import ChatTemplate, Message
from bitline.errors import BitlineWarning
from bitline.runtime.generation.replies import Reply, replies
from bitline.runtime.generation.session import tokenizer_of
from bitline.runtime.generation.tokens import Generator, Prompt

_ANSWER_SHARE = 1 / 8  # of the context, which earlier turns must leave free


class Conversation:
    def __init__(self, generator: Generator, system: str | None, usual_tokens: int) -> None:
        self._usual_tokens = usual_tokens
        self._generator, self._tokenizer = generator, tokenizer_of(generator.chip.program.binary)
        language = generator.language
        self._template = ChatTemplate(language.chat, self._tokenizer)
        if (end := self._template.end_token) is not None:
            generator.language = replace(language, end_tokens=(*language.end_tokens, end))
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []

    def _fitting_prompt(self, asked: Message) -> Array:
        """Return the next prompt. If it leaves too little room, the first turns are forgotten."""
        context, turns = self._generator.language.context, self._turns
        tokens = self._template.prompt([*self._system, *turns, asked])
        while len(tokens) > context * (1 - _ANSWER_SHARE) and turns:
            turns = turns[2:]
            tokens = self._template.prompt([*self._system, *turns, asked])
        if len(tokens) <= context and len(turns) < len(self._turns):
            message = f"the context of {context:,} tokens is full, so the first turns are forgotten"
            warnings.warn(message, BitlineWarning, stacklevel=2)
            self._turns = turns
        return tokens

    def answer(
        self,
        text: str,
        wanted: int | None,
        stops: Sequence[str],
        show: Callable[[str], None] | None,
    ) -> Reply:
        """Return the model's answer. If this fails, the conversation is as it was."""
        asked = {"role": "user", "content": text}
        prompt = Prompt(self._fitting_prompt(asked).tolist())
        room = self._generator.language.context - len(prompt.tokens) + 1
        wanted = wanted or min(self._usual_tokens, max(room, 1))
        (reply,) = replies(self._generator, self._tokenizer, [prompt], wanted, stops, show)
        self._turns += [asked, {"role": "assistant", "content": reply.text}]
        return reply
