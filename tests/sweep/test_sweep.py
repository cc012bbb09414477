import csv
import json
import pickle
import shutil
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from clusters import cluster, process, until
from networks import chain

import bitline
from bitline._base import version
from bitline.compiler.driver import network
from bitline.sweep import inputs, run, work
from bitline.sweep.results import PointResult, read_result
from bitline.sweep.study import read_study

STORED = Path(__file__).with_name("stored")
HEAD = 'model = "m.onnx"\nchip = "chip.toml"\ncalib = "data.npz"\ndata = "data.npz"\ntrials = 2\n'
GRID = '[grid]\n"matrix.adc.bits" = [3, 8]\nmatrix.arrays = [1, 16]\n'


@pytest.fixture
def other_code(tmp_path):
    """Within it, Bitline's source is a copy that differs by one line."""

    @contextmanager
    def installed():
        unused = shutil.ignore_patterns("__pycache__")
        copy = shutil.copytree(version._PACKAGE, tmp_path / "bitline", ignore=unused)
        assert version.source_digest(copy) == version.source_digest(version._PACKAGE)
        with open(copy / "hardware/cost/vector.py", "a") as file:
            file.write("CYCLES = 2\n")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(version, "_PACKAGE", copy)
            version.exact_version.cache_clear()
            try:
                yield
            finally:
                version.exact_version.cache_clear()

    return installed


def rows(folder="out"):
    return list(csv.DictReader(Path(folder, "results.csv").read_text("utf-8").splitlines()))


@pytest.mark.long
def test_each_row_is_what_compile_and_evaluate_give(sweep, inline, cnn, monkeypatch):
    calibrations, quantize = [], network.quantize
    with monkeypatch.context() as patch:
        patch.setattr(
            network, "quantize", lambda *a, **k: calibrations.append(1) or quantize(*a, **k)
        )
        said = sweep(HEAD + GRID + 'goal = ["latency", "accuracy"]\n')
    assert said["statuses"] == {"does not fit": 4, "ok": 4} and len(calibrations) == 1
    for row in rows():
        keys = {key: int(row[key]) for key in ("matrix.adc.bits", "matrix.arrays")}
        chip = bitline.load_chip("in/chip.toml", keys)
        if row["status"] != "ok":
            assert "the chip has 1 array" in row["reason"] and row["latency_us"] == ""
            continue
        program = bitline.compile(cnn[0], chip, calib=cnn[1], goal=row["goal"])
        runs = (next(iter(program.run(cnn[1], seed=seed).values())) for seed in range(2))
        top1 = np.mean([y.argmax(axis=1) == np.arange(len(y)) % 5 for y in runs])
        figures = [program.profile()[key] for key in ("latency_us", "energy_uj", "area_mm2")]
        assert [float(row[key]) for key in ("latency_us", "energy_uj", "area_mm2")] == figures
        assert float(row["top1"]) == pytest.approx(top1)


def test_a_study_varies_the_age_of_the_trim(sweep, inline, cnn):
    np.save("in/x.npy", cnn[1])
    sweep("""
        model = "m.onnx"
        chip = "chip.toml"
        calib = "x.npy"
        data = "x.npy"
        metric = "mse"
        max_error = inf
        age = "1h"
        set.matrix.device = {model = "generic", drift_exponent = 0.2}
        grid.trim_age = {min = "0s", max = "1h", count = 2}
    """)
    stale, fresh = (float(row["mse"]) for row in rows())
    assert stale > 10 * fresh


