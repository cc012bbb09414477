"""`bitline models`, and `zoo:NAME` in training and in studies."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import bitline
from bitline.explore.verify import Check
from bitline.sweep.inputs import fingerprint, shipment
from bitline.sweep.study import read_study
from bitline.zoo import programs
from bitline.zoo.figures import read_figures

LIST = """
import atexit, sys
from bitline.cli.main import main
atexit.register(lambda: print({"numpy", "huggingface_hub"} & sys.modules.keys(), file=sys.stderr))
main(["models", "--json"])
"""


def test_the_list_needs_no_hub_and_no_numpy():
    done = subprocess.run([sys.executable, "-c", LIST], capture_output=True, text=True, check=True)
    models = json.loads(done.stdout)["models"]
    assert len(models) >= 12 and all(x["name"] and x["task"] and x["licence"] for x in models)
    assert done.stderr.strip() == "set()"


def test_the_list_shows_what_is_measured_and_what_is_not(command):
    text, models = command("models"), {x["name"]: x for x in command("models --json")["models"]}
    cycles = read_figures()["resnet18"]["sram-cim"].cycles
    assert models["resnet18"]["presets"]["sram-cim"]["cycles"] == cycles and f"{cycles:,}" in text
    assert models["colours"]["presets"]["sram-cim"] == {"status": "not measured"}
    assert "not measured" in next(x for x in text.splitlines() if x.startswith("colours"))


def test_two_commands_take_a_photo_to_its_label(command):
    assert "compiled and verified" in command("models get colours --chip sram-cim")
    assert command("run colours.blp --input photos/red.jpg").splitlines()[0].endswith("red")


def test_get_replaces_only_a_file_that_it_is_told_to(command):
    Path("colours.blp").write_bytes(b"mine")
    assert "give -o colours.blp to replace it" in command("models get colours --chip npu-edge", 2)
    assert Path("colours.blp").read_bytes() == b"mine"
    command("models get colours --chip npu-edge -o colours.blp")
    assert bitline.load("colours.blp").labels == ("red", "green", "blue")


def test_a_program_that_fails_a_check_is_not_handed_over(command, monkeypatch):
    monkeypatch.setattr(programs, "verify", lambda *_: [Check("a == b", False, "conv1", [])])
    assert "'a == b' at conv1" in command("models get colours --chip npu-edge", 1)
    assert "failed" in command("models build -o out --model colours --chip npu-edge", 1)
    assert not [*Path().rglob("*.blp")]


@pytest.mark.parametrize("data", ["photos", "photos/red.jpg"])
def test_a_study_takes_a_name(library, data):
    text = 'model = "zoo:{}"\nchip = "npu-edge"\n{}\n[grid]\n"matrix.rows" = [16, 32]\n'
    Path("a.toml").write_text(text.format("colours", f'data = "{data}"'))
    study = read_study(Path("a.toml"))
    assert fingerprint(study) == fingerprint(read_study(Path("a.toml")))
    network, exam = vars(shipment(study, study.points[0].request)).values()
    assert not network.quantized.synthetic
    red = exam.samples.values["input"][0, 0, :, 0, 0]
    assert red[0] == pytest.approx((220 / 255 - 0.485) / 0.229, abs=0.05)
    Path("b.toml").write_text(text.format("gpt2", ""))
    study = read_study(Path("b.toml"))
    assert (study.model, study.points[0].request.context) == ("hf:openai-community/gpt2", 256)


@pytest.mark.long
def test_a_finetuned_program_keeps_its_labels(command):
    Path("photos/labels.csv").unlink()
    for number in range(12):
        for name in "red", "green", "blue":
            Path(f"photos/{name}{number}.jpg").write_bytes(Path(f"photos/{name}.jpg").read_bytes())
    command("finetune zoo:colours --chip npu-edge --data photos --steps 2 -o p.blp")
    assert bitline.load("p.blp")._debug.info.images.mean == (0.485, 0.456, 0.406)
    assert command("run p.blp --input photos/blue.jpg --json")["labels"][0]["label"] == "blue"
    line = "finetune zoo:gpt2 --chip npu-edge --data photos -o q.blp"
    assert "a language model cannot be trained" in command(line, 2)
