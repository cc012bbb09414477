"""A language model that is read and quantized, and so is ready for any chip with its wishes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bitline._base.arguments import whole
from bitline._base.files import PathLike
from bitline._base.types import Array
from bitline.compiler.llm.calibration import calibration_texts
from bitline.compiler.llm.config import Config
from bitline.compiler.llm.forms import Forms, Wishes, first_forms
from bitline.compiler.llm.harm import Harm
from bitline.compiler.llm.numbers import Numbers, numbers_of
from bitline.compiler.llm.precision import quantized_within_bound, with_extra_bits
from bitline.compiler.llm.reference import Texts, float_scores
from bitline.compiler.llm.source import open_source
from bitline.compiler.llm.tokenizer_files import chat_json
from bitline.errors import BitlineError
from bitline.hardware.isa.language import Language, Serving

_USUAL_CONTEXT, _USUAL_SOURCE, _MAX_CONTEXT = 1024, 512, 1 << 20
_EXAM_TOKENS = 64
_MANY_WINDOWS = 16  # of which one can be spared for the exam


@dataclass(frozen=True)
class Contents:
    """These are what a program that is only for timing lacks."""

    numbers: Numbers
    forms: Forms
    harms: Mapping[str, Harm] | None
    notes: tuple[str, ...]
    tokenizer: bytes
    chat: bytes
    exam: Texts  # a few tokens of the calibration, to measure the program on
    wanted: Array  # the float model's scores for them


@dataclass(frozen=True)
class Decoder:
    model: PathLike
    calib: Any
    config: Config
    wishes: Wishes
    timing_only: bool
    language: Language  # without its tokenizer, and all that follows from the layout

    @property
    def context(self) -> int:
        return self.language.context

    @cached_property
    def blind_forms(self) -> Forms:
        """The forms if all matrices mattered alike, for which no weights are needed."""
        return with_extra_bits(
            self.config, first_forms(self.config, self.wishes), self.wishes, None
        )

    @cached_property
    def contents(self) -> Contents | None:
        if self.timing_only:
            return None
        source, wishes = open_source(self.model, with_weights=True), self.wishes
        fits = wishes.bits == "auto" or any(x.bits < 8 for x in self.blind_forms.values())
        texts = calibration_texts(source, self.calib, self.context, fits)
        exam = texts.first(1, _EXAM_TOKENS)
        if (
            fits and len(texts.tokens) >= _MANY_WINDOWS
        ):  # weights do best on what they were fitted to
            texts = Texts(texts.tokens[1:], None if texts.sources is None else texts.sources[1:])
        wanted = float_scores(source, exam)
        outcome = quantized_within_bound(source, texts, wishes, exam, wanted)
        numbers = numbers_of(source, outcome.quantized, self.context)
        chosen = outcome.quantized.forms, outcome.harms, outcome.notes
        return Contents(numbers, *chosen, source.tokenizer, chat_json(source.folder), exam, wanted)


def _context(config: Config, given: int | None) -> int:
    usual = _USUAL_SOURCE if config.encoder_layers else _USUAL_CONTEXT
    context = min(config.positions, usual) if given is None else given
    if whole("context", context, 1, _MAX_CONTEXT) > config.positions:
        raise BitlineError(
            f"the model knows {config.positions:,} positions, so --context cannot be {context:,}"
        )
    return int(context)


def open_decoder(
    model: PathLike, calib: Any, wishes: Wishes, context: int | None, timing_only: bool
) -> Decoder:
    if isinstance(calib, str | os.PathLike) and not os.path.exists(calib):  # before any download
        raise BitlineError(f"cannot read {calib}: there is no such file")
    if timing_only and wishes.bits == "auto":
        raise BitlineError("--weight-bits auto needs the weights, which --timing-only leaves out")
    source = open_source(model, with_weights=False)
    serving = Serving(encoder=source.encoder)
    language = Language(
        _context(source.config, context), source.end_tokens, b"", source.rules, serving
    )
    return Decoder(model, calib, source.config, wishes, timing_only, language)
