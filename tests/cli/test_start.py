import json
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import bitline as api
from bitline.cli.main import COMMANDS
from bitline.hardware.chip.complete import preset_names
from bitline.hardware.chip.keys import flatten


def test_help_imports_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "bitline", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "pydantic", "rich"}
    assert all(f"  {name} " in done.stdout for name in COMMANDS)


def test_each_command_has_its_help(bitline):
    for name, summary in COMMANDS.items():
        assert summary in " ".join(bitline(f"{name} --help").out.split())


def test_a_new_chip_is_its_preset_and_its_schema_knows_its_keys(bitline):
    for preset in preset_names():
        bitline(f"new chip my-{preset} --from {preset}")
        text = Path(f"my-{preset}.toml").read_text()
        assert api.load_chip(f"my-{preset}.toml", {"name": preset}) == api.load_chip(preset)
        schema = json.loads(Path(text.partition("\n")[0].removeprefix("#:schema ")).read_text())
        for key, _ in flatten(tomllib.loads(text)):
            node = schema
            for part in key.split("."):
                node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
                node = node["properties"][part]
            assert node["description"]


@pytest.mark.parametrize("line", ["new chip mine", "new study mine.toml", "demo --save ."])
def test_a_start_overwrites_nothing(bitline, line):
    for name in "mine.toml", "test.npz":
        Path(name).write_text("kept")
    assert "is there already" in bitline(line, 2).err
    assert Path("mine.toml").read_text() == Path("test.npz").read_text() == "kept"


def test_a_sweep_without_dask_says_how_to_get_it(bitline, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    Path("s.toml").write_text('model = "m.onnx"\n[grid]\nchip = ["npu-edge"]\n')
    command = shlex.split(bitline("sweep s.toml -o out", 2).err.partition(", with ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "bitline[sweep]"]
