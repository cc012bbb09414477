import csv
import json
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import Network, chain
from pygments.lexers import get_lexer_by_name
from pygments.token import Error, Keyword

import bitline as api
from bitline.cli.options import overrides
from bitline.explore.activity import busy_cycles, layer_tags, memory_over_time, spans
from bitline.metrics.measures import measure_named
from bitline.report.accuracy import measure_accuracy
from bitline.report.charts import linear, of_scores
from bitline.report.limits import energy_limit, limits

NAMES = "<script>alert(1)</script>", "[bold]x", "=1+1"


@pytest.fixture
def hostile(bitline):
    net, y = chain((1, 4, 8, 8), layers=3, channels=4)
    model = net.model(net.dense(y, 5))
    for node, name in zip((n for n in model.graph.node if n.op_type == "Conv"), NAMES):
        node.name = name
    onnx.save(model, "named.onnx")
    np.savez(
        "named.npz", x=np.random.default_rng(0).normal(size=(12, 4, 8, 8)), y=np.arange(12) % 5
    )
    bitline("compile named.onnx --chip pcm-64 --set mesh=3,2 --calib named.npz -o named.blp")


def test_names_stay_text_in_the_terminal_the_files_and_a_notebook(bitline, hostile):
    shown = bitline("profile named.blp --csv layers.csv --trace trace.json").out
    assert all(name in shown for name in NAMES)
    rows = list(csv.DictReader(Path("layers.csv").read_text("utf-8").splitlines()))
    assert {*NAMES[:2], "'=1+1"} < {row["name"] for row in rows}
    bitline("run named.blp --input named.npz -o y.npz --monitor bus.csv")
    assert "'=1+1: weights" in Path("bus.csv").read_text("utf-8")
    assert set(NAMES) < {
        x["name"] for x in json.loads(Path("trace.json").read_text())["traceEvents"]
    }
    program = api.load("named.blp")
    assert "&lt;script&gt;alert(1)" in (html := program.profile()._repr_html_())
    assert "<script" not in html and "pcm-64" in program._repr_html_()


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_a_limit_s_flag_saves_what_the_report_says(bitline, cnn, programs, chip):
    first = bitline(f"report {chip}.blp -o r.html").out.splitlines()[1]
    flag, saved = first.partition("Try ")[2], int(first.partition("% fewer")[0].split()[-1])
    bitline(f"compile m.onnx --chip {chip} --calib data.npz -o faster.blp {flag}")
    after, before = api.load("faster.blp").profile().cycles, programs[chip].profile().cycles
    assert saved > 0 and 100 * (1 - after / before) > max(saved - 5, 0)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh", "sram-cim"])
def test_the_advice_on_energy_lowers_the_part_that_it_names_and_no_other(cnn, chip):
    """Each part is made to seem the largest in turn. The flags go to the preset, with its laws."""
    before = api.compile(cnn[0], chip, calib=cnn[1]).profile()
    description, parts = api.load_chip(chip), before.energy_by_part_uj
    for part in filter(parts.get, parts):
        flag = energy_limit(description, replace(before, energy_by_part_uj={part: 1})).flag
        advised = api.load_chip(chip, overrides(flag.split()[1::2]))
        after = api.compile(cnn[0], advised, calib=cnn[1]).profile().energy_by_part_uj
        is_gated = flag == "--set power_gating=true"
        left = before.cores_used / description.cores if is_gated else 0.5
        assert left < 1 and after == pytest.approx(parts | {part: left * parts[part]}), flag


