"""The language server on chip, study and layers files."""

import os
import re
import sys
from pathlib import Path

import pytest
from protocols import Editor

import bitline
from bitline.cli.main import main
from bitline.hardware.chip.keys import documented_keys
from bitline.studio.language.keys import meanings
from bitline.sweep import limits, study

ROOT = Path(__file__).resolve().parents[2]
STUDY = 'model = "hf:a/b"\nchip = "npu-edge"\n'
# A line that ends in "#! WORDS" must get one diagnostic with those words, and no other line any.
MARKED = {
    "several": """extends = "rram-mesh"
        clock_mhz = -1  #! greater than
        [matrix]
        rowz = 64  #! did you mean 'matrix.rows'
        cols = "many"  #! valid integer
        adc = {bits = 6, cont = 2}  #! unknown key 'matrix.adc.cont'
        [memory.shared]
        size = "128 KB"  #! 1000s or 1024s""",
    "half-typed": """extends = "npu-edge"
        mesh = [2,  #! not valid TOML
        [matrix]
        rows =  #! not valid TOML
        colz = 8  #! unknown key
        cols = 8
        cols = 16  #! not valid TOML
        [vector  #! not valid TOML
        lanes = 4""",
    "table": """extends = "npu-edge"
        [matrx]  #! did you mean 'matrix.rows'
        rows = 8
        cols = 8
        [memory]
        shared.sise = 8  #! unknown key""",
    "preset": 'name = "x"\nextends = "npu-egde"  #! did you mean \'npu-edge\'\nclock_mhz = 5',
    "together": 'extends = "npu-edge"\nmesh = [\n 2, 2,\n]\nsingle_issue = true #! needs',
    "alone": "[matrix]  #! lacks matrix.kind\nrows = 8\ncols = 8",
    "misspelt alone": "[matrix]\nrowz = 8  #! unknown key\ncols = 8",
    "study": f"""{STUDY}trails = 2  #! did you mean 'trials'
        budget = 3  #! under [search]
        [set]
        matrix.colz = 8  #! unknown chip key
        [grid]
        matrix.rows = [8, 16]
        vector.lanes = 4  #! takes a list
        [limits]
        max_area = 3  #! did you mean 'max_area_mm2'""",
    "no point": f"{STUDY}goal = 'fast'  #! unknown goal\n[grid]\nmatrix.rows = [8, 16]",
    "one point": f"{STUDY}[grid]\nmatrix.cols = [8]\nmatrix.rows = [8, -1]  #! invalid point",
    "no file": "model = 'm.onnx'  #! no file m.onnx\n[grid]\nchip = ['npu-edge']",
    "layers": """["/stem/Conv"]
        precision = "int4"  #! cannot have precision
        pn = true
        [head]
        precision = "int16"
        replicat = 2  #! did you mean 'replicate'
        weight_bits = 9  #! from 2 to 8""",
    "one slip": '[head]\nprecison = "int8"  #! unknown key',
    "another tool's": '[project]\nname = "x"\nversion = \n[tool.coverage]\nprecision = 2\nskip = 1',
}


def lines_of(diagnostics):
    return [x["range"]["start"]["line"] for x in diagnostics]


@pytest.mark.parametrize("case", MARKED)
def test_errors_are_marked_at_their_lines_whatever_the_file_is_called(editor, tmp_path, case):
    lines = [line.partition("#! ") for line in MARKED[case].split("\n")]
    wanted = {number: words for number, (_, _, words) in enumerate(lines) if words}
    found = editor.open(tmp_path / "mine.toml", "\n".join(code for code, _, _ in lines))
    assert lines_of(found) == list(wanted), found
    assert all(words in x["message"] for x, words in zip(found, wanted.values())), found


def test_what_the_commands_take_has_no_errors(editor, tmp_path):
    for path in sorted(ROOT.glob("src/bitline/hardware/chip/p*/*.toml")):
        assert editor.open(path, path.read_text("utf-8")) == []
    for name in "digits.onnx", "calib.npz", "test.npz":
        (tmp_path / name).touch()
    assert editor.open(tmp_path / "s", (ROOT / "src/bitline/cli/data/study.toml").read_text()) == []


def test_the_words_are_the_command_s(editor, tmp_path):
    (path := tmp_path / "c.toml").write_text('extends = "pcm-64"\n[matrix.adc]\nbitz = 4\n')
    with pytest.raises(bitline.BitlineError) as refusal:
        bitline.load_chip(path)
    assert [f"{path}: {x['message']}" for x in editor.open(path, path.read_text())] == [
        str(refusal.value)
    ]


