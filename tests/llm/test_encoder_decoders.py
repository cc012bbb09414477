"""T5 and Whisper: an encoder and a decoder in one program."""

import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from decoders import CONTEXT, continued, decoder, edit_json, generator, tokens

from bitline import BitlineError
from bitline.compiler.llm import reference, tables
from bitline.compiler.llm.source import open_source
from bitline.data.mel import log_mel, read_frames
from bitline.explore.verify_language import verify_language
from bitline.hardware.isa.language import Mel
from bitline.runtime.generation.tokens import encoder_prompt

MEL = Mel(16000, 400, 160)
CHIPS = {
    "resident": ("sram-cim", {}),
    "small memories": ("sram-cim", {"memory.shared.size": 16384, "memory.register.size": 1024}),
    "systolic": ("npu-edge", {}),
    "small systolic": ("npu-multi", {"memory.shared.size": 16384, "memory.register.size": 2048}),
}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return {name: decoder(tmp_path_factory.mktemp(name), name) for name in ("t5", "whisper")}


def sources(family, count, length=23, seed=0):
    if family == "t5":
        return {"input_ids": tokens(count, length, seed=seed + 5)}
    features = np.random.default_rng(seed).normal(size=(count, 8, 150))
    return {"input_features": features.astype(np.float32)}


def compiled(both, family, *chip, **options):
    return both[family].compile(*chip, calib=sources(family, 4, CONTEXT, seed=1), **options)


def assert_floats_agree(model, given):
    (source, ids), files = given.values(), open_source(model.folder, with_weights=True)
    texts = reference.Texts(ids, source.swapaxes(1, 2) if source.ndim == 3 else source)
    np.testing.assert_allclose(reference.float_scores(files, texts), model.logits(given), atol=3e-4)


@pytest.mark.long
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_scores_are_those_of_transformers(both, family, chip):
    model, program = both[family], compiled(both, family, *CHIPS[chip])
    for length in 1, 23, CONTEXT:
        given = sources(family, 2, length) | {"decoder_input_ids": tokens(2, CONTEXT)}
        assert_floats_agree(model, given)
        assert model.error(program, given) < 0.06
    checks = verify_language(program._chip, program._debug, str(model.folder), sources(family, 1))
    assert [check.ok for check in checks] == [True] * 3
    assert {"encoder1.down", "layer0.cross_out"} < {layer.name for layer in checks[0].layers}


@pytest.mark.parametrize(
    "changes",
    [
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        {"num_decoder_layers": 1, "feed_forward_proj": "gated-silu"},
    ],
)
def test_variants_of_t5(tmp_path, changes):
    model = decoder(tmp_path, "t5", **changes)
    assert_floats_agree(model, sources("t5", 2) | {"decoder_input_ids": tokens(2, 9)})


@pytest.mark.parametrize("is_encoder", [True, False])
def test_the_buckets_of_the_published_t5(both, is_encoder):
    config = open_source(both["t5"].folder, with_weights=False).config
    distances = np.arange(-600 * is_encoder, 600)
    theirs = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    ours = tables._buckets(replace(config, buckets=(32, 128)), distances, is_encoder)
    np.testing.assert_array_equal(ours, theirs(torch.as_tensor(-distances), is_encoder))


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_a_batch_gives_each_source_its_own_text(both, family):
    alone, together = (compiled(both, family, "npu-edge", batch=batch) for batch in (1, 3))
    each = [next(iter(sources(family, 1, n, seed=n).values()))[0].T for n in (30, 4, 17)]
    prompts = [encoder_prompt(alone._binary.language, source) for source in each]
    made = generator(alone)
    wanted = [continued(made, [prompt], 12)[0] for prompt in prompts]
    assert continued(generator(together), prompts, 12) == wanted and wanted[0] != wanted[1]


def test_a_token_runs_none_of_the_encoder(both):
    profile = compiled(both, "whisper", "npu-edge", timing_only=True).profile()
    names = {layer.name for layer in profile.layers}
    assert "layer1.cross_attention" in names and not names & {
        "conv1",
        "encoder0.up",
        "layer0.cross_kv",
    }


def test_whisper_writes_what_transformers_would_from_its_scores(tmp_path):
    """It finds its language, starts with four tokens, and keeps both lists of suppressed tokens."""
    model = decoder(tmp_path, "whisper")
    rules = {
        "suppress_tokens": list(range(0, 300, 2)),
        "begin_suppress_tokens": list(range(1, 200)),
    }
    languages = {"<|en|>": 290, "<|de|>": 291, "<|fr|>": 292}
    named = {"lang_to_id": languages, "task_to_id": {"transcribe": 295, "translate": 294}}
    edit_json(tmp_path / "generation_config.json", no_timestamps_token_id=299, **rules, **named)
    given = sources("whisper", 1)
    program = model.compile("npu-edge", calib=given)
    language, frames = program._binary.language, given["input_features"][0].T
    made = generator(program)
    (new,) = continued(made, [encoder_prompt(language, frames)], 10)
    text = made.prompt_of(0) + new
    scores = program.run(given | {"decoder_input_ids": [text]})["logits"][0]
    assert text[:4] == [1, 290 + scores[0, 290:293].argmax(), 295, 299]
    scores[:, rules["suppress_tokens"]] = scores[3, rules["begin_suppress_tokens"]] = -np.inf
    assert new == scores[3:-1].argmax(axis=1).tolist() and min(new) < 200
    assert encoder_prompt(language, frames, "fr").tokens == [1, 292, 295, 299]
    with pytest.raises(BitlineError, match="one of de, en, fr"):
        encoder_prompt(language, frames, "xx")


@pytest.mark.parametrize("bins", [80, 128])
def test_frames_are_those_of_transformers(bins):
    sound = np.random.default_rng(0).normal(0, 0.1, 20_000) * np.sin(np.arange(20_000) / 900)
    theirs = transformers.WhisperFeatureExtractor(bins)(sound, sampling_rate=16000).input_features
    np.testing.assert_allclose(log_mel(sound, MEL, (3000, bins)).T, theirs[0], atol=1e-3)


def test_a_long_recording_is_cut_at_a_pause(tmp_path):
    sound = np.random.default_rng(0).normal(0, 0.1, 16000 * 40)
    sound[16000 * 27 : 16000 * 27 + 3200] = 0
    soundfile.write(tmp_path / "long.wav", sound, 16000)
    first, second = read_frames(tmp_path / "long.wav", MEL, (3000, 80))
    loud = [int((clip.mean(axis=1) > clip.min() + 1).sum()) for clip in (first, second)]
    assert loud == pytest.approx([2700, 1280], abs=5)


def test_a_tuned_whisper_keeps_its_language(tmp_path):
    """Its files may give that by name, or only as a token that config.json forces."""
    config, generation = tmp_path / "config.json", tmp_path / "generation_config.json"
    forced = [[1, 291], [2, 295]]
    config.write_text(json.dumps({"model_type": "whisper", "forced_decoder_ids": forced}))
    languages = {"<|en|>": 290, "<|de|>": 291, "<|hi|>": 292}
    generation.write_text(json.dumps({"decoder_start_token_id": 1, "lang_to_id": languages}))
    assert open_source(tmp_path, False).encoder.languages == (("de", 291),)
    for name in "Hindi", "hi", "<|hi|>":
        edit_json(generation, language=name)
        assert open_source(tmp_path, False).encoder.languages == (("hi", 292),)
    edit_json(generation, language="french")
    with pytest.raises(BitlineError, match="no token for the language 'french'"):
        open_source(tmp_path, False)
