"""A layer's run that starts from the ideal run's memory gives what a whole run does."""

from dataclasses import replace

import numpy as np
import pytest
from networks import Network

import bitline
from bitline.explore import explain
from bitline.runtime.session import run
from bitline.runtime.solos import run_solos
from bitline.sim.analog import Conditions
from bitline.sim.values.batch import Batch

NOISY = {"matrix.device.read_sigma": 0.1, "matrix.device.programming_sigma": 0.1}


def compiled(preset):
    """A residual network with an operator on the host in its middle, and its samples."""
    net = Network((1, 3, 8, 8))
    first = net.conv(net.input, 8)
    on_host = net.op("Det", [net.conv(first, 8)], (1, 8))
    spread = net.op("Unsqueeze", [on_host, net.constant(np.int64([2, 3]))], (1, 8, 1, 1))
    joined = net.op("Add", [net.conv(first, 8), net.op("Tanh", [spread], spread[1])], first[1])
    model, x = net.model(net.dense(net.conv(joined, 4, strides=(2, 2)), 5)), net.samples(40)
    chip = bitline.load_chip(preset, NOISY)
    return bitline.compile(model, chip, calib=x[:8], max_error="inf", disable=["digital"]), x


@pytest.fixture(scope="module", params=["pcm-64", "rram-mesh"])
def noisy(request):
    return compiled(request.param)


def test_each_layer_gives_the_outputs_of_its_whole_run_in_fewer_events(noisy, monkeypatch):
    program, x = noisy
    assert program._binary.host_models
    chip, inputs, tags = (
        program._chip,
        program._samples(x)[0].values,
        explain._tags(program._binary),
    )
    conditions, executed, execute = Conditions(seed=3), [], Batch.run
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "run", lambda b, e: executed.append(len(e) * b.lanes) or execute(b, e))
        found = run_solos(chip, inputs, len(x), chip.analog(conditions), tags, first=5)
    assert sum(executed) < 0.8 * len(tags) * len(x) * len(chip.events.step)
    for tag in tags:
        alone = replace(conditions, layers=frozenset([tag]))
        np.testing.assert_equal(found[tag], run(chip, inputs, len(x), conditions=alone, first=5))
    assert len({own.tobytes() for outputs in found.values() for own in outputs.values()}) == 5


def test_an_explanation_is_the_same_in_groups_of_layers(noisy, monkeypatch):
    program, x = noisy
    data = {"x": x[:6], "y": np.arange(6) % 5}
    whole = program.evaluate(data, explain=True, trials=2)
    assert whole.scores == program.evaluate(data, trials=2).scores
    monkeypatch.setattr(explain, "_HELD_BYTES", 2 * 6 * 5 * 4)
    assert program.evaluate(data, explain=True, trials=2) == whole


def test_linear_arrays_give_in_one_read_what_they_do_bit_by_bit():
    net = Network((1, 200))
    model, x = net.model(net.dense(net.input, 40)), net.samples(16)
    keys = NOISY | {"matrix.device.read_sigma": 0}
    options = {"calib": x, "max_error": "inf", "disable": ["digital"]}
    program = bitline.compile(model, bitline.load_chip("rram-mesh", keys), **options)
    samples = program._samples(x)[0]
    # To ask for read noise, of which this chip has none, keeps the steps apart.
    in_one, in_steps, ideal = (
        next(iter(program._run(samples, Conditions(sources=frozenset(sources)), 1).values()))
        for sources in (["programming"], ["programming", "read noise"], [])
    )
    assert np.linalg.norm(in_one - in_steps) < 0.02 * np.linalg.norm(in_steps - ideal)
