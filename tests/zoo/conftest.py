"""A library with two tiny models, whose hub is a folder."""

import json
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from bitline.compiler.frontend.zoo.recipes import all_recipes

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def colour_weights():
    """Return a ResNet with no blocks, which names an image's strongest channel."""
    kernel = np.pad(np.eye(3)[:, :, None, None], [(0, 0), (0, 0), (1, 1), (1, 1)])
    norm = {"weight": 1, "bias": 3, "running_mean": 0, "running_var": 1}
    weights = {f"bn1.{name}": np.full(3, value) for name, value in norm.items()}
    weights |= {"conv1.weight": kernel, "fc.weight": np.eye(3) - 1 / 3, "fc.bias": np.zeros(3)}
    return {name: x.astype(np.float32) for name, x in weights.items()}


@pytest.fixture(scope="session")
def hub_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    save_file(colour_weights(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(COLOURS))}))
    return folder


@pytest.fixture
def library(hub_folder, monkeypatch, tmp_path):
    """Adds the models `colours` and `twin`, and works in a folder with a photo of each colour."""
    usual = all_recipes()["resnet18"]
    images = usual.images | {"side": 16, "resize": 20}
    for name in "colours", "twin":
        recipe = replace(usual, name=name, weights="test/colours", images=images)
        monkeypatch.setitem(all_recipes(), name, recipe)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(hub_folder))
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name, colour in COLOURS.items():
        Image.new("RGB", (50, 40), colour).save(f"photos/{name}.jpg")
    rows = (f"{name}.jpg,{number}\n" for number, name in enumerate(COLOURS))
    Path("photos/labels.csv").write_text("file,label\n" + "".join(rows))


@pytest.fixture
def command(library, capsys):
    """Runs a command line, and gives its output and its errors."""
    from bitline.cli.main import main

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        out, err = capsys.readouterr()
        assert exit.value.code == status, out + err
        return json.loads(out) if "--json" in line and not status else out + err

    return run
