import shutil

import pytest
from decoders import Decoder, decoder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {name: decoder(tmp_path_factory.mktemp(name), name) for name in ("gpt2", "llama")}


@pytest.fixture(params=["gpt2", "llama"])
def model(request, models):
    return models[request.param]


@pytest.fixture
def copy(models, tmp_path):
    """Of GPT-2, to spoil."""
    return Decoder(shutil.copytree(models["gpt2"].folder, tmp_path / "copy"), models["gpt2"].module)
