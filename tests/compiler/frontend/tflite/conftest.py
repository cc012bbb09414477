import pytest

from bitline.compiler.frontend.tflite import read_tflite
from bitline.compiler.passes import simplify


@pytest.fixture
def read(tmp_path):
    def read(content, shapes=None, samples=None):
        (path := tmp_path / "model.tflite").write_bytes(content)
        return simplify(read_tflite(path, shapes or {}, samples))

    return read
