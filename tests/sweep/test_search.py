"""Ranges, limits, and the search with a budget."""

import csv
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypervolume import share_of_front

from bitline.errors import BitlineWarning
from bitline.sweep import run
from bitline.sweep.axes import axes_of
from bitline.sweep.limits import Limit
from bitline.sweep.results import PointResult
from bitline.sweep.search import next_round
from bitline.sweep.study import Search, read_study

HEAD = 'model = "m.onnx"\nchip = "chip.toml"\ncalib = "data.npz"\n'
SCORED = HEAD + 'data = "data.npz"\nlimit = 4\n'
SPACE = """
[grid]
matrix.adc.bits = {min = 3, max = 8}
matrix.adc.count = {min = 2, max = 16, scale = "pow2"}
matrix.arrays = [1, 12, 16]
matrix.cell_bits = [2, 4, 99]
clock_mhz = {min = 100, max = 1000, scale = "log"}
"""


def rows(folder="out"):
    return list(csv.DictReader(Path(folder, "results.csv").read_text("utf-8").splitlines()))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("matrix.adc.bits = {min = 4, max = 7}", [4, 5, 6, 7]),
        ("matrix.adc.count = {min = 4, max = 13, step = 4}", [4, 8, 12]),
        ('matrix.rows = {min = 48, max = 256, scale = "pow2"}', [64, 128, 256]),
        ('matrix.rows = {min = 10, max = 1000, count = 3, scale = "log"}', [10, 100, 1000]),
        ("effort = {min = 1, max = 2, count = 9}", [1, 2]),
        ("matrix.adc.noise = {min = 0, max = 0.3, step = 0.1}", [0, 0.1, 0.2, 0.3]),
        ("matrix.adc.noise = {min = 0, max = 1, count = 3}", [0, 0.5, 1]),
        ('max-error = {min = 0.01, max = 1, count = 3, scale = "log"}', [0.01, 0.1, 1]),
        ('age = {min = "1min", max = "100min", count = 3, scale = "log"}', [60, 600, 6000]),
        ('age = {min = "1h", max = "2h", step = "30min"}', [3600, 5400, 7200]),
        ("celsius = {min = 0, max = 85, count = 3}", [0, 42.5, 85]),
        ('memory.shared.size = {min = "0.5 MiB", max = "1 MiB", scale = "pow2"}', [2**19, 2**20]),
    ],
)
def test_a_range_gives_its_values(tmp_path, line, values):
    (tmp_path / "s.toml").write_text(f'model = "m.onnx"\nchip = "rram-mesh"\n[grid]\n{line}\n')
    study = read_study(tmp_path / "s.toml")
    assert [*study.grid.values()] == [values] and all(point.request for point in study.points)


def test_only_points_within_the_limits_are_on_the_front(sweep, inline):
    grid = "[grid]\nmatrix.adc.count = [1, 4, 16]\n"
    assert len(sweep(HEAD + grid)["front"]) == 3
    small, middle, _ = rows()
    limits = f"max_area_mm2 = {middle['area_mm2']}\nmax-latency-us = {middle['latency_us']}\n"
    said = sweep(HEAD + grid + "[limits]\n" + limits)
    assert (said["ran"], said["within_limits"]) == (0, 1)
    assert [best["point"] for best in said["front"]] == [{"matrix.adc.count": 4}]
    assert [(row["within_limits"], row["pareto"], row["reason"][:15]) for row in rows()] == [
        ("false", "false", "breaks max_late"),
        ("true", "true", ""),
        ("false", "false", "breaks max_area"),
    ]
    said = sweep(HEAD + grid + f"[limits]\nmax_area_mm2 = {float(small['area_mm2']) / 2}\n")
    assert said["front"] == [] and "0 of them keep" in Path("out/results.html").read_text("utf-8")


