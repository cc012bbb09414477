"""The sweep's page, on made-up results, so that it is known which points cover which."""

import re
import shutil
from pathlib import Path

import pytest

from bitline.explore.html import write_page
from bitline.sweep.page import sweep_page
from bitline.sweep.results import DOES_NOT_FIT, OK, PointResult, read_result
from bitline.sweep.study import read_study

browsers = pytest.importorskip("browsers")
pytestmark = pytest.mark.long

STORED = Path(__file__).parents[1] / "sweep" / "stored"
HOSTILE = "</script><img src=x onerror=alert(1)>"
STUDY = f"""
model = "<b>net.onnx"
chip = "rram-mesh"
calib = "calib.npz"
data = "test.npz"
trials = 3
age = "1d"
[set]
mesh = [2, 2]
[grid]
matrix.adc.bits = [4, 6, 8]
matrix.arrays = {{min = 1, max = 13}}
name = ["plain", "{HOSTILE}"]
"""
POINTS, UNFIT = 78, 6


def result(values):
    """Points that differ only in their names have the same figures."""
    bits, arrays = values["matrix.adc.bits"], values["matrix.arrays"]
    if arrays == 1:
        return PointResult(DOES_NOT_FIT, "too few arrays")
    top1 = 0.5 + bits / 20
    figures = {"latency_us": 10 + arrays, "energy_uj": bits, "area_mm2": 100 * bits + arrays + 0.5}
    figures |= {"top1": top1, "top1_std": bits / 1000, "samples": 250}
    return PointResult(OK, figures=figures | {"top1_low": top1 - 0.02, "top1_high": top1 + 0.01})


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "study.toml").write_text(STUDY)
    study = read_study(folder / "study.toml")
    results = {number: result(point.values) for number, point in enumerate(study.points)}
    write_page(folder / "results.html", sweep_page(study, results))
    return folder / "results.html"


@pytest.fixture
def page(visit, path):
    return visit(path)


def rows(page, selector="#points tbody tr:not([hidden])"):
    read = "all => all.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(selector).evaluate_all(read)


def marks(page):
    """The number of points in each mark of the large chart."""
    read = "all => all.map(mark => mark.dataset.points.split('.').length)"
    return page.locator("#chart .mark").evaluate_all(read)


def test_it_states_what_was_studied(page):
    facts = dict(zip(*(page.locator(f"#facts {tag}").all_inner_texts() for tag in ("dt", "dd"))))
    assert (facts["Model"], facts["Chip"]) == ("<b>net.onnx", "rram-mesh")
    assert facts["Fixed keys"].strip() == "calib = calib.npz age = 1d mesh = [2, 2]"
    assert facts["Samples"].startswith("250 of test.npz") and facts["Trials"].startswith("3 chips")
    assert "up to 0.8%" in facts["Spread"] and rows(page)[0][-2] == "± 0.4%"


def test_it_leaves_out_the_folders_of_absolute_paths(tmp_path):
    text = STUDY.replace("<b>net.onnx", f"{tmp_path}/net.onnx")
    for name in "calib.npz", "test.npz":
        text = text.replace(name, f"{tmp_path}/{name}")
    (tmp_path / "study.toml").write_text(text)
    study = read_study(tmp_path / "study.toml")
    page = sweep_page(study, {13: result(study.points[13].values)})
    assert "<dd>net.onnx</dd>" in page and "of test.npz" in page and str(tmp_path) not in page


def test_any_figure_or_key_is_an_axis(page):
    page.select_option("#x", "matrix.adc.bits")
    page.select_option("#y", "top1")
    assert page.locator("#chart .x-tick").all_text_contents() == ["4", "6", "8"]
    assert marks(page) == [24, 24, 24] and page.locator("#chart .error-bar").count() == 3

    def middle(selector):
        box = page.locator(f"#chart {selector}").bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    wanted = middle(".x-tick:text-is('6')")[0], middle(".y-tick:text-is('80%')")[1]
    assert middle(".mark >> nth=1") == pytest.approx(wanted, abs=2)
    page.select_option("#y", "name")
    assert page.locator("#chart .y-tick").all_text_contents() == ["plain", HOSTILE]


