import shutil

import pytest
from core_programs import SMALL

import bitline


@pytest.fixture(scope="session")
def verilator(unavailable):
    if not shutil.which("verilator"):
        unavailable("needs verilator")


@pytest.fixture(scope="session")
def small_chip(verilator):
    return bitline.load_chip("npu-micro", SMALL)
