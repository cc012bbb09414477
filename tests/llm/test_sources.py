"""Reading models: variants of GPT-2 and Llama, and each thing that can be wrong."""

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
from decoders import decoder, edit_json, text, tokens
from safetensors.numpy import load_file, save_file

import bitline
from bitline import BitlineError, BitlineWarning
from bitline.compiler.llm import reference
from bitline.compiler.llm.source import open_source

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "untied gpt2": ("gpt2", {"tie_word_embeddings": False}),
    "exact gelu": ("gpt2", {"activation_function": "gelu", "n_inner": 40}),
    "relu": ("gpt2", {"activation_function": "relu", "layer_norm_epsilon": 0.1}),
    "scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "unscaled": ("gpt2", {"scale_attn_weights": False}),
    "float16": ("gpt2", {"dtype": torch.float16}),
    "tied llama": ("llama", {"tie_word_embeddings": True}),
    "no groups": ("llama", {"num_key_value_heads": 4}),
    "one group": ("llama", {"num_key_value_heads": 1, "head_dim": 20}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "gated gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh", "rope_theta": 50.0}),
    "linear rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "dynamic rope": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3}),
    "bfloat16 shards": ("llama", {"dtype": torch.bfloat16, "shard_bytes": 40_000}),
}


def assert_floats_agree(model):
    source, ids = open_source(model.folder, with_weights=True), tokens(2, 40)
    got = reference.float_scores(source, reference.Texts(ids))
    np.testing.assert_allclose(got, model.logits(ids), atol=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tmp_path, variant):
    family, changes = VARIANTS[variant]
    model = decoder(tmp_path, family, **changes)
    assert (tmp_path / "model.safetensors").exists() == ("shard_bytes" not in changes)
    assert_floats_agree(model)
    assert model.error(model.compile(), tokens(2, 40)) < (0.12 if variant == "unscaled" else 0.05)


def test_a_configuration_in_the_older_spelling(tmp_path):
    newer = {"rope_theta": 50.0, "rope_type": "linear", "factor": 4.0}
    model = decoder(tmp_path, "llama", rope_parameters=newer)
    older = {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 4}}
    edit_json(tmp_path / "config.json", rope_parameters=None, **older)
    assert_floats_agree(model)


def test_gpt2_as_first_published(copy):
    """Its tensors have no prefix, and its tokenizer is two files."""
    weights, whole = copy.folder / "model.safetensors", copy.folder / "tokenizer.json"
    save_file({k.removeprefix("transformer."): v for k, v in load_file(weights).items()}, weights)
    (sample := copy.folder / "sample.txt").write_text(text(12), encoding="utf-8")
    wanted = copy.compile().run(sample)["logits"]
    tokenizers.Tokenizer.from_file(str(whole)).model.save(str(copy.folder))
    whole.unlink()
    assert_floats_agree(copy)
    np.testing.assert_array_equal(copy.compile().run(sample)["logits"], wanted)