def test_a_rerun_does_only_what_is_missing_or_changed(sweep, inline, cnn):
    def ran(text=None):
        return sweep(text)["ran"]

    grid = "[grid]\nmatrix.arrays = [16]\n"
    assert (ran(HEAD + grid), ran(), ran(HEAD + grid.replace("16", "16, 8"))) == (1, 0, 1)
    assert ran("\ufeff" + (HEAD + grid).replace("\n", "\r\n")) == 0 and len(rows()) == 1
    for file in Path("out/points").iterdir():
        file.write_bytes(file.read_bytes()[:40])
    assert ran() == 1
    Path("in/chip.toml").write_text(
        'extends = "rram-mesh" # a comment\nmatrix.rows = 64\nmesh = [1, 1]\n'
    )
    assert ran() == 0
    Path("in/chip.toml").write_text('extends = "rram-mesh"\nmesh = [1, 2]\n')
    assert ran() == 1
    np.savez("in/data.npz", x=cnn[1], y=np.zeros(len(cnn[1])))
    assert ran() == 1
    model = onnx.load("in/m.onnx")
    onnx.save(model, "in/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert (ran(), ran()) == (1, 0)
    Path("in/w.bin").write_bytes(bytes(4) + Path("in/w.bin").read_bytes()[4:])
    assert ran() == 1


def test_a_point_is_known_by_the_figures_that_the_laws_give_it(sweep, inline):
    def energy(keys):
        said = sweep(HEAD + f"max_error = inf\n[set]\n{keys}\n[grid]\nmatrix.adc.bits = [4]\n")
        return said["ran"], said["front"][0]["energy_uj"]

    _, derived = energy("")
    chip = bitline.load_chip("in/chip.toml", {"matrix.adc.bits": 4})
    assert energy(f"matrix.adc.cycles = {chip.matrix.adc.cycles}") == (0, derived)
    # The preset's conversion time is that of 8 bits, and counts once the study states it.
    for keys in "matrix.adc.cycles = 20", "technology.node_nm = 65", "technology.volts = 1.3":
        ran, other = energy(keys)
        assert ran == 1 and other > derived
    # A figure that is given has no range, so its row differs even where its value is the law's.
    assert energy(f"matrix.adc.pj = {chip.matrix.adc.pj}") == (1, derived)
    assert energy("") == (0, derived)


@pytest.mark.long
def test_workers_that_share_no_disk_give_the_local_rows_though_one_is_killed(sweep):
    text = HEAD + GRID.replace("[3, 8]", "[3, 4, 5, 6, 7, 8]").replace("[1, 16]", "[8, 16]")
    assert sweep(text, "--workers", "1", output="local")["statuses"] == {"ok": 12}

    def saved(folder):
        return {own.name: own.stat().st_mtime_ns for own in Path(folder, "points").glob("*.json")}

    with cluster(2) as (address, processes):
        words = "bitline", "sweep", "in/study.toml", "--scheduler", address, "-o"
        with process(*words, "survivor") as child:
            until(lambda: saved("survivor"))
            processes[0].kill()
            assert len(saved("survivor")) < 12 and child.wait() == 0
        with process(*words, "killed"):
            until(lambda: len(saved("killed")) > 1)
        finished = saved("killed")
        assert 0 < len(finished) < 12
        assert all(row["latency_us"] and row["reason"] == "" for row in rows("killed"))
        said = sweep(None, "--scheduler", address, output="killed")
    assert (said["reused"], said["ran"]) == (len(finished), 12 - len(finished))
    assert finished.items() <= saved("killed").items()
    assert rows("survivor") == rows("killed") == rows("local")


def test_a_point_that_breaks_a_worker_is_tried_again(sweep, inline, monkeypatch):
    text = HEAD + "[grid]\nmatrix.arrays = [16]\n"
    with monkeypatch.context() as patch:
        patch.setattr(work, "run_point", lambda *_: PointResult("failed", "KilledWorker"))
        assert sweep(text, status=1)["statuses"] == {"failed": 1}
    assert sweep(text)["statuses"] == {"ok": 1}


def test_a_deep_model_can_be_sent(tmp_path):
    net, y = chain((1, 1, 2, 2), layers=400, channels=1)
    onnx.save(net.model(y), tmp_path / "m.onnx")
    (tmp_path / "s.toml").write_text('model = "m.onnx"\n[grid]\nchip = ["npu-edge"]\n')
    study = read_study(tmp_path / "s.toml")
    sent = pickle.loads(work.packed(inputs.shipment(study, study.points[0].request)))[1]
    assert len(sent.prepared.quantized.graph.nodes) > 800


def test_a_language_model_is_sent_with_its_weights(sweep, inline):
    from decoders import decoder, text

    decoder(Path("in/llama"), "llama")
    Path("in/text.txt").write_text(text(200))
    head = 'model = "llama"\nchip = "sram-cim"\ncalib = "text.txt"\ndata = "text.txt"\nlimit = 2\n'
    run_point = inline.run
    inline.run = lambda item: shutil.rmtree("in/llama", ignore_errors=True) or run_point(item)
    sweep(head + "context = 16\n[set]\nmesh = [2, 2]\n[grid]\nweight-bits = [8, 4]\n")
    eight, four = (float(row["perplexity"]) for row in rows())
    assert 1 < eight != four
    assert float(rows()[0]["perplexity_low"]) < eight < float(rows()[0]["perplexity_high"])


def test_a_language_model_has_its_speed_for_each_context_and_batch(sweep, inline):
    Path("in/tiny.json").write_text(
        '{"model_type": "gpt2", "n_layer": 1, "n_embd": 96, "vocab_size": 999}'
    )
    sweep(
        'model = "tiny.json"\nchip = "npu-edge"\ntiming_only = true\n'
        "[grid]\ncontext = [16, 512]\nbatch = [1, 4]\n"
    )
    short, batched, long, _ = (
        {
            key: float(row[key])
            for key in ("first_token_ms", "tokens_per_s", "energy_per_token_uj", "energy_uj")
        }
        for row in rows()
    )
    assert long["tokens_per_s"] < short["tokens_per_s"] < batched["tokens_per_s"] / 2
    assert batched["energy_per_token_uj"] == pytest.approx(batched["energy_uj"] / 4)
    assert long["first_token_ms"] > short["first_token_ms"] > 1e3 / short["tokens_per_s"]
    assert [row["pareto"] for row in rows()] == ["true", "true", "false", "false"]


def test_the_page_shows_the_front(sweep, inline, browser):
    from browsers import opened

    sweep(HEAD + GRID + 'name = ["<script>alert(1)</script>", "=1+1"]\n')
    page, troubles = opened(browser, Path("out/results.html").resolve())
    assert page.locator("#points tr.best").count() == sum(r["pareto"] == "true" for r in rows()) > 0
    assert page.locator("figure").count() == 7 and page.locator("#best b").count() == 4
    assert "<script>alert(1)</script>" in (table := page.inner_text("#points"))
    samples, facts = len(np.load("in/data.npz")["y"]), page.inner_text("#facts")
    spread = max(float(row["top1_std"] or 0) for row in rows())
    assert f"{samples} of data.npz" in facts and f"up to {spread:.1%}" in facts
    assert "does not fit: the model's" in table and troubles == []
    assert rows()[1]["name"] == "'=1+1"


def test_synthetic_ranges_are_scored_only_when_asked_for_and_the_page_says_so(sweep, inline):
    grid, without = "[grid]\nmatrix.arrays = [16]\n", HEAD.replace('calib = "data.npz"', "")
    assert 'calib = "random"' in sweep(without + grid, status=2)
    assert sweep(without.replace('data = "data.npz"', "") + grid)["statuses"] == {"ok": 1}
    assert sweep(without + 'calib = "random"\n' + grid)["ran"] == 1 and rows()[0]["top1"]
    assert "synthetic ranges" in Path("out/results.html").read_text("utf-8")
    assert sweep(without + grid, status=2)


def test_results_of_an_earlier_release_open_whole_and_are_kept_but_not_reused(sweep, inline):
    """These files are never made again: they stand for all that users have stored."""
    shutil.copytree(STORED, "in", dirs_exist_ok=True)
    old_points = sorted((STORED / "results/points").iterdir())
    for path in old_points:
        stored = json.loads(path.read_text())
        del stored["point"]
        assert stored.items() <= json.loads(json.dumps(asdict(read_result(path)))).items()
    outcome = run.sweep(read_study(Path("in/study.toml")), Path("in/results"), None, None)
    assert (outcome.ran, outcome.reused, outcome.other_versions) == (2, 0, ["0.1.0"])
    assert [row["status"] for row in rows("in/results")] == ["does not fit", "ok"]
    assert rows(STORED / "results")[0].keys() <= rows("in/results")[0].keys()
    for path in old_points:
        assert Path("in/results/points", path.name).read_bytes() == path.read_bytes()
    assert rows("in/results/earlier/1") == rows(STORED / "results")
    assert sweep(None, output="in/results")["reused"] == 2


def test_rows_of_other_code_with_the_same_version_number_are_not_reused(sweep, inline, other_code):
    text = HEAD + "[grid]\nmatrix.arrays = [16]\n"
    assert sweep(text)["ran"] == 1
    with other_code():
        assert (sweep(text)["ran"], sweep(text)["ran"]) == (1, 0)
    assert sweep(text)["ran"] == 0


def test_a_worker_with_other_code_refuses_its_point(other_code):
    release = version.exact_version()
    with other_code(), pytest.raises(RuntimeError, match="a worker has Bitline"):
        work.run_point(None, b"", release)


def files(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt(), 130), (bitline.BitlineError("gone"), 2)]
)
def test_an_interrupted_sweep_keeps_the_complete_table_and_page(sweep, inline, error, status):
    sweep(HEAD + "[grid]\nmatrix.arrays = [16, 12]\n")
    before, run_point = files(), inline.run

    def run_one_point(item):
        assert before.items() <= files().items()  # which is what a kill would leave
        if len(inline.ran) > 2:
            raise error
        return run_point(item)

    inline.run = run_one_point
    sweep(HEAD + "[grid]\nmatrix.arrays = [8, 9, 10]\n", status=status)
    assert before.items() <= files().items()
    assert files()["results.partial.csv"].count(b",ok,") == 1
    assert b"1 of 3 points" in files()["results.partial.html"]
    inline.run = run_point
    assert sweep(None)["reused"] == 1
    assert len(rows()) == 3 and files().keys() == before.keys()
    assert files("out/earlier/1") == before


