"""The manual's commands run, and print what it says.

A page's `sh`, `console` and `python` blocks run in turn in one folder. Unless the page makes
its own, that has the demo's model and data under the manual's usual names. In a `console` block,
each line that is no command must match a line of the output, with `...` for any text. A
percentage with decimals need only be close, since floats differ between processors. A `text` block
straight after a `python` one is what that prints, and a `toml` block whose first line is a comment
with a file's name becomes that file. Blocks that need a download or a user's own files
have no language, or `py`.
"""

import io
import math
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bitline
from bitline.cli.main import main
from bitline.demo import MODEL, digits

ROOT = Path(__file__).resolve().parents[1]
NEEDS = {"cells.md": "ngspice", "macros.md": "ngspice", "runtime.md": "gcc", "tiling.md": "cc"}
NEEDS |= {"rtl.md": "verilator", "cpp.md": "c++"}
BLOCK = re.compile(r"^```(sh|console|python|text|toml(?=\n# \S+\.toml$))\n(.*?)^```", re.S | re.M)
PAGES = {
    page.name: blocks
    for page in sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
    if (blocks := BLOCK.findall(page.read_text("utf-8")))
}
PROMPT = "(bitline) "
PERCENTAGE = r"(\d+\.\d+)%"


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
        words, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit:
            main(words[1:])
        out, err = capsys.readouterr()
        if target:
            Path(target).write_text(out)
        return exit.value.code, out + err

    return run


@pytest.fixture(scope="session")
def usual_files(tmp_path_factory):
    folder, ((train, _), (x, y)) = tmp_path_factory.mktemp("usual"), digits()
    shutil.copy(MODEL, folder / "model.onnx")
    np.savez(folder / "calib.npz", x=train[:32])
    np.savez(folder / "test.npz", x=x[:8], y=y[:8])
    bitline.compile(MODEL, "pcm-64", calib=train[:32]).save(folder / "model.blp")
    (folder / "photos").mkdir()
    Image.fromarray((255 * x[0, 0]).astype(np.uint8)).save(folder / "photos/0.png")
    return folder


def matches(shown, printed):
    """Tell whether a line of the manual stands for a line of output."""
    parts = re.split(PERCENTAGE, shown)
    texts, percentages = parts[::2], parts[1::2]
    patterns = (".*?".join(map(re.escape, text.split("..."))) for text in texts)
    found = re.fullmatch(PERCENTAGE.join(patterns), printed)
    return found is not None and all(
        math.isclose(float(a), float(b), rel_tol=0.05, abs_tol=0.5)
        for a, b in zip(percentages, found.groups())
    )


def assert_in_order(lines, printed):
    rest = iter(printed.splitlines())
    for line in lines:
        assert any(matches(line, each) for each in rest), f"{line}\nis not in\n{printed}"


def follow(shell, session):
    command, *lines = session.splitlines()
    typed = "".join(f"{x.removeprefix(PROMPT)}\n" for x in lines if x.startswith(PROMPT))
    status, printed = shell(command, typed)
    is_refused = any(line.startswith("error: ") for line in lines)
    assert status == (2 if is_refused else int("differs" in session)), printed
    assert_in_order([line for line in lines if line], printed)


def test_only_percentages_may_differ_and_not_by_much():
    shown = "top-1 97.50% on ... samples, 717 cycles"
    assert matches(shown, "top-1 96.90% on 8 samples, 717 cycles")
    assert not matches(shown, "top-1 80.00% on 8 samples, 717 cycles")
    assert not matches(shown, "top-1 97.50% on 8 samples, 718 cycles")


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("page", PAGES)
def test_a_page_can_be_followed(page, shell, usual_files, unavailable, capsys):
    if page in NEEDS and not shutil.which(NEEDS[page]):
        unavailable(f"needs {NEEDS[page]}")
    if not any("demo --save" in text for _, text in PAGES[page]):
        shutil.copytree(usual_files, ".", dirs_exist_ok=True)
    names = {"__name__": "manual"}
    for kind, text in PAGES[page]:
        if kind == "python":
            capsys.readouterr()
            exec(text, names)
        elif kind == "text":
            assert_in_order(text.splitlines(), capsys.readouterr().out)
        elif kind == "toml":
            Path(text.partition("\n")[0].removeprefix("# ")).write_text(text, "utf-8")
        elif kind == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                follow(shell, line)
        else:
            for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
                follow(shell, session)