@pytest.mark.long
@pytest.mark.parametrize("groups", [1, 2])
def test_a_multi_point_layer_with_a_scale_for_each_channel_has_real_values(bitline, groups):
    random, net = np.random.default_rng(0), Network((1, 2, 4, 8))
    weights = random.normal(size=(4, 2 // groups, 1, 3)) * np.reshape([1, 1, 9, 30], (4, 1, 1, 1))
    inputs = [net.input, net.constant(weights.astype(np.float32))]
    y = net.op("Conv", inputs, (1, 4, 4, 8), group=groups, pads=[0, 1, 0, 1])
    model, x = net.model(net.conv(y, 3)), random.normal(size=(8, 2, 4, 8))
    program = api.compile(model, "pcm-64", calib=x, enable=["multi-point"])
    conv = program._debug.graph.by_name[y[0]]
    assert conv.grid is None
    chart = measure_accuracy(program, x, model, None, 1, 0, None).charts[-1]
    assert 0 < max(point.y for point in chart.series[0].points) < 0.05
    assert any(point.tip.startswith(conv.name) for point in chart.series[0].points)
    program.save("wide.blp")
    np.save("x.npy", x)
    Path("script").write_text(f"finish {conv.name}\nprint {conv.name} [0, 0, 0, :4] real")
    shown = bitline("debug wide.blp --input x.npy --script script --ideal").out
    corner = [(weights[n, :, 0, 1:] * x[0, : 2 // groups, 0, :2]).sum() for n in range(2)]
    first = shown.partition("]: int8")[2] or shown.partition("': int8")[2]
    values = first.splitlines()[1].strip("[]").split()
    assert [*map(float, values[:2])] == pytest.approx(corner, abs=0.15)


def test_the_curve_leads_from_the_fastest_program_to_the_most_accurate():
    net = Network((1, 96))
    model, x = net.model(net.dense(net.input, 24)), np.random.default_rng(0).normal(size=(200, 96))
    chip = api.load_chip("pcm-64", {"mesh": [2, 2], "matrix.device.programming_sigma": 0.1})
    program = api.compile(model, chip, calib=x, max_error="inf")
    charts = measure_accuracy(program, x, model, None, 1, 0, None).charts
    (curve,) = (chart for chart in charts if chart.title == "Accuracy against energy")
    (fastest, *_, best), (own,) = (series.points for series in curve.series)
    assert own.x == pytest.approx(program.profile().energy_uj)
    assert fastest.x == pytest.approx(own.x, rel=0.1)
    assert fastest.y == pytest.approx(own.y, abs=0.05) and own.y < 0.9 < best.y


def test_a_curve_needs_an_analog_chip(bitline):
    line = "report npu-edge.blp --data data.npz --model m.onnx --curve -o r.html"
    assert "for an analog chip" in bitline(line, status=2).err


def test_an_axis_of_accuracy_ends_at_all():
    assert [linear("", low, 1).ticks[-1] for low in (0.5, 0.93, 0.9999, 1)] == pytest.approx(
        [1] * 4
    )


def test_a_trace_covers_the_inference_and_its_slices_do_not_overlap(bitline, programs):
    cycles = bitline("profile rram-mesh.blp --trace t.json --json").json["cycles"]
    tracks = defaultdict(list)
    for own in json.loads(Path("t.json").read_text())["traceEvents"]:
        if own["ph"] == "X":
            tracks[own["tid"]].append((own["args"]["start_cycle"], own["args"]["cycles"]))
    assert sum(map(len, tracks.values())) == len(programs["rram-mesh"]._chip.events.step)
    assert all(a + length <= b for own in tracks.values() for (a, length), (b, _) in pairwise(own))
    assert 0.9 * cycles < max(sum(own[-1]) for own in tracks.values()) <= cycles


def test_joined_spans_keep_every_instruction(programs):
    chip = programs["rram-mesh"]._chip
    count = len(chip.events.step)
    joined = spans(chip, chip.events.queue, count // 2)
    assert len(joined.row) == count // 2 and joined.events.sum() == count
    assert busy_cycles(np.array([0, 2, 9, 3]), np.array([5, 4, 10, 7])) == 8


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_memory_over_time_stays_within_the_peak(programs, chip):
    peaks = programs[chip].profile().peak_bytes
    for scope, sizes in memory_over_time(programs[chip]._chip, 1000).items():
        assert peaks[scope] / 3 <= sizes.max() <= peaks[scope]
        assert scope == "global" or sizes.min() < sizes.max()


def test_the_roofline_counts_the_products_of_the_model():
    for chip in "npu-edge", "sram-cim":
        net, y = chain((1, 4, 8, 8), layers=2, channels=6)
        program = api.compile(net.model(y), chip, disable=["multi-point"])
        assert program._chip.trace.macs.sum() == program.profile().macs


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_the_layers_share_out_the_assembly_and_each_keeps_its_loops(bitline, programs, chip):
    def work(lines):
        return [x for x in lines if x.startswith(" ") and x.split()[0] not in ("LOOP", "END", "#")]

    whole = bitline(f"inspect {chip}.blp --stage asm").out.splitlines()
    program, seen = programs[chip], []
    for tag in program._chip.timing.layers:
        name = program._debug.info.layer_names[tag]
        lines = bitline(f"inspect {chip}.blp --stage asm --layer {name}").out.splitlines()
        assert lines[0].startswith("QUEUE") and set(lines) <= set(whole)
        executed, counts = 0, []
        for line in lines:
            if line.strip().startswith("LOOP"):
                counts.append(int(line.partition("count=")[2].partition(",")[0]))
            elif line.strip().startswith("END"):
                counts.pop()
            elif work([line]):
                executed += prod(counts)
        assert not counts and executed == np.count_nonzero(layer_tags(program._chip) == tag)
        seen += work(lines)
    assert sorted(seen) == sorted(work(whole))
    assert bitline(f"inspect {chip}.blp --layer {name}").out.splitlines() == lines


def test_two_programs_are_compared_on_the_same_samples(bitline):
    line = "report npu-edge.blp rram-mesh.blp --data data.npz --trials 2 -o r.html"
    rows = {row.split()[0]: row.split()[1:] for row in bitline(line).out.splitlines()}
    for column, chip in enumerate(["npu-edge", "rram-mesh"]):
        top1 = bitline(f"evaluate {chip}.blp --data data.npz --trials 2 --json").json["top1"]
        cycles = bitline(f"profile {chip}.blp --json").json["cycles"]
        assert (rows["top-1"][column], rows["cycles"][column]) == (f"{top1:.1%}", f"{cycles:,}")


@pytest.mark.parametrize("unit", ["top1", "mse", "snr"])
def test_the_ticks_of_close_scores_have_distinct_labels(unit):
    axis = of_scores("", 0.99901, 0.99905, measure_named(unit).text)
    assert len({*map(axis.label, axis.ticks)}) == len(axis.ticks) > 2


def test_pygments_knows_all_of_the_assembly(bitline, hostile):
    text = bitline("inspect named.blp --stage asm").out
    tokens = list(get_lexer_by_name("bitline").get_tokens(text))
    assert (Keyword, "MATMUL") in tokens and Error not in {kind for kind, _ in tokens}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report npu-edge.blp -o r.html --model m.onnx", "needs --data"),
        ("report npu-edge.blp -o npu-edge.blp", "is an input"),
        ("report npu-edge.blp rram-mesh.blp -o rram-mesh.blp", "is an input"),
        ("report npu-edge.blp npu-edge.blp npu-edge.blp -o r.html", "or two to compare"),
        ("report npu-edge.blp rram-mesh.blp --data data.npz --curve -o r.html", "one program"),
        ("inspect npu-edge.blp --stage asm --layer conv9", "did you mean 'conv"),
        ("inspect npu-edge.blp --stage plan --layer conv0", "--stage asm"),
        ("profile npu-edge.blp --csv a --trace a", "two outputs"),
        ("run npu-edge.blp --input data.npz -o y.npz --monitor data.npz", "is an input"),
        ("compile m.onnx --chip rram-mesh --cores 0,0,1 -o x.blp", "X0,Y0,X1,Y1"),
    ],
)
def test_a_slip_is_explained(bitline, line, message):
    assert message in bitline(line, 2).err


def test_a_chip_beyond_the_verilog_core_is_not_advised_for_its_ideal_costs(cnn):
    model, x = cnn
    program = api.compile(model, api.load_chip("npu-micro", {"vector.lanes": 128}), calib=x)
    advice = limits(program._chip, program.profile(), analog_cost="", is_planned=False)
    assert "--set vector.lanes=256" not in [limit.flag for limit in advice]