@pytest.mark.long
def test_a_search_is_the_same_with_any_workers_budget_or_interruption(
    sweep, inline, monkeypatch, tmp_path
):
    def study(budget, seed=1):
        return SCORED + SPACE + f"[search]\nbudget = {budget}\nseed = {seed}\n"

    def points(folder):
        return [list(row.values())[:8] for row in rows(folder)]

    assert sweep(study(14))["ran"] == 14
    first, run_point = points("out"), inline.run

    def run_three_points(item):
        if len(inline.ran) == 17:
            raise KeyboardInterrupt
        return run_point(item)

    inline.run = run_three_points
    sweep(study(19), status=130)
    inline.run = run_point
    said = sweep(None)
    assert (said["reused"], said["ran"], said["grid_points"]) == (17, 2, 6 * 4 * 3 * 3 * 101)
    assert points("out")[:14] == first and len(set(inline.ran)) == len(inline.ran) == 19
    assert {row["status"] for row in rows()} == {"ok", "does not fit"}
    sweep(study(2, seed=2), output="other")
    assert points("other") != first[:2]

    monkeypatch.undo()  # which brings Dask back, and leaves the folder
    monkeypatch.chdir(tmp_path)
    sweep(study(19), "--workers", "2", output="dask")
    assert rows("dask") == rows()


def test_repeats_and_invalid_or_too_large_chips_cost_no_budget(sweep, inline):
    grid = """
        [grid]
        memory.shared.size = ["64 KiB", 65536, "128 KiB", "1 GiB"]
        matrix.cell_bits = [2, 99]
        [limits]
        max_area_mm2 = 50
        [search]
        budget = 5
    """
    assert sweep(HEAD + grid)["statuses"] == {"ok": 2} and len(inline.ran) == 2


def test_a_search_tells_of_a_misspelt_value(sweep, inline):
    Path("in/study.toml").write_text(
        HEAD + '[grid]\nmatrix.adc.kind = ["sar", "Flash"]\n[search]\nbudget = 1\n'
    )
    with pytest.warns(BitlineWarning, match="passed over 1 invalid points, such as: .*'Flash'"):
        run.sweep(read_study(Path("in/study.toml")), Path("out"), None, None)


def searched(figures_of, lengths, budget, limits=()):
    """Search a made-up space, in which each key counts from 0."""
    axes = axes_of({str(key): range(length) for key, length in enumerate(lengths)})
    history, seen = {}, set()

    def admit(place):
        return place not in seen and not seen.add(place)

    while len(history) < budget:
        for place in next_round(axes, Search(budget=budget), limits, history, admit):
            history[place] = figures_of(*place)
    return list(history.values())


def made_up(bits, rows, converters, waste):
    if rows + converters < 2:
        return PointResult("does not fit")
    figures = {
        "latency_us": (1 + bits) * (1 + 8 / 2**converters) * (1 + (waste - 2) ** 2) / (1 + rows),
        "energy_uj": (4 + 2**bits) * (1 + (rows - 3) ** 2) * (1 + abs(waste - 2)),
        "area_mm2": 2**rows + 2**converters * (1 + bits),
        "top1": 0.1 + 0.85 / (1 + np.exp(2 + rows - 2 * bits)),
    }
    return PointResult("ok", figures=figures)


def test_a_search_finds_the_front_that_chance_does_not():
    lengths = 6, 5, 4, 7
    grid = [made_up(*place) for place in product(*map(range, lengths))]

    def share(results):
        found, whole = ([x.figures for x in each if x.figures] for each in (results, grid))
        return share_of_front(found, whole, is_logarithmic=True, beyond_the_front=True)

    assert share(searched(made_up, lengths, 60)) >= 0.95
    assert share(np.random.default_rng(0).choice(grid, 60, replace=False)) < 0.9


def test_a_search_keeps_to_its_limits():
    limits = Limit("min_top1", 0.9), Limit("max_energy_uj", 80)  # which 5% of the points keep
    later = [x.figures for x in searched(made_up, (6, 5, 4, 7), 32, limits)[20:] if x.figures]
    assert sum(x["top1"] >= 0.9 and x["energy_uj"] <= 80 for x in later) >= 6