def test_tied_weights_stored_as_the_head(copy):
    weights = load_file(path := copy.folder / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("transformer.wte.weight")
    save_file(weights, path)
    assert_floats_agree(copy)


def test_smoothing_saves_a_model_with_huge_channels(tmp_path, monkeypatch):
    model = decoder(tmp_path, "gpt2")
    for block in model.module.transformer.h:
        block.mlp.c_fc.bias.data[:3] += 300
        block.mlp.c_fc.weight.data[:, :3] *= 100
        block.mlp.c_proj.weight.data[:3] /= 100
    model.module.save_pretrained(tmp_path)
    smoothed = model.error(model.compile(), tokens(2, 40))
    monkeypatch.setattr("bitline.compiler.llm.quantize._STRENGTHS", (0.0,))
    unsmoothed = model.error(model.compile(max_error="inf"), tokens(2, 40))
    assert smoothed < 0.05 and unsmoothed > 3 * smoothed


def test_calibration_sees_the_last_learned_positions(tmp_path):
    """As in GPT-2, a channel that is all but still at first moves later on."""
    model = decoder(tmp_path, "gpt2", n_positions=512, n_layer=1)
    body = model.module.transformer
    body.h[0].mlp.c_fc.bias.data[:4] = -12
    body.h[0].mlp.c_fc.weight.data[0, :4] = 3
    body.wte.weight.data[:, 0] = body.wpe.weight.data[:, 0] = 0
    body.wpe.weight.data[300:, 0] = 5
    model.module.save_pretrained(tmp_path)
    assert model.error(model.compile(calib=tokens(2048), context=512), tokens(1, 512)) < 0.05


@pytest.fixture
def hub(monkeypatch, copy):
    """A hub that has the copy under any name. Gives the patterns of the files asked for."""
    asked = []

    def download(name, allow_patterns):
        asked.extend(allow_patterns)
        return copy.folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


def test_only_data_is_fetched(hub, copy):
    bitline.compile("hf:some/model", "sram-cim", timing_only=True)
    assert all(pattern.endswith("config.json") for pattern in hub)
    program = bitline.compile("hf:some/model", "sram-cim", calib=tokens(64))
    assert all(pattern.endswith((".json", ".safetensors", ".txt", ".jinja")) for pattern in hub)
    assert copy.error(program, tokens(1, 8)) < 0.05


@pytest.mark.parametrize(
    ("chip", "settings", "message"),
    [
        ("npu-edge", {}, "of global memory or more"),
        ("npu-multi", {"memory.global.size": "8 GiB"}, "the limit is 131,072"),
        ("rram-mesh", {}, "cannot be rewritten"),
    ],
)
def test_a_model_that_cannot_fit_is_not_fetched(hub, copy, chip, settings, message):
    (copy.folder / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(BitlineError, match=message):
        bitline.compile("hf:some/model", bitline.load_chip(chip, settings))
    assert not any("safetensors" in pattern for pattern in hub)


@pytest.mark.parametrize("known", [True, False])
def test_a_models_own_code_is_never_run(hub, copy, known):
    mark = copy.folder / "ran"
    (copy.folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(copy.folder / "config.json", model_type="gpt2" if known else "own", auto_map=classes)
    told, kind = (pytest.warns, BitlineWarning) if known else (pytest.raises, BitlineError)
    with told(kind, match="own code is never run"):
        bitline.compile("hf:some/model", "sram-cim")
    assert not mark.exists() and any("safetensors" in pattern for pattern in hub) == known


@pytest.mark.parametrize(
    "cause", [ConnectionError("no route\nto it"), OSError(), ValueError("404")]
)
def test_a_failed_download(monkeypatch, cause):
    def download(*_, **__):
        raise cause

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(BitlineError, match=r"^cannot download hf:some/model: \w.*HF_TOKEN"):
        bitline.compile("hf:some/model", "sram-cim")


def test_a_repository_without_a_configuration(hub, copy):
    (copy.folder / "config.json").unlink()
    with pytest.raises(BitlineError, match=r"hf:some/model has no config\.json"):
        bitline.compile("hf:some/model", "sram-cim")


@pytest.mark.parametrize("name", ["hf:", "hf:a/b/c", "hf:../b", "hf:a b"])
def test_a_bad_name_is_not_looked_up(hub, name):
    with pytest.raises(BitlineError, match="write hf:OWNER/NAME"):
        bitline.compile(name, "sram-cim")
    assert not hub


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported: .* gpt2, llama"),
        ({"model_type": ["gpt2"]}, "is not supported"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "predicts no next token"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"activation_function": "mish"}, "'mish' is not supported"),
        ({"n_head": 5}, "no multiple"),
        ({"n_layer": "2"}, "n_layer"),
        ({"n_layer": 10**9}, "n_layer"),
        ({"n_layer": 3}, "lack 'h.2"),
        ({"n_layer": 1000, "n_embd": 24576}, "of global memory or more"),
        ({"n_inner": 64}, r"implies that .* \[48, 64\]"),
        ({"n_positions": 8}, "knows 8 positions"),
        ({"layer_norm_epsilon": -1}, "positive number"),
        ({"model_type": "llama", "rope_scaling": {"type": "axial"}}, "'axial' is not supported"),
        ({"model_type": "llama", "num_key_value_heads": 5}, "cannot share"),
    ],
)
def test_a_configuration_that_cannot_be_compiled(copy, changes, message):
    edit_json(copy.folder / "config.json", **changes)
    with pytest.raises(BitlineError, match=message):
        copy.compile()


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "JSON object"),
        ("model.safetensors", "version https", "cannot read"),
        ("model.safetensors", None, "pickle can run code"),
        ("tokenizer.json", "{}", "malformed"),
        ("tokenizer.json", None, "no tokenizer.json"),
    ],
)
def test_a_spoilt_file(copy, name, contents, message):
    (calib := copy.folder / "calib.txt").write_text(text(100), encoding="utf-8")
    path = copy.folder / name
    path.unlink() if contents is None else path.write_text(contents)
    with pytest.raises(BitlineError, match=message):
        copy.compile(calib=calib)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 0}, "context"),
        ({"weight_bits": 9}, "from 2 to 8"),
        ({"weight_bits": "auto", "timing_only": True}, "needs the weights"),
        ({"goal": "memory"}, "--goal is latency or"),
        ({"batch": 33}, "batch"),
        ({"layers": {"layer9.up": {"weight_bits": 4}}}, "no matrix named 'layer9.up'"),
        ({"layers": {"head": {"precision": "float32"}}}, "int8 or int16"),
        ({"shapes": {"input_ids": (1, 8)}}, "takes no --shape"),
        ({"calib": tokens(3)}, "16 tokens or more"),
        ({"calib": np.full(32, 300)}, "300 is no token"),
        ({"calib": np.full(32, 0.5)}, "0.5 is no token"),
        ({"calib": {"text": tokens(32)}}, "no array for the input"),
        ({"chip": "npu-micro"}, "vector.floats"),
        ({"settings": {"memory.shared.size": 512}}, "of shared memory"),
        ({"settings": {"memory.global.size": 4096}}, "of global memory"),
    ],
)
def test_options_that_cannot_be_met(copy, options, message):
    with pytest.raises(BitlineError, match=message):
        copy.compile(**options)