def test_a_table_with_notes_is_kept_and_an_equal_one_is_not(sweep, inline):
    sweep(HEAD + "[grid]\nmatrix.arrays = [16]\n")
    sweep(None)
    assert not Path("out/earlier").exists()
    for number in 1, 2:
        Path("out/results.csv").write_text(f"note {number}")
        sweep(None)
    assert [files(f"out/earlier/{n}")["results.csv"] for n in (1, 2)] == [b"note 1", b"note 2"]


def test_results_do_not_go_into_a_folder_of_data(sweep):
    Path("in/images").mkdir()
    text = HEAD.replace('data = "data.npz"', 'data = "images"') + GRID
    assert "which the study reads" in sweep(text, output="in/images/out", status=2)
    assert not list(Path("in/images").iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD, "it lacks `grid`"),
        (HEAD + "[grid]\n", "has no keys"),
        (HEAD.replace("trials", "trails") + GRID, "did you mean 'trials'"),
        (HEAD.replace("2", '"two"') + GRID, 'trials = "two": should be a valid integer'),
        (HEAD + "mesh = [2, 2]\n" + GRID, "put it under [set] or [grid]"),
        (HEAD + '[grid]\n"adc.bits" = [4]', "did you mean 'matrix.adc.bits'"),
        (HEAD + "[grid]\nmatrix.rows = 64", "takes a list"),
        (HEAD + "[grid]\nmesh = [4, 4]", "a list of lists"),
        (HEAD + "[grid]\nmatrix.rows = [64, 64]", "a value twice"),
        (HEAD + '[grid]\nmodel = ["a", "b"]', "cannot vary"),
        (HEAD + '[grid]\ngoal = ["fast"]', "no point is valid: unknown goal 'fast'"),
        (
            HEAD + "[grid]\n" + "".join(f"{k} = {[*range(1, 200)]}\n" for k in ("seed", "chips")),
            "the limit is 20,000",
        ),
        (HEAD.replace("m.onnx", "n.onnx") + GRID, "n.onnx: there is no such file"),
        (HEAD.replace('data = "data.npz', 'data = "chip.toml') + GRID, "no .npy or .npz file"),
    ],
)
def test_a_wrong_study_is_explained_and_loses_nothing(sweep, text, message):
    Path("out").mkdir()
    Path("out/results.csv").write_text("kept")
    assert message in sweep(text, status=2)
    assert Path("out/results.csv").read_text() == "kept"
