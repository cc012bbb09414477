import csv
import json
import pickle
import shutil
import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from clusters import cluster, process, until
from networks import chain

import bitline
from bitline.cli.main import main
from bitline.compiler import pipeline
from bitline.sweep import cluster as workers
from bitline.sweep import inputs, work
from bitline.sweep.results import Result, pareto_front
from bitline.sweep.study import read_study

STORED = Path(__file__).with_name("stored")
HEAD = 'model = "m.onnx"\nchip = "chip.toml"\ncalib = "data.npz"\ndata = "data.npz"\ntrials = 2\n'
GRID = '[grid]\n"matrix.adc.bits" = [3, 8]\nmatrix.arrays = [1, 16]\n'


class Inline:
    """Stands for Dask where a test is not about Dask. What it runs has been pickled."""

    def __init__(self, monkeypatch):
        self.ran = []
        monkeypatch.setattr(workers, "connected", lambda *_: nullcontext())
        monkeypatch.setattr(
            workers, "submit", lambda _, blob, jobs: {k: (x, blob) for k, x in jobs.items()}
        )
        monkeypatch.setattr(workers, "arrivals", lambda _, jobs: map(self.run, jobs.items()))

    def run(self, item):
        key, (job, blob) = pickle.loads(pickle.dumps(item))
        self.ran.append(key)
        return {key: work.run_point(job, blob, workers.version("bitline"))}


@pytest.fixture
def inline(monkeypatch):
    return Inline(monkeypatch)


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys, cnn):
    """Runs a study in the folder `in`, from the folder above that."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    onnx.save(cnn[0], "in/m.onnx")
    np.savez("in/data.npz", x=cnn[1], y=np.arange(len(cnn[1])) % 5)
    Path("in/chip.toml").write_text('extends = "rram-mesh"\nmesh = [1, 1]\nmatrix.rows = 64\n')

    def run(text, *flags, output="out", status=0):
        if text is not None:
            Path("in/study.toml").write_text(text, "utf-8")
        with pytest.raises(SystemExit) as exit:
            main(["sweep", "in/study.toml", "-o", output, "--json", *flags])
        out, err = capsys.readouterr()
        assert exit.value.code == status, err
        return err if status == 2 else json.loads(out)

    return run


def rows(folder="out"):
    return list(csv.DictReader(Path(folder, "results.csv").read_text("utf-8").splitlines()))


def test_each_row_is_what_compile_and_evaluate_give(sweep, inline, cnn, monkeypatch):
    calibrations, quantize = [], pipeline.quantize
    with monkeypatch.context() as patch:
        patch.setattr(
            pipeline, "quantize", lambda *a, **k: calibrations.append(1) or quantize(*a, **k)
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


def test_ctrl_c_is_for_the_sweep_and_not_for_its_workers():
    before = signal.getsignal(signal.SIGINT)
    with workers.connected(None, 1, 1) as client:
        assert [*client.run(signal.getsignal, signal.SIGINT).values()] == [signal.SIG_IGN]
        assert signal.getsignal(signal.SIGINT) == before


def test_a_point_that_breaks_a_worker_is_tried_again(sweep, inline, monkeypatch):
    text = HEAD + "[grid]\nmatrix.arrays = [16]\n"
    with monkeypatch.context() as patch:
        patch.setattr(work, "run_point", lambda *_: Result("failed", "KilledWorker"))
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
    run = inline.run
    inline.run = lambda item: shutil.rmtree("in/llama", ignore_errors=True) or run(item)
    sweep(head + "context = 16\n[set]\nmesh = [2, 2]\n[grid]\nweight-bits = [8, 4]\n")
    eight, four = (float(row["perplexity"]) for row in rows())
    assert 1 < eight != four


def test_the_page_shows_the_front(sweep, inline, browser):
    from browsers import opened

    sweep(HEAD + GRID + 'name = ["<script>alert(1)</script>", "=1+1"]\n')
    page, troubles = opened(browser, Path("out/results.html").resolve())
    assert page.locator("#points tr.best").count() == sum(r["pareto"] == "true" for r in rows()) > 0
    assert page.locator("figure").count() == 6 and page.locator("#best b").count() == 4
    assert "<script>alert(1)</script>" in (table := page.inner_text("#points"))
    assert "does not fit: the model's" in table and troubles == []
    assert rows()[1]["name"] == "'=1+1"


def test_the_page_says_why_its_rows_mean_less(sweep, inline):
    sweep(HEAD.replace('calib = "data.npz"', "") + "[grid]\nmatrix.arrays = [16]\n")
    assert "on synthetic ranges" in Path("out/results.html").read_text("utf-8")


def test_the_front_is_the_points_that_none_beats():
    costs = np.random.default_rng(0).integers(0, 5, (200, 4))
    keys = "latency_us", "energy_uj", "area_mm2", "top1"
    results = {
        n: Result("ok", figures=dict(zip(keys, x * (1, 1, 1, -1)))) for n, x in enumerate(costs)
    }
    results[0] = replace(results[0], status="failed")
    beaten = [((costs[1:] <= x).all(axis=1) & (costs[1:] < x).any(axis=1)).any() for x in costs]
    assert pareto_front(results) == {n for n in range(1, 200) if not beaten[n]}


def test_results_of_an_earlier_release_are_reused(sweep, inline):
    """These files are never made again: they stand for all that users have stored."""
    shutil.copytree(STORED, "in", dirs_exist_ok=True)
    said = sweep(None, output="in/results")
    assert (said["ran"], said["reused"]) == (0, 2)
    assert [row["status"] for row in rows("in/results")] == ["does not fit", "ok"]
    for old, new in zip(rows(STORED / "results"), rows("in/results")):
        assert old.items() <= new.items()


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
