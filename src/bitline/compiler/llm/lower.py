"""A model's one program, which serves a source, a prompt's tokens, and each new token."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from bitline._base.collector import collector_paused
from bitline.compiler.codegen.builder import ProgramBuilder
from bitline.compiler.llm import block
from bitline.compiler.llm.caches import positions_of
from bitline.compiler.llm.config import FRAMES_A_POSITION
from bitline.compiler.llm.layout import DecoderLayout, Job
from bitline.compiler.llm.numbers import Constants, Numbers
from bitline.compiler.llm.on_chip import LIKELIEST, READING, SCORES, SOURCE, TOKENS, OnChip, Pieces
from bitline.compiler.llm.ranking import likeliest
from bitline.compiler.llm.rows import Rows
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.flow import Feed, LayerFlow
from bitline.hardware.isa.language import Language, Launches, Serving


def _serving(job: Job, layout: DecoderLayout, language: Language) -> Serving:
    config, encoder = job.config, language.serving.encoder
    if encoder:
        # A convolution has a stage, the first one for all frames. Each attention ends another.
        stages = (FRAMES_A_POSITION,) * bool(config.mel_bins) + (1,) * (
            len(config.encoder_layers) + 1
        )
        encoder = replace(encoder, length=config.source_length(job.context), stages=stages)
    long_from = max((rope.long_from for rope in config.ropes), default=0)
    long_from = long_from if long_from < job.context else 0
    suppresses = bool(language.rules and language.rules.suppress_tokens)
    return Serving(layout.batch, layout.in_flight, layout.ring, long_from, suppresses, encoder)


def _give_results(unit: OnChip, head: Pieces, barred: Collection[int]) -> None:
    b, rows, size = unit.b, unit.rows, head.width
    scores = b.buffer("global", 0, "float32", t=rows.all, n=size)
    shards = len(unit.layout.slabs["head"])
    bests = b.buffer("shared", unit.home("head"), "float32", n=shards, t=rows.all, c=2)
    is_barred = np.isin(np.arange(size), [*barred])
    tokens = likeliest(unit.constants, rows, head.parts, bests, scores, is_barred)
    # In this order, both cross the chips at once.
    b.emit(READING, isa.Read, src=tokens.use(), slot=LIKELIEST)
    b.emit(READING, isa.Read, src=scores.cut("n", 0, rows.if_scores(size)).use(), slot=SCORES)


def _flow(
    job: Job, layout: DecoderLayout, names: tuple[str, ...], feeds: Mapping[str, list[str]]
) -> tuple[LayerFlow, ...]:
    """Return what each layer needs. The vector unit scales each sum, and raises e to each score."""
    config, tags = job.config, {name: tag for tag, name in enumerate(names)}
    operations = {name: shape.outputs for name, shape in config.matrices.items()}
    for x in config.attentions:
        operations[x.name] = x.layer.heads * min(positions_of(job, x, 0), x.layer.window or 1 << 31)
    return tuple(
        LayerFlow(
            tuple(
                Feed(tags[x], "all" if name in layout.slabs else "some") for x in feeds[name] if x
            ),
            operations.get(name, 0),
        )
        for name in names
    )


def _inputs(job: Job, tokens: int) -> tuple[Port, ...]:
    config, length = job.config, job.config.source_length(job.context)
    if not config.encoder_layers:
        return (Port("input_ids", (tokens,), "int32", TOKENS),)
    source = Port("input_ids", (length,), "int32", SOURCE)
    if config.mel_bins:
        source = Port("frames", (FRAMES_A_POSITION * length, config.mel_bins), "float32", SOURCE)
    return Port("decoder_input_ids", (tokens,), "int32", TOKENS), source


@collector_paused()
def lower(
    job: Job, layout: DecoderLayout, language: Language, numbers: Numbers | None
) -> tuple[Binary, tuple[str, ...]]:
    """Return the binary and its layers' names. Raises DoesNotFit if its buffers find no room.

    Without `numbers`, the program gets the same instructions and no weights.
    """
    language = replace(language, serving=_serving(job, layout, language))
    b, launches = ProgramBuilder(job.chip), Launches(job.context, layout.tokens, language.serving)
    unit = OnChip(job, layout, Constants(b, numbers), Rows(b, launches))
    head = block.forward(unit, job.config)
    assert isinstance(head, Pieces)
    _give_results(unit, head, language.rules.suppress_tokens if language.rules else ())
    code, constants, state = b.finish(launches.limits)
    outputs = (
        Port("logits", (layout.tokens, job.config.vocabulary), "float32", SCORES),
        Port("next_ids", (layout.tokens,), "int32", LIKELIEST),
    )
    binary = Binary(
        job.chip,
        code,
        _inputs(job, layout.tokens),
        outputs,
        constants,
        unit.products.images,
        settings=tuple(unit.products.settings),
        state=state,
        language=language,
        timing_only=numbers is None,
        flow=_flow(job, layout, b.layer_names, unit.feeds),
    )
    return binary, b.layer_names
