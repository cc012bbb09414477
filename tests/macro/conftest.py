import json
import shutil
from functools import cache

import pytest

import bitline
from bitline.cli.main import main


@pytest.fixture(scope="session")
def db(unavailable):
    """KLayout, on a machine that has the other tools too."""
    for program in "ngspice", "iverilog", "yosys":
        if not shutil.which(program):
            unavailable(f"needs {program}")
    try:
        import klayout.db
    except ImportError:
        unavailable("needs the extra macro")
    return klayout.db


@pytest.fixture(scope="session")
def _built(db, tmp_path_factory):
    from bitline.macro.folder import build

    @cache
    def folder(chip, keys):
        with pytest.MonkeyPatch.context() as patch:  # no check reads the picture, which is slow
            patch.setattr("bitline.macro.folder.png", lambda *_: b"")
            build(bitline.load_chip(chip, dict(keys)), path := tmp_path_factory.mktemp("macro"))
        return path

    return folder


@pytest.fixture
def built(_built, tmp_path):
    """Gives a macro's folder, which the test may spoil, and the macro."""
    from bitline.macro.folder import open_macro

    def copy(chip, rows, cols, keys=None):
        keys = {"rows": rows, "cols": cols} | (keys or {})
        source = _built(chip, tuple((f"matrix.{key}", value) for key, value in keys.items()))
        folder = shutil.copytree(source, tmp_path / "a macro", dirs_exist_ok=True)
        return folder, open_macro(folder)

    return copy


@pytest.fixture
def command(db, capsys):
    """Runs `bitline macro`, and gives its JSON, its text, or with status 2 its message."""

    def run(*words, status=0):
        with pytest.raises(SystemExit) as exit:
            main(["macro", *map(str, words)])
        out, err = capsys.readouterr()
        assert exit.value.code == status, (out, err)
        return err if status == 2 else json.loads(out) if "--json" in words else out

    return run


@pytest.fixture(scope="session")
def edit():
    """Replaces the first occurrence of some text in a file."""

    def replace(path, old, new):
        text = path.read_text("utf-8")
        assert old in text
        path.write_text(text.replace(old, new, 1), "utf-8")

    return replace
