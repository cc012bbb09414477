"""The tutorial's searches take minutes, so only the costs in its tables are checked here."""

import re
import shutil
from pathlib import Path

import pytest

import bitline
from bitline.sweep.study import read_study, value_text

PAGE = (Path(__file__).parents[2] / "docs/choosing.md").read_text("utf-8")
STUDIES = re.findall(r"^```toml\n(.*?)^```", PAGE, re.S | re.M)
TABLES = re.findall(r"^matrix\.adc.* top-1\n((?:.+\n)+)", PAGE, re.M)


@pytest.mark.long
@pytest.mark.parametrize("step", range(2))
def test_the_tutorial_shows_what_its_designs_cost(step, workloads, tmp_path):
    model = tmp_path / "kws_ref_model.tflite"
    shutil.copy(workloads / "models/mlperf_tiny/dscnn_kws_int8.tflite", model)
    (tmp_path / "study.toml").write_text(STUDIES[step])
    study = read_study(tmp_path / "study.toml")
    for row in TABLES[step].splitlines():
        words = iter(row.split())
        values = {
            key: {value_text(value): value for value in listed}[next(words)]
            for key, listed in study.grid.items()
        }
        chip = study.point_at(values).request.chip
        calib = workloads / "data/kws/calib.npz"
        profile = bitline.compile(model, chip, calib=calib, max_error="inf").profile()
        for figure in "latency_us", "energy_uj", "area_mm2":
            assert profile[figure] == pytest.approx(float(next(words)), rel=1e-3), row
