import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import chain

import bitline
from bitline.explore.activity import layer_tags
from bitline.report.layers import awaited_layers

browsers = pytest.importorskip("browsers")
pytestmark = pytest.mark.long

NAMES = "</script><script>alert(1)</script>", '"><img src=x onerror=alert(2)>', "=1+1"
SCORED = "--data data.npz --model m.onnx --trials 2 --age 1d"
STORED = Path(__file__).parents[1] / "hardware" / "stored"


@pytest.fixture(scope="session")
def folder(tmp_path_factory, command):
    """Has a program with more layers than the table shows at once, on many cores, and its page."""
    folder = tmp_path_factory.mktemp("report")
    net, y = chain((1, 4, 4, 4), layers=23, channels=4)
    model = net.model(net.dense(y, 5))
    for node, name in zip((n for n in model.graph.node if n.op_type == "Conv"), NAMES):
        node.name = name
    onnx.save(model, folder / "m.onnx")
    np.savez(folder / "data.npz", x=np.random.default_rng(0).normal(size=(12, 4, 4, 4)))
    flags = "--set mesh=6,5 --goal throughput --max-error inf --disable digital --calib data.npz"
    command(folder, f"compile m.onnx --chip pcm-64 {flags} -o m.blp")
    said = command(folder, f"report m.blp {SCORED} --metric snr --no-curve -o m.html")
    (folder / "said").write_text(said)
    return folder


@pytest.fixture(scope="session")
def program(folder):
    return bitline.load(folder / "m.blp")


@pytest.fixture
def page(visit, folder):
    return visit(folder / "m.html")


def names(page, rows="tr"):
    return page.locator(f"#layers {rows} td:first-child").all_text_contents()


def code(page):
    return page.text_content("#code").splitlines()


def cores_of(program, name):
    tag, queues = program._debug.info.layer_names.index(name), program._binary.code.queues
    working = (q for q in queues if any(step.layer == tag for step, _ in q.nested()))
    return {queue.core for queue in working if queue.engine != "host"}


def marked_cores(page):
    labels = page.locator("#floor g.selected").evaluate_all("all => all.map(x => x.ariaLabel)")
    return {int(label.split()[1]) for label in labels}


def test_the_headline_states_its_figures_and_what_they_rest_on(page, folder, program):
    profile, answer = program.profile(), page.inner_text("#answer")
    assert f"{profile.cycles:,} cycles" in answer and f"{profile.area_mm2:.4g} mm²" in answer
    assert "over 2 chips; aged 1d" in answer
    goal, overrides, cells = page.locator("#facts dd").all_inner_texts()
    assert (goal, overrides) == ("throughput", "mesh = [6, 5] over the preset pcm-64")
    assert cells.startswith("aged 1d")
    flags = page.locator("#limits code").all_inner_texts()
    assert len(flags) == 3 and all(flag in (folder / "said").read_text() for flag in flags)
    assert set(NAMES) < set(names(page)) and names(page) == [x.name for x in profile.layers]


def test_the_blamed_layer_and_the_error_bars_are_those_of_evaluate(page, folder, command):
    line = page.inner_text("code:has-text('--explain')").removeprefix("bitline ")
    data = "m.blp --data data.npz --model m.onnx --metric snr --json"
    found = json.loads(command(folder, f"{line} {data}"))
    ranked = [cost["name"] for cost in found["layers"]]
    assert page.locator("#layer-costs button").all_text_contents() == ranked
    assert page.text_content("#blamed button") == ranked[0]
    assert "rises most" not in page.inner_text("main")
    chart = page.locator("figure:has-text('Accuracy against age')")
    ages, ticks = (chart.locator(f".{axis}-tick").all_text_contents() for axis in "xy")
    assert len(set(ages)) == len(ages) > 3 and len(set(ticks)) == len(ticks)
    assert chart.locator(".error-bar").count() == len(ages)
    bar = chart.locator(".error-bar").nth(ages.index("1d")).locator("line").first
    low, high = (float(tick.split()[0]) for tick in (ticks[0], ticks[-1]))
    ends = [high - (high - low) * float(bar.get_attribute(y)[:-1]) / 100 for y in ("y1", "y2")]
    wanted = found["score"] + np.array([-1, 1]) * found["score_std"]
    assert found["score_std"] > 0 and ends == pytest.approx(wanted, abs=(high - low) / 1000)


