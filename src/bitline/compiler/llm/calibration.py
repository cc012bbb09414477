"""The texts that a language model is calibrated on, and the pass over them that quantizes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.compiler.llm import block, weights
from bitline.compiler.llm.config import FRAMES_A_POSITION, Layer
from bitline.compiler.llm.forms import Forms
from bitline.compiler.llm.quantize import QuantizedMatrix, key_smoothing, quantize_matrix
from bitline.compiler.llm.reference import Floats, Texts, centred_error
from bitline.compiler.llm.source import ModelFiles
from bitline.data.mel import log_mel, read_frames
from bitline.data.text import Tokenizer, read_tokens
from bitline.errors import BitlineError

_TOKENS, _FITTING_TOKENS, _WINDOW = 2048, 8192, 256
_LEAST_TOKENS = 16
_SOURCE_WINDOW, _MOST_SOURCES, _MOST_CLIPS = 48, 16, 4
_DECODED_TOKENS, _MOST_STEPS = 384, 96  # of all sources together, and of one
_NOISE_LEVEL = 0.05  # of the sound that stands in for a recording


def _windows(source: ModelFiles, calib: Any, window: int, most: int) -> Array:
    """Return windows of tokens that are spread over the calibration text.

    Without a text, random tokens stand in, since they too show the large channels.
    """
    vocabulary = source.config.vocabulary
    if calib is None:
        tokens = np.random.default_rng(0).integers(vocabulary, size=_TOKENS)
    else:
        tokens = read_tokens(calib, Tokenizer(source.tokenizer, vocabulary)).ravel()
    if len(tokens) < _LEAST_TOKENS:
        raise BitlineError(
            f"calibration needs {_LEAST_TOKENS} tokens or more, and has {len(tokens)}"
        )
    window = min(window, len(tokens))
    starts = np.linspace(0, len(tokens) - window, min(len(tokens), most) // window).astype(int)
    return np.asarray(tokens[starts[:, None] + np.arange(window)])


def _sources(source: ModelFiles, calib: Any, context: int) -> Array:
    config, encoder = source.config, source.encoder
    assert encoder
    if not encoder.mel:
        tokens = _windows(
            source, calib, min(context, _SOURCE_WINDOW), _SOURCE_WINDOW * _MOST_SOURCES
        )
        tokens[:, -1] = next(iter(source.end_tokens), tokens[:, -1])  # as every real source ends
        return tokens
    shape = FRAMES_A_POSITION * config.source_positions, config.mel_bins
    if calib is None:
        noise = np.random.default_rng(0).normal(0, _NOISE_LEVEL, shape[0] * encoder.mel.hop // 2)
        return log_mel(noise, encoder.mel, shape)[None]
    clips = read_frames(calib, encoder.mel, shape)
    return clips[:: -(-len(clips) // _MOST_CLIPS)]


class _Writing(Floats):
    """This is run once for each token, so it keeps the matrices that it has read."""

    def __init__(self, source: ModelFiles, texts: Texts) -> None:
        super().__init__(source, texts)
        self._matrix = cache(partial(weights.matrix, source))

    def product(self, matrix: str, x: Array) -> Array:
        return self._matrix(matrix)(x[:, :, -1:] if matrix == "head" else x)


def _decoded(source: ModelFiles, sources: Array, context: int) -> Texts:
    """Return what the float model writes for these sources, with no end and some variety."""
    encoder, random = source.encoder, np.random.default_rng(0)
    assert encoder
    start = [*encoder.prompt[:1], *[None] * bool(encoder.languages), *encoder.prompt[1:]]
    unit = _Writing(source, Texts(np.full((len(sources), 1), start[0]), sources))
    block.encode(unit, source.config)
    ends = [token for token in source.end_tokens if 0 <= token < source.config.vocabulary]
    for place in range(1, min(context, _DECODED_TOKENS // len(sources), _MOST_STEPS)):
        report("Writing texts to calibrate on")
        scores = block.decode(unit, source.config)[0, :, -1]
        scores[:, ends] = -np.inf
        tokens = (scores + random.gumbel(scale=0.5, size=scores.shape)).argmax(axis=1)
        if place < len(start) and start[place] is not None:
            tokens[:] = start[place]
        unit.texts = replace(unit.texts, tokens=np.column_stack([unit.texts.tokens, tokens]))
    return unit.texts


def calibration_texts(source: ModelFiles, calib: Any, context: int, fits: bool) -> Texts:
    """Return the texts to calibrate on. If weights are to be fitted to them, there are more."""
    if source.encoder:
        return _decoded(source, _sources(source, calib, context), context)
    # Learned positions change the channels' sizes, so calibration must reach the last ones.
    window = min(context, _TOKENS if source.config.positioning == "learned" else _WINDOW)
    return Texts(_windows(source, calib, window, _FITTING_TOKENS if fits else _TOKENS))


@dataclass(frozen=True)
class Quantized:
    forms: Forms
    matrices: Mapping[str, QuantizedMatrix]
    keys: Mapping[str, Array]  # the smoothing of each attention's queries and keys


class _Quantizing(Floats):
    """This quantizes each matrix as it meets it.

    If any has few bits, a second stream goes through the quantized ones, and each matrix is
    fitted to turn that stream's inputs into the first one's outputs.
    """

    def __init__(self, source: ModelFiles, texts: Texts, forms: Forms, clips: bool) -> None:
        super().__init__(source, texts, 1 + any(x.bits < 8 for x in forms.values()))
        self.forms, self.clips = forms, clips
        self.matrices: dict[str, QuantizedMatrix] = {}
        self.keys: dict[str, Array] = {}

    def product(self, matrix: str, x: Array) -> Array:
        report("Calibrating and quantizing", len(self.matrices), len(self.forms))
        dense, form = weights.matrix(self.source, matrix), self.forms[matrix]
        rows = x.reshape(self.streams, -1, x.shape[-1])
        in_floats = rows[0] if self.streams > 1 else None
        made = self.matrices[matrix] = quantize_matrix(dense, rows[-1], form, self.clips, in_floats)
        if matrix == "head":  # nothing comes after the largest matrix of all
            return x
        return dense(x) if self.streams == 1 else np.stack([dense(x[0]), made.applied(x[1], form)])

    def meet(self, attention: str, layer: Layer, queries: Array, keys: Array) -> None:
        samples = (
            np.moveaxis(x[0], 3, 1).reshape(-1, *x.shape[2:4], x.shape[5]) for x in (queries, keys)
        )
        queries, keys = samples
        self.keys[attention] = key_smoothing(
            queries, keys, len(layer.rope.frequencies) if layer.rope else 0
        )


def quantize_model(source: ModelFiles, texts: Texts, forms: Forms, clips: bool) -> Quantized:
    unit = _Quantizing(source, texts, forms, clips)
    unit.run()
    return Quantized(forms, unit.matrices, unit.keys)


class _InIntegers(Floats):
    def __init__(self, source: ModelFiles, texts: Texts, quantized: Quantized) -> None:
        super().__init__(source, texts)
        self._quantized = quantized

    def product(self, matrix: str, x: Array) -> Array:
        return self._quantized.matrices[matrix].applied(x, self._quantized.forms[matrix])


def rounding_error(source: ModelFiles, texts: Texts, wanted: Array, quantized: Quantized) -> float:
    """Estimate the scores' error from the matrices alone, to guide choices."""
    report("Estimating the error")
    return centred_error(_InIntegers(source, texts, quantized).run()[0], wanted)