ONE = "[grid]\nmatrix.arrays = [16]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\nmatrix.rows = {min = 64}", "'matrix.rows' is wrong: it lacks `max`"),
        ("[grid]\nmatrix.rows = {from = 1, to = 2}", "a range has `min` and `max`"),
        ("[grid]\nmatrix.rows = {min = 9, max = 8}", "`min` is above `max`"),
        ("[grid]\nmatrix.rows = {min = 1, max = 8, stpe = 2}", "did you mean 'step'"),
        ("[grid]\nmatrix.rows = {min = 1, max = 8, step = 0}", "must be above 0"),
        ("[grid]\nmatrix.rows = {min = 1, max = inf}", "a finite number"),
        ("[grid]\nmatrix.rows = {min = 1, max = 1000000000}", "a larger `step`"),
        ('[grid]\nmatrix.rows = {min = 5, max = 7, scale = "pow2"}', "no power of two"),
        ('[grid]\nmatrix.rows = {min = 0, max = 7, scale = "log"}', "must be above 0"),
        ("[grid]\nclock_mhz = {min = 100, max = 200}", "needs its `step` or `count`"),
        ("[grid]\nmesh = {min = 1, max = 2}", "a list of lists"),
        ('[grid]\nage = {min = "1h", max = "1 KiB", count = 3}', "'1 KiB' is no time"),
        ("[grid]\nmatrix.rows = [{min = 8, max = 9}]", "without brackets"),
        (ONE + "[set]\nmatrix.rows = {min = 8, max = 9}", "put it under [grid]"),
        (f"[grid]\nmatrix.rows = [{10**400}]\n[search]\nbudget = 9", "can be run: chip: matrix"),
        (ONE + f"[limits]\nmax_area_mm2 = {10**400}", "takes a number"),
        ("search = 60\n" + ONE, "write [search]"),
        ("budget = 9\n" + ONE, "under [search]"),
        (ONE + "budget = 9", "put `budget` under [search]"),
        (ONE + "[limits]\nbudget = 9", "put `budget` under [search]"),
        (ONE + "max-area-mm2 = 9", "put `max-area-mm2` under [limits]"),
        (ONE + "[set]\nmin_top1 = 0.9", "put `min_top1` under [limits]"),
        (ONE + "[search]\nbudget = 9\nmin_top1 = 0.9", "put `min_top1` under [limits]"),
        (ONE + "[search]\nbudget = 9\ntrials = 3", "put `trials` above the first table"),
        (ONE + "[limit]\nmax_area_mm2 = 3", "is called [limits]"),
        (ONE + "[search]\n", "it lacks `budget`"),
        (ONE + "[search]\nbudget = 0", "budget = 0: should be greater"),
        (ONE + "[limits]\narea_mm2 = 3", "did you mean 'max_area_mm2'"),
        (ONE + '[limits]\nmax_area_mm2 = "3"', "takes a number"),
        (ONE + "[limits]\nmin_top1 = 85", "a fraction"),
        (ONE + "[limits]\nmin_top1 = 0.85", "needs `data`"),
        ('data = "data.npz"\n' + ONE + "[limits]\nmax_perplexity = 9", "give no perplexity"),
        ('data = "chip.toml"\n' + SPACE + "[search]\nbudget = 20", "no .npy or .npz file"),
        (ONE + "[limits]\nmax_area_mm2 = 1e-6\n[search]\nbudget = 9", "breaks max_area_mm2"),
        ("[grid]\nmatrix.cell_bits = [98, 99]\n[search]\nbudget = 9", "can be run: chip: matrix"),
    ],
)
def test_a_wrong_range_limit_or_search_is_explained(sweep, inline, text, message):
    assert message in re.sub(r"\s+", " ", sweep(HEAD + text, status=2))
    assert not Path("out/results.csv").exists()