def test_filters_hold_for_the_table_and_the_charts_and_back_undoes_them(page):
    def bound(label, value):
        page.get_by_label(label).fill(value)
        page.keyboard.press("Enter")

    steps = [
        (lambda: page.get_by_label("6", exact=True).uncheck(), 2 * 13 * 2),
        (lambda: bound("Most matrix.arrays", "5"), 2 * 5 * 2),
        (lambda: bound("Least top-1", "85"), 1 * 4 * 2),
        (lambda: page.select_option("#show", "front"), 1 * 1 * 2),
        (lambda: bound("Most latency", "1"), 0),
        (lambda: page.click("#unfilter"), POINTS),
    ]
    history = [rows(page)]
    for step, count in steps:
        step()
        history.append(rows(page))
        assert len(history[-1]) == count and page.inner_text("#passing").startswith(f"{count} of")
        assert sum(marks(page)) == sum(row[-1] == "ok" for row in history[-1])
    assert {tuple(row[:2]) for row in history[4]} == {("8", "2")}
    for before in reversed(history[:-1]):
        page.go_back()
        assert rows(page) == before
    assert page.get_by_label("6", exact=True).is_checked()
    assert page.get_by_label("Least top-1").input_value() == ""


def test_points_that_cover_each_other_are_counted_coloured_and_listed(page):
    assert marks(page) == [2] * 36 and set(page.locator("#chart .mark").all_text_contents()) == {
        "2"
    }
    page.select_option("#colour", "name")
    mark = page.locator("#chart .mark").first
    slices = [browsers.style(x, "fill") for x in mark.locator("path").all()]
    keys = [browsers.style(x, "color") for x in page.locator("#keys i").all()]
    assert slices == keys and len(set(keys)) == 2
    mark.click()
    listed = rows(page, "#chosen tbody tr")
    assert [row[2] for row in listed] == ["plain", HOSTILE]
    assert rows(page, "#points tr.selected") == listed
    assert page.locator("#pairs .mark.selected").count() == 6
    page.click("#points tbody tr:nth-child(9)")
    assert len(rows(page, "#chosen tbody tr")) == page.locator("#chart .selected").count() == 1


def test_the_keyboard_alone_filters_and_selects(page):
    press = page.keyboard.press
    browsers.tab_to(page, "input[type=checkbox]")
    press("Space")
    assert {row[0] for row in rows(page)} == {"6", "8"}
    browsers.tab_to(page, "#chart .mark")
    press("End")
    assert "matrix.arrays = 13" in page.inner_text("#tip")
    press("Enter")
    assert [row[1] for row in rows(page, "#chosen tbody tr")] == ["13", "13"]
    browsers.tab_to(page, "#points tbody tr")
    for key in "Home", "ArrowDown", "Enter":
        press(key)
    assert rows(page, "#chosen tbody tr") == [rows(page)[1]]
    press("Escape")
    assert not page.is_visible("#chosen")


def test_a_phone_in_the_dark_shows_it_all_and_taps_select(visit, path):
    page = visit(path, color_scheme="dark", **browsers.PHONE)
    page.tap("#chart .mark >> nth=0")
    assert len(rows(page, "#chosen tbody tr")) == marks(page)[0]
    assert sum(marks(page)) == POINTS - UNFIT
    page.select_option("#y", "name")
    assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [400, 400]
    paper = browsers.style(page.locator("body"), "backgroundColor")
    assert max(map(int, re.findall(r"\d+", paper))) < 50 and browsers.least_contrast(page) >= 4.5


def test_paper_gets_every_row_and_key(page):
    paper = " ".join(browsers.printed_lines(page))
    areas = [row[5] for row in rows(page) if row[5]]
    assert sorted(re.findall(r"\b[468]\d\d\.5\b", paper.partition("All points")[2])) == sorted(
        areas
    )
    assert len(areas) == POINTS - UNFIT and paper.count("too few") == UNFIT
    page.select_option("#x", "matrix.adc.bits")
    key = browsers.style(page.locator("#keys i").first, "backgroundColor")
    page.evaluate("document.querySelectorAll('.plot').forEach(plot => plot.remove())")
    assert browsers.printed_boxes(page, key) >= 1


def test_results_of_the_first_release_give_a_page(visit, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    stored = map(read_result, (tmp_path / "results/points").iterdir())
    results = dict(enumerate(sorted(stored, key=lambda result: result.status)))
    study = read_study(tmp_path / "study.toml")
    for name, some in ("both", results), ("unfit", {0: results[0]}):
        write_page(tmp_path / f"{name}.html", sweep_page(study, some))
    assert marks(visit(tmp_path / "both.html")) == [1]
    assert len(rows(visit(tmp_path / "unfit.html"))) == 1