def test_typing_counts_in_utf_16_after_a_byte_order_mark_and_with_crlf(editor, tmp_path):
    path = tmp_path / "größe 😀.toml"
    text = '\ufeffextends = "npu-edge" # \u2028\r\nname = "😀" # ab\r\n"😀x" = 1\r\n'
    (found,) = editor.open(path, text)
    assert found["range"] == {
        "start": {"line": 2, "character": 0},
        "end": {"line": 2, "character": 5},
    }
    assert editor.type(path, (2, 0), (2, 5), "chips") == []
    assert lines_of(editor.type(path, (1, 10), (1, 11), "")) == [1]  # which drops the closing quote
    assert editor.type(path, (1, 10), (1, 10), '"') == []


def test_a_file_follows_the_unsaved_text_of_the_one_that_it_extends(editor, tmp_path):
    parent, child = tmp_path / "parent.toml", tmp_path / "child.toml"
    assert "no such file" in editor.open(child, 'extends = "parent.toml"')[0]["message"]
    version = editor.version
    editor.open(parent, 'extends = "npu-edge"')
    assert editor.diagnostics(child, version) == []


def test_hover_has_the_manual_s_text_and_the_derived_value(editor, tmp_path):
    path = tmp_path / "c.toml"
    editor.open(path, 'extends = "rram-mesh"\nwrong = 1\n[matrix.adc]\nbits = 5\npj = ')
    derived = f"`{bitline.load_chip('rram-mesh', {'matrix.adc.bits': 5}).matrix.adc.pj:.4g}`"
    assert documented_keys()["matrix.adc.bits"] in editor.hover(path, 3, 1)
    assert all(derived in editor.hover(path, line, 1) for line in (2, 3, 4))


@pytest.mark.parametrize(
    ("text", "label", "inserted"),
    [
        ("ext", "extends", "extends = "),
        ('extends = "rr', "rram-mesh", "rram-mesh"),
        ('extends = "npu-edge"\n[mem', "memory.shared", "memory.shared"),
        ('extends = "npu-edge"\n[matrix]\nro', "rows", "rows = "),
        ('extends = "npu-edge"\n[matrix]\ncell = ', "pcm", '"pcm"'),
        (f"{STUDY}[grid]\nmatrix.", "matrix.adc.bits", "matrix.adc.bits = "),
        (f'{STUDY}[grid]\ngoal = ["latency", "', "energy", "energy"),
        ("[a]\npn = true\nprecision = ", "int16", '"int16"'),
    ],
)
def test_completion(editor, tmp_path, text, label, inserted):
    assert editor.complete(tmp_path / "x.toml", text)[label]["textEdit"]["newText"] == inserted


def test_layers_are_those_of_a_program_nearby(editor, tmp_path, built, programs):
    name = programs["npu-edge"]._debug.info.layer_names[1]
    assert name in editor.complete(tmp_path / "layers.toml", '["')
    (found,) = editor.open(tmp_path / "layers.toml", f'# mine\n["{name}_"]\nprecision = "int16"')
    assert lines_of([found]) == [1] and f"did you mean '{name}'" in found["message"]


def test_opening_a_file_runs_no_plugin(tmp_path):
    (tmp_path / "loud.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (info := tmp_path / "loud-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: loud\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[bitline.devices]\nloud = loud:A\n[bitline.mappers]\nloud = loud:B\n"
    )
    editor = Editor(os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    chip = 'extends = "pcm-64"\nwrong = 1\n[matrix.device]\nmodel = "loud"\nits_own = 2'
    found = editor.open(tmp_path / "a.toml", chip)
    assert [(n, x["severity"]) for n, x in zip(lines_of(found), found)] == [(1, 1), (3, 3)]
    assert "loud" in editor.complete(tmp_path / "a.toml", chip.partition("loud")[0])
    found = editor.open(tmp_path / "b.toml", f"{STUDY}strategy = 'loud'\n[grid]\nchips = [1]")
    assert lines_of(found) == [2] and editor.hover(tmp_path / "b.toml", 2, 0)
    editor.close()
    assert not (tmp_path / "ran").exists()


def test_every_key_has_its_text_and_the_manual_agrees():
    tables = {"set", "grid", "limits", "search"}
    keys = study._File.model_fields.keys() - tables
    keys |= {f"search.{x}" for x in study.Search.model_fields} | {
        f"limits.{x}" for x in limits.LIMIT_KEYS
    }
    assert keys == meanings("study").keys()
    manual = re.sub(r"\[(\w+)\]\(.*?\)", r"\1", (ROOT / "docs/schedules.md").read_text("utf-8"))
    texts = meanings("buffer") | meanings("stage")
    assert [key for key, text in texts.items() if text not in manual] == ["high_bit"]


def test_without_pygls_the_command_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pygls.lsp.server", None)
    with pytest.raises(SystemExit, match="2"):
        main(["lsp"])
    out, err = capsys.readouterr()
    assert not out and "bitline[studio]" in err
