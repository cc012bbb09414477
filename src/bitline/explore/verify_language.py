"""Comparing a language model's program with its model, layer by layer, and with itself."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.compiler.debug import Debug
from bitline.compiler.frontend.huggingface import transformers_scores
from bitline.compiler.llm import is_language_model, reference
from bitline.compiler.llm.config import Layer
from bitline.compiler.llm.source import ModelFiles, open_source
from bitline.errors import BitlineError
from bitline.explore.verify import Check, LayerCheck, checked, relative_error
from bitline.hardware.isa.instructions import Matmul, Vec
from bitline.runtime.generation.rules import Sampling
from bitline.runtime.generation.scores import Texts, all_scores, windows_of
from bitline.runtime.generation.session import language_of, open_session, read_sources
from bitline.runtime.generation.tokens import Generator, encoder_prompt
from bitline.sim.chip import VirtualChip
from bitline.sim.decode.order import Order
from bitline.sim.values.watch import watch

_TOKENS = 48
# Of scores about their mean, and of the residual stream, by the fewest bits of a weight.
_QUANTIZED_ERROR = {8: 0.15, 7: 0.25, 6: 0.4, 5: 0.6, 4: 0.8, 3: 0.9, 2: 0.9}
_READING_ERROR = 2e-3  # between two evaluations in float32


class _Recording(reference.Floats):
    """This keeps the residual stream after each branch has joined it."""

    def __init__(self, source: ModelFiles, texts: reference.Texts) -> None:
        super().__init__(source, texts)
        self.sums: dict[str, Array] = {}

    def add(self, layer: Layer, branch: str, y: Array) -> None:
        super().add(layer, branch, y)
        self.sums[f"{layer.name}.{branch}"] = self.residual[0, 0]


def _texts(chip: VirtualChip, data: Any) -> Texts:
    """Return the data's first tokens. For an encoder, those are what the program writes for it."""
    binary, language = chip.program.binary, language_of(chip.program.binary)
    if not language.serving.encoder:
        return Texts(windows_of(chip, data, 1)[:, :_TOKENS])
    source, generator = read_sources(binary, data, _TOKENS)[0], Generator(chip, None, Sampling())
    prompt = encoder_prompt(language, source)
    most = max(min(_TOKENS, language.context) - len(prompt.tokens), 1)
    new = [token for _, token in generator.continued([prompt], most)]
    return Texts(np.array([generator.prompt_of(0) + new])[:, : language.context], source[None])


def _sum_steps(chip: VirtualChip, names: Sequence[str], sums: dict[str, Array]) -> dict[str, int]:
    """Return the step that adds each branch to the residual stream: a sum of floats that wide."""
    found = {}
    for number, step in enumerate(x.instruction for x in chip.program.steps):
        is_sum = isinstance(step, Vec) and step.fn == "add" and step.dst.dtype == "float32"
        if is_sum and step.layer < len(names) and (name := names[step.layer]) in sums:
            assert isinstance(step, Vec)
            if step.dst.shape[1:] == sums[name].shape[1:]:
                found[name] = number
    return {name: found[name] for name in sums if name in found}


def _singly(
    chip: VirtualChip, texts: Texts, steps: dict[str, int], sums: dict[str, Array]
) -> tuple[Array, dict[str, Array]]:
    """Feed a text token by token. Returns its scores, and what the steps wrote for all its rows."""
    launches, count = chip.program.binary.launches, texts.tokens.shape[1]
    length = 0 if texts.sources is None else len(next(iter(sums.values())))
    encoding = launches.of_source(0, length) if length else []
    # Each launch is a sample, and the encoder's are numbered after the tokens.
    shape = count + len(encoding) + 1, launches.tokens
    copies = {name: np.zeros((*shape, sums[name].shape[1]), np.float32) for name in steps}
    watched = watch(chip.program, {steps[name]: copy for name, copy in copies.items()})
    session = open_session(chip, np.zeros(1, int), None, watch=watched if copies else None)
    if texts.sources is not None:
        session.encode(0, texts.sources, first_sample=count)
    scores = [y for x in texts.tokens.T for y in session.feed(x[:, None], True, length=count)]
    # A launch leaves the rows that it does not have, and the layers that it skips, at 0.
    rows = {name: copy[:-1].reshape(-1, copy.shape[2]) for name, copy in copies.items()}
    return np.concatenate(scores, axis=1), {name: x[x.any(axis=1)] for name, x in rows.items()}


