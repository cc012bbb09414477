"""A second build into a folder loses nothing of the user's."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from bitline.macro.library import DATA

SOURCES = "cell.toml", "technology.toml"
MADE = "macro.gds", "macro.lef", "macro.lib", "macro.sp", "macro.v", "macro.png", "datasheet.md"


@pytest.fixture
def build(command, tmp_path, monkeypatch):
    """Builds into the folder `a macro`, which holds a first build already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bitline.macro.folder.png", lambda macro, _: macro.name.encode())

    def run(*flags, chip="rram-mesh", status=0):
        size = "--set", "matrix.rows=4", "--set", "matrix.cols=8"
        return command("build", "--chip", chip, *size, "-o", "a macro", *flags, status=status)

    run()
    return run


def files(folder="a macro"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def add_a_remark(path):
    with open(path, "ab") as file:
        file.write(b"# mine\n")


def test_untouched_files_are_replaced(build):
    first = files()
    build(chip="sram-cim")
    assert files()["cell.toml"] == (DATA / "cells/sram.toml").read_bytes()
    Path("a macro/macro.v").unlink()
    build()
    assert files() == first and not Path("a macro/earlier").exists()


@pytest.mark.parametrize("name", [*SOURCES, *MADE, "macro.json"])
def test_an_edited_file_is_not_replaced(build, edit, name):
    if name == "macro.json":
        edit(Path("a macro", name), '"rram-mesh"', '"mine"')
    else:
        add_a_remark(Path("a macro", name))
    before = files()
    for chip in "rram-mesh", "pcm-64":
        assert f"replace your {name}" in build(chip=chip, status=2)
        assert files() == before


def test_the_advice_builds_from_the_edited_sources_which_stay_the_user_s(build, edit):
    edit(Path("a macro/cell.toml"), "size_nm = [800, 800]", "size_nm = [800, 1000]")
    add_a_remark("a macro/technology.toml")
    before = files()
    advice = re.search(r"with (--cell.*), or", " ".join(build(status=2).split()))[1]
    build(*shlex.split(advice))
    assert files()["macro.gds"] != before["macro.gds"]
    build(status=2)
    assert all(files()[name] == before[name] for name in SOURCES)


def test_the_last_copy_of_a_user_s_cell_is_kept(build):
    add_a_remark(shutil.copy(DATA / "cells/rram.toml", "mine.toml"))
    mine = Path("mine.toml").read_bytes()
    build("--cell", "mine.toml")
    Path("mine.toml").unlink()
    build()
    assert files("a macro/earlier/1") == {"cell.toml": mine}


def test_a_build_does_not_write_through_a_link(build):
    shutil.move("a macro/cell.toml", "mine.toml")
    Path("a macro/cell.toml").symlink_to("../mine.toml")
    build(chip="pcm-64", status=2)
    assert Path("mine.toml").read_bytes() == (DATA / "cells/rram.toml").read_bytes()


def test_a_folder_without_digests_loses_nothing(build):
    manifest = json.loads(files()["macro.json"])
    del manifest["sha256"]
    Path("a macro/macro.json").write_text(json.dumps(manifest))
    add_a_remark("a macro/macro.v")
    before = files()
    add_a_remark("a macro/cell.toml")
    assert "replace your cell.toml" in build(status=2)
    build("--cell", "a macro/cell.toml")
    assert files("a macro/earlier/1")["macro.v"] == before["macro.v"]
