"""Programs are what the record says. After a change that should move them, run `make golden`."""

import json

import pytest
from golden_programs import FOLDER, PROGRAMS, RECORDS, record, texts


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_has_its_recorded_bytes_cycles_and_energy(name):
    assert record(name) == json.loads(RECORDS.read_text())[name]


def test_the_stages_of_a_convolution_print_as_recorded():
    for name, text in texts().items():
        assert text == (FOLDER / name).read_text(), name
