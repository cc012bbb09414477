import pytest


@pytest.fixture(params=[True, False], ids=["floats", "integers"])
def floats(request):
    """Whether the chip's vector unit has floats."""
    return request.param
