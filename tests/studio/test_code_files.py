"""The language server on assembly and Plans."""

import json
import re
from pathlib import Path

import pytest

from bitline._base.stored import python_names
from bitline.studio.language.keys import meanings

MANUAL = (Path(__file__).resolve().parents[2] / "docs/isa.md").read_text("utf-8")
DOUBLING = re.search(r"```\n(COUNTER.*?)```", MANUAL, re.S)[1]
CHIPS = "npu-edge", "rram-mesh"


def by_line(diagnostics):
    return {x["range"]["start"]["line"]: x["message"] for x in diagnostics}


@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize("chip", CHIPS)
def test_a_missing_wait_is_a_race_on_its_line(editor, tmp_path, built, chip, has_base):
    path, lines = tmp_path / ("" if has_base else "elsewhere") / "edited.s", built[chip]
    assert editor.open(path, "\r\n".join(lines)) == []
    number = max(n for n, line in enumerate(lines) if line.lstrip().startswith("READ"))
    waits = re.search(r"waits=\[(c\d+)[^]]*\], ", lines[number])
    (found,) = editor.type(path, (number, waits.start()), (number, waits.end()), "")
    assert found["range"]["start"]["line"] == number and "race" in found["message"]
    assert (f"{chip}.blp" in found["message"]) == has_base
    writer = found["relatedInformation"][0]["location"]["range"]["start"]["line"]
    assert f"{waits[1]}(" in lines[writer]
    assert editor.type(path, (number, waits.start()), (number, waits.start()), waits[0]) == []


def test_overwriting_what_the_last_inference_still_reads_is_a_race(editor, tmp_path):
    safe = DOUBLING.replace("signals=[c0(1)]", "signals=[c0(1)], waits=[c1 >= 0]")
    safe = safe.replace("  READ", "QUEUE engine='host', context=1\n  READ").replace(
        "slot=1,", "slot=1, signals=[c2(1)],"
    )
    safe = safe.replace("QUEUE", "COUNTER c2, period=1\nQUEUE", 1)
    assert editor.open(tmp_path / "a.s", safe.replace("c0 >= 1", "c0 >= 1, c2 >= 0")) == []
    found = by_line(editor.open(tmp_path / "a.s", safe))
    assert list(found) == [8, 6] and "no wait puts line 9 " in found[8]


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("slot=", "slat=", {3: "unknown field", 4: "did you mean 'slot'"}),
        ("c0, period=1", "c0, period=", {0: ""}),
        ("c1, period=1", "c1, period=0", {1: "period must be positive"}),
        ("engine='host'", "engine='hots'", {2: "did you mean 'host'"}),
        ("engine='vector'", "engine='matrix'", {6: "cannot run VEC"}),
        ("  VEC", "  LOOP count=2\n  VEC", {6: "a LOOP has no END"}),
        ("base=16", "base=18", {4: "multiples of 4", 6: "multiples of 4"}),
        ("c0 >= 1", "c1 >= 1", {6: "deadlock"}),
        (", waits=[c1 >= 1]", "", {4: "race with line 7"}),
        ("c1(1)", "c1(2)", {1: "more than its period"}),
    ],
)
def test_mistakes_in_code_without_a_program(editor, tmp_path, old, new, wanted):
    found = by_line(editor.open(tmp_path / "untitled", DOUBLING.replace(old, new)))
    assert found.keys() == wanted.keys() and all(x in found[n] for n, x in wanted.items()), found


def test_a_stray_end_beside_a_program(editor, tmp_path, built):
    lines = [*built["npu-edge"], "END"]
    found = by_line(editor.open(tmp_path / "a.s", "\n".join(lines)))
    assert found == {len(lines) - 1: "an END has no LOOP (against npu-edge.blp)"}


def test_a_comment_names_the_program_whose_chip_counts(editor, tmp_path, built):
    text = "\n".join(built["rram-mesh"])
    found = editor.open(tmp_path / "a.s", f"# base: npu-edge.blp\n{text}")
    assert found and all("npu-edge.blp" in x["message"] for x in found)
    assert list(by_line(editor.open(tmp_path / "a.s", f"\n# base: gone.blp\n{text}"))) == [1]


def test_another_processor_s_assembly_is_left_alone(editor, tmp_path):
    assert editor.open(tmp_path / "start.s", "_start:\n  li a0, 1\n  call main\n") == []


def test_a_counter_leads_to_its_writer(editor, tmp_path):
    editor.open(path := tmp_path / "a.s", DOUBLING)
    lines = DOUBLING.splitlines()
    (place,) = editor.ask("definition", path, 4, lines[4].index("c1"))
    assert place["range"]["start"] == {"line": 6, "character": lines[6].index("c1")}
    assert len(editor.ask("references", path, 1, 9)) == 3
    assert "core 0 vector queue 0, on line 7" in editor.hover(path, 1, 9)
    for word in "VEC", "waits", "strides":
        assert editor.hover(path, 6, lines[6].index(word)).split("\n\n")[1] in MANUAL


@pytest.mark.parametrize(
    ("line", "offered", "withheld"),
    [
        ("  MAT", "MATMUL", "dst"),
        ("  MATMUL groups=0, ", "depth", "groups"),
        ("  VEC dst=", "shared.int8", "fn"),
        ("  VEC dst=shared.int8(base=0, shape=[1, 2], ", "strides", "fn"),
        ("  VEC dst=shared.int8(base=0), fn='", "tanh", "dst"),
        ("  VEC waits=[c0 >= 1, ", "c1", "c2"),
    ],
)
def test_completion_in_assembly(editor, tmp_path, line, offered, withheld):
    labels = editor.complete(tmp_path / "a.s", DOUBLING + line)
    assert offered in labels and withheld not in labels


@pytest.mark.parametrize("chip", CHIPS)
def test_a_plan_is_checked_against_its_program(editor, tmp_path, built, programs, chip):
    path, lines = tmp_path / "mine.json", str(programs[chip]._debug.plan).splitlines()
    assert editor.open(path, "\n".join(lines)) == []
    stage = max(n for n, line in enumerate(lines) if '"layer"' in line)

    def edited(pattern, new, numbers=(2, stage)):
        changed = (re.sub(pattern, new, x) if n in numbers else x for n, x in enumerate(lines))
        return by_line(editor.open(path, "\n".join(changed)))

    found = edited(r'"core": \d+', '"core": 999')
    assert list(found) == [2, stage] and all("names a core" in x for x in found.values())
    assert edited('"core"', '"cor"') == dict.fromkeys(
        (2, stage), "unknown key 'cor': did you mean 'core'?"
    )
    assert list(edited(r'"box": \[', '"box": ["a", ')) == [2, stage]
    assert list(edited(",$", "", [2])) == [2]
    assert meanings("stage")["tile"] in editor.hover(path, stage, lines[stage].index("tile"))


def test_completion_in_a_plan(editor, tmp_path):
    path = tmp_path / "plan.json"
    assert editor.complete(path, '{"buffers": [{"').keys() == python_names("buffer").keys()
    assert editor.complete(path, '{"groups": [[{"core": 0, ').keys() == python_names("stage").keys()
    assert [*editor.complete(path, '{"buffers": [{"scope": ')] == ["global", "shared"]
    assert editor.open(tmp_path / "package.json", json.dumps({"groups": 1})[:-1]) == []
