import numpy as np
import pytest
from protocols import Debugging, Editor

from bitline.hardware.isa.disassemble import disassemble


@pytest.fixture(scope="session")
def editor():
    client = Editor()
    yield client
    client.request("shutdown")
    client.notify("exit")
    assert client.close() == 0


@pytest.fixture
def debugging():
    client = Debugging()
    yield client
    client.request("disconnect")
    assert client.close() == 0


@pytest.fixture
def built(tmp_path, programs, cnn):
    """Saves the small CNN's programs and data, and gives the lines of each one's assembly."""
    np.savez(tmp_path / "data.npz", x=cnn[1])
    listings = {}
    for chip, program in programs.items():
        program.save(tmp_path / f"{chip}.blp")
        names = program._debug.info.layer_names
        listings[chip] = disassemble(program._binary.code, names).splitlines()
    return listings
