import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from bitline.cli.main import main


@dataclass
class Result:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder whose name has a space."""
    (tmp_path / "my ops").mkdir()
    monkeypatch.chdir(tmp_path / "my ops")

    def run(*words, status=0):
        with pytest.raises(SystemExit) as exit:
            main([*map(str, words)])
        result = Result(*capsys.readouterr())
        assert exit.value.code == status, result
        return result

    return run


@pytest.fixture
def cc(unavailable):
    if not shutil.which("cc") or not shutil.which("c++"):
        unavailable("needs a C and a C++ compiler")


@pytest.fixture
def describe(cli):
    """Writes op.json and the data of its arrays, and gives the flags that name it."""

    def write(op_type, inputs, outputs, **attrs):
        def entries(role, arrays):
            for n, x in enumerate(arrays):
                x.tofile(file := f"{role}{n}.bin")
                yield {
                    "name": f"{role}{n}",
                    "dtype": x.dtype.name,
                    "shape": x.shape,
                    "data_file": file,
                }

        own = [{"name": name, "dtype": "float", "value": x} for name, x in attrs.items()]
        operands = {"inputs": [*entries("x", inputs)], "outputs": [*entries("y", outputs)]}
        Path("op.json").write_text(json.dumps({"op_type": op_type, **operands, "attrs": own}))
        return "-j", "op.json", "--chip-version", "npu-multi", "--json"

    return write
