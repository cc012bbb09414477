"""The manual's commands run, and print what it says.

A page's `sh`, `console` and `python` blocks run in turn in one empty folder. A block that starts
with a file's name in a comment is written to that file. In a `console` block, each line that is
no command must match a line of the output, with `...` for any text.
"""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from bitline.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["docs/debugger.md", "docs/report.md", "docs/runtime.md", "docs/sweeps.md"]
PROMPT = "(bitline) "


@pytest.fixture
def shell(capsys, monkeypatch, tmp_path):
    """Runs a line, and gives its status and its output. `bitline` stays in this process."""
    monkeypatch.chdir(tmp_path)

    def run(line, typed=""):
        words = shlex.split(line, comments=True)
        if words[0] != "bitline":
            line = re.sub(r"^python ", f"{shlex.quote(sys.executable)} ", line)
            done = subprocess.run(line, shell=True, text=True, capture_output=True)
            return done.returncode, done.stdout + done.stderr
        words, target = (words[:-2], words[-1]) if words[-2] == ">" else (words, None)
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit:
            main(words[1:])
        out, err = capsys.readouterr()
        if target:
            Path(target).write_text(out)
        return exit.value.code, out + err

    return run


def follow(shell, session):
    command, *lines = session.splitlines()
    typed = "".join(f"{x.removeprefix(PROMPT)}\n" for x in lines if x.startswith(PROMPT))
    status, printed = shell(command, typed)
    assert status == int("differs" in session), printed
    rest = iter(printed.splitlines())
    for line in lines:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, own) for own in rest), f"{line}\nis not in\n{printed}"


@pytest.mark.parametrize("page", PAGES)
def test_a_page_can_be_followed(page, shell):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)
    assert {"sh", "console"} & {kind for kind, _ in blocks}
    names = {}
    for kind, text in blocks:
        if file := re.match(r"# ([\w-]+\.\w+)\n", text):
            Path(file[1]).write_text(text)
        elif kind == "python":
            exec(text, names)
        elif kind == "sh":
            for line in text.splitlines():
                follow(shell, line)
        elif kind == "console":
            for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
                follow(shell, session)
