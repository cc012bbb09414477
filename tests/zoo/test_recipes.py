"""`zoo:NAME` as a model: its network, its own calibration data, and the labels of its program."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

import bitline
from bitline.compiler.frontend.zoo import inputs
from bitline.compiler.frontend.zoo.babble import RATE_HZ, babble
from bitline.compiler.frontend.zoo.networks import classifier
from bitline.compiler.frontend.zoo.photos import collages
from bitline.compiler.frontend.zoo.recipes import Recipe, all_recipes
from bitline.hardware.isa.container import pack
from bitline.zoo.figures import PRESETS, Measured, read_figures

ROOT = Path(__file__).resolve().parents[2]


def test_the_library_has_a_dozen_models_in_three_domains():
    recipes = all_recipes().values()
    assert len(recipes) >= 12
    assert {recipe.domain for recipe in recipes} == {"vision", "audio", "language"}
    for recipe in recipes:
        is_network = recipe.domain == "vision"
        assert bool(recipe.network) == bool(recipe.images) == bool(recipe.labels) == is_network
        assert bool(recipe.context) != is_network


def test_each_classifier_is_measured_within_two_points_of_float():
    figures = read_figures()
    assert figures.keys() <= all_recipes().keys()
    assert {chip for chips in figures.values() for chip in chips} <= set(PRESETS)
    for name in (name for name, x in all_recipes().items() if x.domain == "vision"):
        found = figures[name]["sram-cim"]
        assert isinstance(found, Measured) and found.score >= found.float_score - 0.02, name


def test_calibration_data_is_the_same_each_time():
    assert np.array_equal(collages(4, 32), collages(4, 32))
    assert len({picture.tobytes() for picture in collages(24, 32)}) == 24
    assert np.array_equal(babble(1, seed=0), babble(1, seed=0))


def test_babble_has_the_pauses_and_the_spectrum_of_speech():
    sound = babble(10, seed=0)
    levels = sound.reshape(-1, RATE_HZ // 50).std(axis=1)
    assert 0.1 < np.mean(levels < levels.max() / 30) < 0.5
    power = np.abs(np.fft.rfft(sound)) ** 2
    assert power[: len(power) // 2].sum() > 0.9 * power.sum()  # below 4 kHz


def test_run_names_a_photo(command):
    assert "warning" not in command("compile zoo:colours --chip sram-cim -o p.blp")
    assert command("run p.blp --input photos/green.jpg").splitlines()[0].endswith("%  green")
    found = command("run p.blp --input photos -o out.npz --json")["labels"]
    assert [(Path(x["sample"]).stem, x["label"]) for x in found] == [
        (name, name) for name in ("red", "green", "blue")
    ]
    odds = np.exp(np.load("out.npz")["logits"][0])
    assert found[0]["top"][0]["probability"] == pytest.approx(odds[0] / odds.sum(), rel=1e-5)
    assert command("run p.blp --input photos").splitlines()[-1].endswith("%  blue")
    assert "cannot read the image none.jpg" in command("run p.blp --input none.jpg", 2)
    Path("photos/unlisted.jpg").write_bytes(Path("photos/red.jpg").read_bytes())
    assert command("run p.blp --input photos").count("does not list") == 1


def test_other_commands_take_the_name(command):
    command("compile zoo:colours --chip npu-edge -o p.blp")
    assert command("verify p.blp --model zoo:colours --json")["ok"]
    found = command("evaluate p.blp --data photos --model zoo:colours --threads 1 --json")
    assert (found["score"], found["float_score"]) == (1, 1)
    command("report p.blp --data photos --model zoo:colours -o p.html")
    assert "float model" in Path("p.html").read_text("utf-8")
    assert "give --data" in command("verify p.blp --model m.onnx", 2)


@pytest.mark.parametrize("kind", ["own", "folder", "arrays"])
def test_photos_are_prepared_as_the_recipe_says_whatever_calibrates(library, kind):
    arrays = np.random.default_rng(0).normal(0, 2, (8, 3, 1, 1)) * np.ones((16, 16))
    calib = {"own": None, "folder": "photos", "arrays": arrays}[kind]
    program = bitline.compile("zoo:colours", "npu-edge", calib=calib)
    assert program.labels == ("red", "green", "blue")
    channels = (np.array([220, 30, 30]) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = program.run("photos/red.jpg")["logits"][0]
    np.testing.assert_allclose(logits, channels - channels.mean(), atol=0.1)


def test_flags_for_images_win_over_the_recipe_without_calib(command):
    command("compile zoo:colours --chip npu-edge --mean 0.5 --std 0.25 -o p.blp")
    logits = bitline.load("p.blp").run("photos/red.jpg")["logits"][0]
    channels = (np.array([220, 30, 30]) / 255 - 0.5) / 0.25
    np.testing.assert_allclose(logits, channels - channels.mean(), atol=0.1)
    command("compile zoo:colours --chip npu-edge --resize 16 -o p.blp")
    images = bitline.load("p.blp")._debug.info.images
    assert (images.resize, images.mean) == ((16,), (0.485, 0.456, 0.406))


def test_a_program_without_a_card_needs_an_output(command, programs):
    programs["npu-edge"].save("plain.blp")
    assert programs["npu-edge"].labels == ()
    assert "give -o FILE.npz" in command("run plain.blp --input photos", 2)


def test_a_malformed_card_is_named(library):
    program = bitline.compile("zoo:colours", "npu-edge")
    *blobs, card = program._debug.blobs
    with pytest.raises(bitline.BitlineError, match="card is malformed"):
        bitline.Program(pack(program._binary, [*blobs, card[:-5]])).labels  # noqa: B018


def test_mistakes_are_explained(command, monkeypatch, tmp_path):
    assert "did you mean 'resnet18'" in command("compile zoo:resnet-18 --chip npu-edge -o p.blp", 2)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path))
    assert "needs the network" in command("compile zoo:colours --chip npu-edge -o p.blp", 2)
    assert not Path("p.blp").exists()


def test_weights_that_a_recipe_does_not_use_are_refused(hub_folder):
    weights = load_file(hub_folder / "model.safetensors")
    with pytest.raises(bitline.BitlineError, match=r"hold 'gate\.weight'"):
        classifier(weights | {"gate.weight": np.ones(3)}, 16, "resnet", strides=[])


def test_a_language_model_brings_its_text_and_its_context(command, monkeypatch, tmp_path):
    runpy.run_path(str(ROOT / "tests/test_installs.py"))["save_counting_model"](tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path))
    recipe = replace(all_recipes()["distilgpt2"], name="counter", context=16)
    monkeypatch.setitem(all_recipes(), "counter", recipe)
    assert "warning" not in command("compile zoo:counter --chip npu-edge -o p.blp")
    assert bitline.load("p.blp")._binary.language.context == 16
    assert command("generate p.blp --prompt the --tokens 3 --json")["text"] == " chip reads a"


def in_torch(recipe: Recipe):
    """Return the same network as it is written for PyTorch, apart from the library."""
    if recipe.name == "resnet18":
        return runpy.run_path(str(ROOT / "examples/resnet18.py"))["pretrained"]()
    mobile = runpy.run_path(str(ROOT / "benchmarks/mobile_networks.py"))
    (family,) = (x for x in mobile["FAMILIES"].values() if x.checkpoint == recipe.weights)
    return mobile["MobileNetwork"](family)


@pytest.mark.long
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "mobilenetv3-large"])
def test_a_network_computes_what_pytorch_does(name):
    import torch

    recipe = all_recipes()[name]
    x = collages(2, 224)[1:].transpose(0, 3, 1, 2) / np.float32(64) - 2
    session = onnxruntime.InferenceSession(inputs.network_of(recipe).SerializeToString())
    with torch.no_grad():
        wanted = in_torch(recipe)(torch.tensor(x)).numpy()
    np.testing.assert_allclose(session.run(None, {"input": x})[0], wanted, atol=1e-3)


@pytest.mark.long
def test_a_licence_is_that_of_the_model_card():
    for recipe in all_recipes().values():
        card = Path(huggingface_hub.hf_hub_download(recipe.weights, "README.md"))
        assert f"\nlicense: {recipe.licence}\n" in card.read_text("utf-8"), recipe.name
        if recipe.images:
            config = Path(huggingface_hub.hf_hub_download(recipe.weights, "config.json"))
            stated, images = json.loads(config.read_bytes())["pretrained_cfg"], recipe.images
            assert (images["mean"], images["std"]) == (stated["mean"], stated["std"])
            assert images["resize"] == round(images["side"] / stated["crop_pct"])