def test_a_layer_selected_anywhere_is_marked_everywhere(page, folder, program, command):
    places = [
        "#layers tr:nth-child(2) button",
        "#floor .layer >> nth=-1",
        "#timeline .row:nth-child(7) span",
        "figure:has-text('Roofline') circle >> nth=-1",
        "figure:has-text('Error by layer') circle >> nth=-4",
        "#blamed button",
        "#layer-costs tr:nth-child(3) button",
    ]
    for place in places:
        page.keyboard.press("Escape")
        assert not page.is_visible("#selection") and not marked_cores(page)
        tag = page.locator(place).evaluate("x => x.closest('[data-layer]').dataset.layer")
        name = program._debug.info.layer_names[int(tag)]
        page.click(place)
        assert page.text_content("#selection b") == name and names(page, ".selected") == [name]
        assert marked_cores(page) == cores_of(program, name) != set()
        assert page.locator("#timeline .row.selected").all_text_contents() == [name]
        printed = command(folder, "inspect m.blp --stage asm --layer", name).splitlines()
        assert code(page) == [line for line in printed if line][:200]


def test_a_waiting_layer_leads_to_the_one_that_it_waits_for(page, program):
    layers = program._chip.timing.layers
    tag = max(tag for tag in awaited_layers(program._chip) if layers[tag].limited_by == "waiting")
    page.click(f"#layers [data-layer='{tag}'] button")
    page.click("#awaits button")
    # In a chain, a layer waits only for its input or for room for its output.
    order = [program._debug.info.layer_names[tag].partition("/")[0] for tag in layers]
    sources = list(dict.fromkeys(order))
    own, other = order[list(layers).index(tag)], page.text_content("#selection b")
    assert abs(sources.index(own) - sources.index(other.partition("/")[0])) <= 1
    assert other != program._debug.info.layer_names[tag]


def test_every_line_of_the_assembly_can_be_reached(page, folder, command):
    whole = command(folder, "inspect m.blp --stage asm")
    assert code(page)[0].startswith("QUEUE")
    page.click("#lines-first")
    seen = code(page)
    while page.is_enabled("#lines-after"):
        page.click("#lines-after")
        seen += code(page)
    assert len(seen) > 400 and seen == whole.splitlines()
    assert page.get_attribute("#code div >> nth=-1", "data-line") == str(len(seen))
    page.fill("#find", "matmul")
    page.keyboard.press("Enter")
    assert code(page) == [line for line in seen if "MATMUL" in line][:200]
    with page.expect_download() as saving:
        page.click("#save-code")
    assert Path(saving.value.path()).read_text("utf-8") == whole


def test_the_timeline_has_readable_rows_and_every_engine(page, program):
    def rows():
        read = "all => all.map(x => [x.textContent, x.offsetHeight])"
        labels, heights = zip(*page.locator("#timeline .row").evaluate_all(read))
        assert min(heights) >= 20
        return list(labels)

    queues = program._binary.code.queues
    engines = page.locator("#timeline path").evaluate_all("all => all.map(x => x.dataset.engine)")
    assert rows() == names(page) and set(engines) == {queue.engine for queue in queues}
    page.select_option("#rows", "engines")
    wanted = {"host" if q.engine == "host" else f"core {q.core} {q.engine}" for q in queues}
    assert sorted(rows()) == sorted(wanted) and len(wanted) > 32
    page.select_option("#engines", "matrix")
    assert sorted(rows()) == sorted(row for row in wanted if "matrix" in row)

    # A bar lies where the trace has the layer's products, and selects that layer.
    chip, name = program._chip, NAMES[1]
    tag = program._debug.info.layer_names.index(name)
    event = np.flatnonzero((layer_tags(chip) == tag) & (chip.trace.macs > 0))[0]
    start, stop = chip.trace.start[event], chip.trace.stop[event]
    core = queues[chip.events.queue[event]].core
    row = page.locator(f"#timeline .row:has(span:text-is('core {core} matrix')) svg")
    x = row.bounding_box()["width"] * (start + stop) / 2 / chip.trace.done.max()
    row.click(position={"x": x, "y": 12})
    assert page.text_content("#tip") == f"{name}\ncore {core} matrix, cycles {start:,} to {stop:,}"
    page.select_option("#rows", "selected")
    assert names(page, ".selected") == [name]
    assert {int(row.split()[1]) for row in rows()} <= cores_of(program, name)


def test_back_undoes_each_choice_and_a_link_keeps_them(page, visit, folder, program):
    def seen():
        bars = page.locator("#timeline path").evaluate_all(
            "all => all.map(x => x.attributes.d.value)"
        )
        is_striped = page.locator("#floor .layer").first.is_visible()
        return names(page), names(page, ".selected"), code(page), bars, is_striped

    def drag():
        row = page.locator("#timeline .row svg").nth(3)
        row.drag_to(row, source_position={"x": 5, "y": 9}, target_position={"x": 300, "y": 9})

    steps = [
        lambda: page.click("#layers th:text-is('Energy')"),
        drag,
        lambda: page.click("#layers tr:nth-child(3) button"),
        lambda: page.select_option("#colouring", index=1),
        lambda: page.click("#zoom-layer"),
    ]
    history = [seen()]
    for step in steps:
        step()
        assert seen() != history[-1]
        history.append(seen())
    by_energy = sorted(program.profile().layers, key=lambda layer: -layer.energy_uj)
    assert history[1][0] == [layer.name for layer in by_energy] and history[2][1] == []
    link = page.url.partition("#")[2]
    page.click("#selection a:text-is('Instructions')")
    assert page.locator("#to-code").bounding_box()["y"] < 50
    for before in reversed(history):
        page.go_back()
        assert seen() == before
    page = visit(folder / "m.html", f"#{link}")
    assert seen() == history[-1]
    page = visit(folder / "m.html", '#layer="]&cycles=9-1&rows=x&layers-order=length')
    assert seen() == history[0]


