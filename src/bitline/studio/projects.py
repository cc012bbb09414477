"""The folders that `bitline new project` writes."""

import io
import json
import os
import secrets
import shlex
import shutil
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np

from bitline._base.types import Array
from bitline.demo import MODEL, digits
from bitline.errors import BitlineError
from bitline.studio import samples

_DATA = Path(__file__).with_name("data")
_CALIBRATION_SAMPLES = 128


def _npz(x: Array, y: Array | None = None) -> bytes:
    data = io.BytesIO()
    if y is None:
        np.savez_compressed(data, x=x)
    else:
        np.savez_compressed(data, x=x, y=y)
    return data.getvalue()


def _vision_files() -> dict[str, bytes]:
    (train, _), test = digits()
    calib = _npz(train[:_CALIBRATION_SAMPLES])
    return {"model.onnx": MODEL.read_bytes(), "calib.npz": calib, "test.npz": _npz(*test)}


def _audio_files() -> dict[str, bytes]:
    sound, keys = samples.key_presses(240, seed=1)
    return {
        "model.onnx": (_DATA / "keypad.onnx").read_bytes(),
        "calib.npz": _npz(samples.key_presses(_CALIBRATION_SAMPLES, seed=0)[0]),
        "test.npz": _npz(sound, keys),
        "test.wav": samples.wav_bytes(sound),
    }


def _language_files() -> dict[str, bytes]:
    model = {f"model/{x.name}": x.read_bytes() for x in sorted((_DATA / "storyteller").iterdir())}
    texts = {"calib.txt": samples.story(200, seed=0), "test.txt": samples.story(60, seed=1)}
    return model | {name: text.encode() for name, text in texts.items()}


@dataclass(frozen=True)
class Project:
    preset: str
    files: Callable[[], dict[str, bytes]]
    model: str = "model.onnx"
    calib: str = "calib.npz"
    test: str = "test.npz"
    run: str = "run model.blp --input test.npz -o outputs.npz"
    report: str = "report model.blp --model model.onnx --data test.npz -o report.html"


PROJECTS = {
    "vision": Project("sram-cim", _vision_files),
    "audio": Project("npu-micro", _audio_files),
    "language": Project(
        "sram-cim",
        _language_files,
        "model",
        "calib.txt",
        "test.txt",
        'generate model.blp --prompt "The little cat" --tokens 24',
        "report model.blp --data test.txt -o report.html",
    ),
}


def _installed() -> str:
    """Return the path of this installation's command, or else its bare name."""
    return shutil.which("bitline", path=sysconfig.get_path("scripts")) or "bitline"


def _texts(name: str, kind: str) -> dict[str, str]:
    """Return the README, the Makefile and the editor's files, which all have the same commands."""
    project = PROJECTS[kind]
    command = "bitline" if shutil.which("bitline") == _installed() else _installed()
    lines = {
        "compile": f"compile {project.model} --chip chip.toml --calib {project.calib} -o model.blp",
        "run": project.run,
        "report": project.report,
    }
    words = lines | {"name": name, "model": project.model, "calib": project.calib}
    words |= {"test": project.test, "bitline": shlex.quote(command).replace("$", "$$")}
    words["about"] = (_DATA / "project" / f"{kind}.md.in").read_text("utf-8").strip()
    settings: dict[str, object] = {f"bitline.{key}": shlex.split(x) for key, x in lines.items()}
    settings["files.associations"] = {"*.s": "bitline"}
    settings["bitline.path"] = _installed()  # an editor seldom has a virtual environment's PATH
    launch = {"name": "Debug model.blp", "type": "bitline", "request": "launch"}
    paths = {"program": "model.blp", "input": project.test, "cwd": "${workspaceFolder}"}
    launches = {"version": "0.2.0", "configurations": [launch | paths | {"stopOnEntry": True}]}
    return {
        file: Template((_DATA / "project" / f"{file}.in").read_text("utf-8")).substitute(words)
        for file in ("README.md", "Makefile")
    } | {
        ".gitignore": "model.blp\nmodel.s\noutputs.npz\nreport.html\n",
        ".vscode/settings.json": json.dumps(settings, indent=2) + "\n",
        ".vscode/launch.json": json.dumps(launches, indent=2) + "\n",
    }


def create(folder: Path, kind: str, chip_files: Mapping[str, str]) -> list[Path]:
    """Write a project into a folder that is new or empty, and return its files."""
    try:
        if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
            raise BitlineError(f"{folder} is there already: choose another name")
        texts = _texts(folder.resolve().name, kind) | dict(chip_files)
        contents = {name: text.encode(errors="replace") for name, text in texts.items()}
        contents |= PROJECTS[kind].files()
        # The files move into place only once all are written, so that a failure leaves none.
        draft = folder / f".bitline-{secrets.token_hex(6)}.tmp"
        try:
            for name, data in contents.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(data)
            for path in sorted(draft.iterdir()):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise BitlineError(f"cannot write {folder}: {error.strerror}") from None
    return [folder / name for name in contents]
