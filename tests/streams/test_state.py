"""State that the user declares, or that a PyTorch module keeps."""

import signal
import threading

import numpy as np
import pytest
import torch
from checks import assert_binary_equals_graph
from networks import random_chip
from numpy.testing import assert_array_equal
from remembering import (
    assert_verified,
    cell,
    delay_line,
    error,
    frame_by_frame,
    normal,
    only,
    with_state,
)

import bitline
from bitline.compiler.graph.state import History
from bitline.errors import BitlineError, DoesNotFit
from bitline.runtime import open_device
from bitline.runtime.link import ProgramLink

FRAMES = normal(60, 1, 6)
NOISY = bitline.load_chip("rram-mesh", {"mesh": [3, 2], "matrix.device.read_sigma": 0.05})


@pytest.fixture(scope="module")
def program():
    return with_state(cell(), "npu-micro", FRAMES)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", ["npu-micro", "npu-multi", "rram-mesh", "flash-tiny", "sram-cim"])
@pytest.mark.parametrize("goal", ["latency", "throughput"])
def test_frames_follow_each_other(chip, goal):
    program = with_state(cell(), chip, FRAMES, goal=goal)
    assert [port.name for port in program._binary.inputs] == ["x"]
    assert error(only(program.run(FRAMES, ideal=True)), frame_by_frame(cell(), FRAMES)) < 0.04
    assert_binary_equals_graph(program, FRAMES, limit=7)


@pytest.mark.parametrize("chip", ["npu-micro", "npu-multi", "rram-mesh"])
@pytest.mark.parametrize(("hop", "taps"), [(1, 5), (2, 4), (3, 2), (1, 12)])
def test_a_history_is_a_ring(chip, hop, taps):
    model, frames = delay_line(hop, taps), normal(40, 1, 4, hop, 1)
    program = with_state(model, chip, frames)
    assert any(isinstance(node.op, History) for node in program._debug.graph.nodes)
    assert error(only(program.run(frames, ideal=True)), frame_by_frame(model, frames)) < 0.03
    assert_binary_equals_graph(program, frames)


@pytest.mark.parametrize("seed", range(12))
def test_state_on_a_random_chip(seed):
    model, frames = (cell(), FRAMES) if seed % 2 else (delay_line(2), normal(30, 1, 4, 2, 1))
    try:
        program = with_state(model, random_chip(seed), frames)
    except DoesNotFit:
        pytest.skip("this chip is too small")
    assert error(only(program.run(frames, ideal=True)), frame_by_frame(model, frames)) < 0.04
    assert_binary_equals_graph(program, frames, limit=9)


def test_verify_takes_frames(program):
    assert_verified(program, cell(), FRAMES)


def test_a_session_goes_on_where_it_stopped(program, tmp_path):
    program.save(tmp_path / "cell.blp")
    wanted = only(program.run(FRAMES[:9]))
    with bitline.load(tmp_path / "cell.blp").open() as session, program.open() as other:
        for _ in range(2):
            assert_array_equal([only(session.step(frame)) for frame in FRAMES[:4]], wanted[:4])
            other.step(FRAMES[20])
            other.reset()
            assert_array_equal(only(session.step(FRAMES[4:9])), wanted[4:])
            session.reset()
    assert_array_equal(only(program.run(FRAMES[:9])), wanted)
    with pytest.raises(BitlineError, match="closed"):
        session.step(FRAMES[0])


def test_read_noise_is_new_in_each_call_and_follows_the_seed(cnn):
    program = bitline.compile(cnn[0], NOISY, calib=cnn[1])

    def five_calls(seed):
        with program.open(seed=seed) as session:
            return [only(session.step(cnn[1][:1])).tobytes() for _ in range(5)]

    assert len(set(five_calls(1))) == 5
    assert five_calls(1) == five_calls(1) != five_calls(2)


def test_a_noisy_session_equals_a_run():
    program = with_state(cell(), NOISY, FRAMES)
    with program.open(seed=3) as session:
        steps = [only(session.step(frame)) for frame in FRAMES[:8]]
    assert_array_equal(steps, only(program.run(FRAMES[:8], seed=3)))


def test_a_device_keeps_state_until_it_is_reset(program):
    wanted = only(program.run(FRAMES[:8]))
    with open_device("npu-micro") as device:
        stream, loaded = device.stream(), device.load(program)
        for _ in range(2):
            halves = [stream.submit(loaded, x) for x in (FRAMES[:3], FRAMES[3:8])]
            assert_array_equal(np.concatenate([only(x.result()) for x in halves]), wanted)
            loaded.reset()


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ({"stat": "next"}, "no input 'stat'.*state"),
        ({"state": "nxt"}, "no output 'nxt'.*next"),
        ({"x": "next"}, r"'x' is float32\[1, 6\], and 'next' is float32\[1, 12\]"),
        ("state=next", "a dict such as"),
    ],
)
def test_a_wrong_tie_is_named(states, message):
    with pytest.raises(BitlineError, match=message):
        bitline.compile(cell(), "npu-micro", states=states)


class Smoother(torch.nn.Module):
    """This writes to one buffer, replaces another, and only reads a third."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense = torch.nn.Linear(12, 3)
        self.register_buffer("mean", torch.ones(1, 6))
        self.register_buffer("before", torch.zeros(1, 6))
        self.register_buffer("gain", torch.full((1, 6), 2.0))

    def forward(self, x):
        self.mean.mul_(0.8).add_(0.2 * x)
        y = self.dense(torch.cat([self.mean * self.gain, self.before], 1))
        self.before = x.clone()
        return y


def test_the_buffers_that_a_module_updates_are_state():
    module = Smoother()
    program = bitline.compile(module, "npu-edge", calib=FRAMES[:, 0])
    assert len(program._debug.graph.states) == 2
    assert_verified(program, module, FRAMES)
    assert torch.equal(module.mean, torch.ones(1, 6))
    with torch.no_grad():
        wanted = np.stack([module(torch.from_numpy(frame)) for frame in FRAMES])
    assert error(only(program.run(FRAMES)), wanted) < 0.02


def test_an_exported_module_keeps_its_buffers_too(tmp_path):
    module = Smoother()
    torch.export.save(torch.export.export(Smoother(), (torch.zeros(1, 6),)), tmp_path / "m.pt2")
    program = bitline.compile(tmp_path / "m.pt2", "npu-edge", calib=FRAMES)
    with torch.no_grad():
        wanted = np.stack([module(torch.from_numpy(frame)) for frame in FRAMES])
    assert error(only(program.run(FRAMES)), wanted) < 0.02


def test_an_interrupt_does_not_wait_for_the_end_of_a_stream(program, monkeypatch):
    played, play = [], ProgramLink.play

    def interrupting(*arguments):
        played.append(None)
        if len(played) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return play(*arguments)

    monkeypatch.setattr(ProgramLink, "play", interrupting)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            program.run(normal(8000, 1, 6))  # which is 2,000 batches
    finally:
        signal.signal(signal.SIGINT, usual)
    assert len(played) < 1000