def _error_by_token(got: Array, wanted: Array) -> float:
    """Return an error in which each token counts alike, though a few are huge."""
    if got.shape != wanted.shape:
        return 1.0
    sizes = np.maximum(np.linalg.norm(wanted, axis=1, keepdims=True), 1e-30)
    return relative_error(got / sizes, wanted / sizes)


def _equal(name: str, got: Array, wanted: Array) -> Check:
    same = np.array_equal(got, wanted)
    return checked(name, [LayerCheck("logits", same, relative_error(got, wanted))])


def _limit(chip: VirtualChip) -> float:
    matrix, steps = chip.program.binary.chip.matrix, (x.instruction for x in chip.program.steps)
    bits = min([matrix.weight_bits, *(x.weight_bits for x in steps if isinstance(x, Matmul))])
    return _QUANTIZED_ERROR[bits]


def _library_inputs(texts: Texts) -> dict[str, Array]:
    if texts.sources is None:
        return {"input_ids": texts.tokens}
    if texts.sources.ndim == 2:
        return {"input_ids": texts.sources, "decoder_input_ids": texts.tokens}
    return {"input_features": texts.sources.swapaxes(1, 2), "decoder_input_ids": texts.tokens}


def _source_of(chip: VirtualChip, model: str, texts: Texts) -> ModelFiles:
    if not is_language_model(model):
        raise BitlineError(f"the program is a language model, and {model} is none")
    source, binary = open_source(model, with_weights=True), chip.program.binary
    config, frames = source.config, [port.shape[1:] for port in binary.inputs[1:]]
    its_frames = [(config.mel_bins,) * bool(config.mel_bins)] * bool(config.encoder_layers)
    is_alike = config.vocabulary == binary.outputs[0].shape[1] and frames == its_frames
    encoder = language_of(binary).serving.encoder
    is_alike &= not config.mel_bins or bool(encoder and encoder.length == config.source_positions)
    if not is_alike or config.positions < texts.tokens.size:
        raise BitlineError(f"the program is not from {model}: their tokens or positions differ")
    return source


def verify_language(chip: VirtualChip, debug: Debug, model: str, data: Any) -> list[Check]:
    """Return the checks of a language model's program, made on the first tokens of the data."""
    texts = _texts(chip, data)
    source = _source_of(chip, model, texts)
    report("Evaluating the model in floats")
    floats = _Recording(source, reference.Texts(*texts))
    wanted, sums, layers, limit = floats.run()[0], floats.sums, [], _limit(chip)
    # That reference shares the compiler's reading of the files, and transformers does not.
    independent = transformers_scores(
        source.config_file, source.config.family, _library_inputs(texts)
    )
    if independent is not None:
        error = reference.centred_error(wanted, independent)
        layers.append(LayerCheck("floats against transformers", error <= _READING_ERROR, error))
        wanted = independent
    got, *others = (all_scores(chip, texts, None, 1, order, 0) for order in get_args(Order))
    singly, written = _singly(
        chip, texts, _sum_steps(chip, debug.optional_facts.layer_names, sums), sums
    )
    errors = {name: _error_by_token(values, sums[name]) for name, values in written.items()}
    errors["logits"] = reference.centred_error(got, wanted)
    layers += [LayerCheck(name, error <= limit, error) for name, error in errors.items()]
    return [
        checked("float model ~ binary", layers),
        _equal("token by token == many at once", singly, got),
        _equal(
            "every order of engines gives the same", np.stack(others), np.stack([got] * len(others))
        ),
    ]
