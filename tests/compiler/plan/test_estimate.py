"""The estimate of a Plan, beside what the virtual chip measures."""

import pytest
from networks import chain, inverted_residuals

import bitline
from bitline.plugins import estimate


def assert_close(network, chip, options):
    net, output = network
    program = bitline.compile(net.model(output), chip, calib=net.samples(3), **options)
    figures = estimate(program)
    measured = program.profile()
    assert figures.cycles == pytest.approx(measured.cycles, rel=0.1)
    assert figures.energy_pj == pytest.approx(1e6 * measured.energy_uj, rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("chip", "options"),
    [
        ("npu-edge", {}),
        ("npu-edge", {"goal": "memory"}),
        ("npu-micro", {}),
        ("rram-mesh", {}),
        ("rram-mesh", {"strategy": "puma"}),
        ("pcm-64", {}),
    ],
)
def test_the_estimate_of_mobile_blocks_is_within_a_tenth(chip, options):
    assert_close(inverted_residuals(side=20, blocks=2), chip, options)


@pytest.mark.long
@pytest.mark.parametrize("goal", ["latency", "throughput", "energy"])
@pytest.mark.parametrize("chip", ["npu-multi", "pcm-64"])
def test_the_estimate_of_convolutions_on_many_cores_is_within_a_tenth(chip, goal):
    assert_close(chain((1, 32, 28, 28), 4, 64), chip, {"goal": goal})