def test_the_keyboard_alone_reaches_every_picture(page):
    press, every = page.keyboard.press, names(page)
    browsers.tab_to(page, "#floor g")
    press("ArrowDown")
    assert page.inner_text("#tip").startswith("Core 6 at (0, 1)")
    press("Enter")
    assert 6 in marked_cores(page)
    assert browsers.tab_to(page, "#timeline .row") < 12
    for key in "Home", "ArrowDown", "ArrowDown", "Enter", "+", "ArrowRight":
        press(key)
    assert names(page, ".selected") == [every[2]] and "Cycles 0 " not in page.inner_text("#range")
    browsers.tab_to(page, "#layers th:last-child")
    press("Space")
    assert browsers.tab_to(page, "#layers button") == 1
    press("End")
    press("Enter")
    assert names(page, ".selected") == names(page)[-1:] and names(page) != every
    browsers.tab_to(page, "#accuracy circle")
    press("ArrowRight")
    assert re.fullmatch(r"1min: .* ± .*", page.inner_text("#tip"))


def test_a_phone_shows_it_all_and_taps_select(visit, folder):
    page = visit(folder / "m.html", **browsers.PHONE)
    assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [400, 400]
    heights = "all => all.map(x => x.getBoundingClientRect().height).filter(Boolean)"
    assert min(page.locator(".plot text").evaluate_all(heights)) >= 12
    assert min(page.locator(".controls button, select").evaluate_all(heights)) >= 40
    page.tap("#floor g >> nth=2")
    assert 2 in marked_cores(page) and page.inner_text("#tip").startswith("Core 2 ")
    page.tap("#timeline .row:nth-child(5) svg")
    assert names(page, ".selected") == [names(page)[4]]
    box = page.locator("#timeline .row:nth-child(5) svg").bounding_box()
    touch = page.context.new_cdp_session(page)
    for kind, x in ("Start", 60), ("Move", 100), ("Move", 160), ("End", None):
        points = [{"x": box["x"] + x, "y": box["y"] + 9}] if x else []
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    page.wait_for_selector("#range:not(:has-text('Cycles 0 '))")
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_dark_mode_is_dark_and_both_modes_are_legible(page):
    page.click("#layers tr:nth-child(3) button")
    assert browsers.least_contrast(page) >= 4.5
    page.emulate_media(color_scheme="dark")
    paper = browsers.style(page.locator("body"), "backgroundColor")
    assert max(map(int, re.findall(r"\d+", paper))) < 50 and browsers.least_contrast(page) >= 4.5


def test_paper_gets_every_row_bar_and_key(page, program):
    bar = browsers.style(page.locator(".bar span").first, "backgroundColor")
    swatch = browsers.style(page.locator("#layers i").last, "backgroundColor")
    page.emulate_media(color_scheme="dark")
    lines, layers = browsers.printed_lines(page), program.profile().layers
    ending = re.compile(r"([\d,]+) ([\d,]+) ([\d,]+) [\d.]+ [pnµμm]J$")
    rows = Counter(found.groups() for line in lines if (found := ending.search(line)))
    figures = ((x.start_cycle, x.cycles, x.matrix_cycles) for x in layers)
    assert rows == Counter(tuple(f"{n:,}" for n in row) for row in figures) and len(layers) >= 25
    assert browsers.printed_boxes(page, bar) >= page.locator(".bar span").count() > 10
    assert browsers.printed_boxes(page, swatch) >= 2  # in the table and in the timeline
    page.click(f"#layers tr:nth-child({len(layers)}) button")
    assert "MATMUL" in "".join(browsers.printed_lines(page))


@pytest.mark.parametrize("name", ["digits-rram-mesh-1", "llama-sram-cim-1"])
def test_a_program_of_the_first_release_gives_a_page(visit, tmp_path, command, name):
    command(tmp_path, "report -o old.html", str(STORED / f"{name}.blp"))
    page = visit(tmp_path / "old.html")
    page.click("#layers tr:nth-child(2) button")
    assert page.inner_text("#facts").count("not recorded") == 2
    assert code(page)[0].startswith("QUEUE") and page.locator("#timeline .selected").count()
