"""`bitline new project`."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from bitline.cli.main import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        with pytest.raises(SystemExit) as exit:
            main([*words])
        out, err = capsys.readouterr()
        assert exit.value.code == status, err
        return out + err

    return run


@pytest.mark.parametrize(
    ("kind", "result"),
    [
        pytest.param("vision", r"top-1 9[7-9]\.", marks=pytest.mark.long),
        ("audio", r"top-1 9[7-9]\."),
        pytest.param("language", r"The little cat (drinks|sleeps)", marks=pytest.mark.long),
    ],
)
def test_a_project_works_as_it_is(command, kind, result, editor, debugging, monkeypatch):
    command("new", "project", "my project", "--from", kind)
    monkeypatch.chdir("my project")
    made = subprocess.run(["make", "--dry-run"], capture_output=True, text=True, check=True).stdout
    lines = [shlex.split(line)[1:] for line in made.splitlines() if not line.startswith("make")]
    documented = re.findall("^bitline (.*)", Path("README.md").read_text(), re.M)
    assert lines == [*map(shlex.split, documented)]
    printed = ""
    for words in lines:
        if ">" in words:
            Path(words[-1]).write_text(command(*words[:-2]))
        else:
            printed += command(*words)
    assert re.search(result, printed), printed
    command(*json.loads(Path(".vscode/settings.json").read_text())["bitline.report"])
    assert Path("report.html").exists()

    for path in Path("chip.toml").absolute(), Path("model.s").absolute():
        assert editor.open(path, path.read_text()) == []
    alone = Path("elsewhere/model.s").absolute()
    assert editor.open(alone, Path("model.s").read_text()) == []
    (launch,) = json.loads(Path(".vscode/launch.json").read_text())["configurations"]
    debugging.request("launch", **launch | {"cwd": str(Path.cwd())})
    assert debugging.go("configurationDone")["reason"] == "entry"
    assert debugging.frame["source"]["path"] == str(Path("model.s").absolute())
    assert debugging.scope("Buffers") and debugging.scope("Instruction")


def test_a_project_overwrites_nothing_and_a_refusal_leaves_nothing(command):
    Path("mine").mkdir()
    Path("mine/Makefile").write_text("kept")
    assert "is there already" in command("new", "project", "mine", status=2)
    assert "cannot write" in command("new", "project", "mine/Makefile/inner", status=2)
    assert "did you mean 'audio'" in command("new", "project", "b", "--from", "audo", status=2)
    assert [*Path().rglob("*")] == [Path("mine"), Path("mine/Makefile")]
    assert Path("mine/Makefile").read_text() == "kept"
