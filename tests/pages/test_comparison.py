from pathlib import Path

import numpy as np
import pytest
from networks import chain

import bitline
from bitline.report.comparison import change_text
from bitline.report.matching import matches, source_layers

STORED = Path(__file__).parents[1] / "hardware" / "stored"
HOSTILE = "<script>alert(1)</script>"


def pairs(*programs):
    rows = matches(*(source_layers(program, program.profile()) for program in programs))
    return [(row.a and row.a.name, row.b and row.b.name) for row in rows]


def network(layers, names):
    net, y = chain((1, 2, 8, 8), layers=layers, channels=4)
    model = net.model(y)
    for node, name in zip((x for x in model.graph.node if x.op_type == "Conv"), names):
        node.name = name
    return model


@pytest.fixture(scope="module")
def three():
    model = network(3, names=["first", "second", "third"])
    return bitline.compile(model, "npu-edge", calib="random", disable=["multi-point"])


@pytest.fixture(scope="module")
def shuffled():
    """Those layers in other forms and on another chip, where each name means another layer."""
    model = network(4, names=["second", "third", HOSTILE, "first"])
    return bitline.compile(model, "pcm-64", calib="random", max_error="inf", enable=["multi-point"])


def test_layers_are_paired_by_their_weights_whatever_their_names_and_forms(three, shuffled):
    wanted = [("first", "second"), ("second", "third"), ("third", HOSTILE), (None, "first")]
    assert pairs(three, shuffled)[1:] == wanted
    assert pairs(shuffled, three)[1:] == [pair[::-1] for pair in wanted]
    profile = shuffled.profile()
    layers = source_layers(shuffled, profile)
    assert len(layers) < len(profile.layers)
    total_uj = sum(layer.energy_uj for layer in profile.layers)
    assert sum(layer.energy_uj for layer in layers) == pytest.approx(total_uj)


def test_a_retrained_and_renamed_model_is_paired_by_size_and_place(three):
    model = network(3, names=["p", "q", "r"])
    for tensor in model.graph.initializer:
        tensor.raw_data = (2 * np.frombuffer(tensor.raw_data, np.float32)).tobytes()
    inner = {name for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        for names in node.input, node.output:
            names[:] = [f"{name}'" if name in inner else name for name in names]
    model.graph.output[0].name += "'"
    other = bitline.compile(model, "npu-edge", calib="random")
    assert pairs(three, other)[1:] == [("first", "p"), ("second", "q"), ("third", "r")]


def test_layers_whose_names_look_like_parts_stay_apart():
    names = ["conv", "conv#2", "conv/next"]
    program = bitline.compile(network(3, names=names), "npu-edge", calib="random")
    assert pairs(program, program)[1:] == [(name, name) for name in names]


def test_a_change_is_a_share_or_a_factor():
    changes = [change_text(*pair) for pair in [(4, 3), (4, 4), (4, 10), (0, 0), (0, 1), (4, 0)]]
    assert changes == ["-25.0%", "same", "\N{MULTIPLICATION SIGN}2.5", "same", "from 0", "-100.0%"]
    assert change_text(5000, 2) == "\N{DIVISION SIGN}2,500"


def test_the_page_shows_only_the_folders_that_tell_two_files_apart(tmp_path, command):
    files = [tmp_path / "private" / folder / "m.blp" for folder in ("old", "new")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_bytes((STORED / "digits-npu-edge-1.blp").read_bytes())
    command(tmp_path, "report -o both.html", *map(str, files))
    page = (tmp_path / "both.html").read_text("utf-8")
    assert "<title>old/m.blp against new/m.blp</title>" in page and "private" not in page


def test_programs_of_the_first_release_compare_even_if_they_share_no_layer(tmp_path, command):
    files = [str(STORED / f"{name}-1.blp") for name in ("digits-npu-edge", "llama-sram-cim")]
    said = command(tmp_path, "report -o old.html", *files)
    assert "is timed for one inference, and llama-sram-cim-1 for one token" in said
    page = (tmp_path / "old.html").read_text("utf-8")
    assert "only A" in page and "only B" in page and "one token" in page


@pytest.mark.long
def test_the_page_compares_layer_by_layer(visit, tmp_path, command, three, shuffled):
    import browsers

    for folder, program in ("a", three), ("b", shuffled):
        (tmp_path / folder).mkdir()
        program.save(tmp_path / folder / "m.blp")
    command(tmp_path, "report a/m.blp b/m.blp -o both.html")
    page = visit(tmp_path / "both.html", color_scheme="dark", **browsers.PHONE)
    a, b = three.profile(), shuffled.profile()
    assert page.title() == "a/m.blp against b/m.blp"
    assert page.inner_text("#totals b >> nth=0") == change_text(a.latency_us, b.latency_us)
    assert '"systolic"\t"analog"' in page.inner_text("#chip-keys")
    row = page.locator("#layers tr:has-text('alert')")
    assert row.inner_text().startswith(f"third\n{HOSTILE} in B, by its weights")
    values = row.locator("td").evaluate_all("all => all.map(x => Number(x.dataset.value))")
    third, transpose = (layer for layer in a.layers if layer.name.startswith("third"))
    cycles = transpose.start_cycle + transpose.cycles - third.start_cycle
    third_uj = third.energy_uj + transpose.energy_uj
    parts_uj = sum(layer.energy_uj for layer in b.layers if layer.name.startswith(HOSTILE))
    assert values[2] == pytest.approx(cycles / a.cycles * a.latency_us)
    assert values[5:8] == pytest.approx([third_uj, parts_uj, parts_uj - third_uj])
    before = page.inner_text("#layers tbody")
    page.tap("#layers th:text-is('Layer')")
    assert page.inner_text("#layers tbody") != before
    page.go_back()
    assert page.inner_text("#layers tbody") == before and browsers.least_contrast(page) >= 4.5
    assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [400, 400]
    paper = "".join(browsers.printed_lines(page)).replace(" ", "")
    assert all(key in paper for key in page.locator("#chip-keys td:first-child").all_inner_texts())
