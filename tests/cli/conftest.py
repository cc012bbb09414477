import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from bitline.cli.main import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def bitline(capsys, tmp_path, monkeypatch, cnn, programs):
    """Runs a command line in a folder with m.onnx, data.npz, npu-edge.blp and rram-mesh.blp."""
    monkeypatch.chdir(tmp_path)
    onnx.save(cnn[0], "m.onnx")
    (scores,) = programs["npu-edge"].run(cnn[1]).values()
    labels = scores.argmax(axis=1)
    labels[-2:] = (labels[-2:] + 1) % 5
    np.savez("data.npz", x=cnn[1], y=labels)
    for chip, program in programs.items():
        program.save(f"{chip}.blp")

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split(" "))
        result = Result(exit.value.code, *capsys.readouterr())
        assert result.status == status, result
        return result

    return run
