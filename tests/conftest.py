import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
from networks import small_cnn

import bitline
from bitline.compiler.graph.custom import KERNELS

WORKLOADS = Path(__file__).resolve().parents[2] / "shared" / "workloads"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as long all but every so many cases of a test that is marked `long_cases`."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("long_cases"):
            if seen[item.function] % mark.kwargs["keep_every"]:
                item.add_marker(pytest.mark.long)
            seen[item.function] += 1


@pytest.fixture(scope="session")
def unavailable():
    """Skips a test that lacks something on a user's machine, and fails it in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def workloads(unavailable):
    """The folder of real models and labelled samples that lies beside the repository."""
    if not WORKLOADS.is_dir():
        unavailable("needs ../shared/workloads")
    return WORKLOADS


@pytest.fixture(scope="session")
def cnn():
    """A small model and samples for it."""
    return small_cnn()


@pytest.fixture(scope="session")
def programs(cnn):
    """That model, compiled for each kind of chip."""
    model, x = cnn
    return {chip: bitline.compile(model, chip, calib=x) for chip in ("npu-edge", "rram-mesh")}


@pytest.fixture(autouse=True)
def _no_kernels_stay_registered():
    yield
    KERNELS.clear()


@pytest.fixture
def browser(unavailable):
    if not shutil.which("chromium"):
        unavailable("needs chromium")
    from browsers import chromium

    with chromium() as opened:
        yield opened
