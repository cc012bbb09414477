import json
import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import pytest

from bitline._base.version import exact_version
from bitline.cli.main import main
from bitline.sweep import cluster as workers
from bitline.sweep import work


class Inline:
    """Stands for Dask where a test is not about Dask. What it runs has been pickled."""

    def __init__(self, monkeypatch):
        self.ran = []
        monkeypatch.setattr(workers, "connected", lambda *_: nullcontext(self))
        monkeypatch.setattr(workers, "share", lambda _, blob: blob)
        monkeypatch.setattr(
            workers, "submit", lambda _, blob, jobs: {k: (x, blob) for k, x in jobs.items()}
        )
        monkeypatch.setattr(workers, "arrivals", lambda _, jobs: map(self.run, jobs.items()))

    def run(self, item):
        key, (job, blob) = pickle.loads(pickle.dumps(item))
        self.ran.append(key)
        return {key: work.run_point(job, blob, exact_version())}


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
        return err if status > 1 else json.loads(out)

    return run
