import gc
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import Mock

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import Network

import bitline
from bitline.data.samples import Samples
from bitline.hardware.isa import bus
from bitline.hardware.isa.validate import cores_taken
from bitline.runtime import open_device
from bitline.runtime.link import ProgramLink
from bitline.runtime.session import run_singly
from bitline.sim.board import DeviceMemory
from bitline.sim.chip import ExecutionOrder
from bitline.sim.driver import VirtualDriver

X = np.random.default_rng(0).normal(size=(40, 1, 12)).astype(np.float32)
CHIP = bitline.load_chip("rram-mesh", {"mesh": [3, 2], "matrix.device.read_sigma": 0.05})
PATIENCE_S = 60


def dense(seed, columns=12):
    net = Network((1, 12), seed)
    return net.model(net.dense(net.dense(net.input, 20), columns))


@pytest.fixture(scope="module")
def pair():
    halves = (0, 0, 2, 0), (0, 1, 2, 1)
    return [bitline.compile(dense(n), CHIP, calib=X, cores=own) for n, own in enumerate(halves)]


def only(outputs):
    (y,) = outputs.values()
    return y


class Tap:
    """Counts the bytes written to each region, and may hold launches up or fail in them."""

    def __init__(self):
        self.written, self.gate, self.entered = Counter(), threading.Event(), threading.Event()
        self.gate.set()
        self.fails = self.fails_early = 0

    def __call__(self, driver):
        self.read, self.launch, self._driver = driver.read, driver.launch, driver
        return self

    def write(self, address, data):
        self.written[bus.place_of(address)[0]] += len(data)
        self._driver.write(address, data)

    def wait(self, program, turn):
        self.entered.set()
        assert self.gate.wait(PATIENCE_S)
        if self.fails_early:
            self.fails_early -= 1
            raise OSError("the bus failed")
        self._driver.wait(program, turn)
        if self.fails:
            self.fails -= 1
            raise OSError("the bus failed")


def tapped(chip=CHIP, **options):
    tap = Tap()
    return open_device(chip, driver=lambda driver: tap(driver), **options), tap


@pytest.mark.long
def test_eight_threads_get_the_serial_results_with_flat_memory(pair):
    serial = [[only(program.run(x, seed=5)) for x in X] for program in pair]
    assert not np.array_equal(serial[0][0], only(pair[0].run(X[0], ideal=True)))
    device, tap = tapped(seed=5)
    loaded, streams = [device.load(p) for p in pair], [device.stream() for _ in range(4)]
    programmed, free_bytes = tap.written["arrays"], device.free_bytes

    def client(number):
        picks = np.random.default_rng(number).integers(0, (2, len(X)), (125, 2)).tolist()
        futures = [streams[number % 4].submit(loaded[p], X[n]) for p, n in picks]
        results = (only(future.result(PATIENCE_S)) for future in futures)
        return sum(np.array_equal(y, serial[p][n]) for y, (p, n) in zip(results, picks))

    with device, ThreadPoolExecutor(8) as clients:
        kept_bytes = []
        tracemalloc.start()
        try:
            for _ in range(2):  # the first round fills Python's own caches
                assert sum(clients.map(client, range(8))) == 1000
                gc.collect()
                kept_bytes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
        assert kept_bytes[1] - kept_bytes[0] < 100 * 1000  # an empty array has over 100 bytes
        assert (tap.written["arrays"], device.free_bytes) == (programmed, free_bytes)
    assert programmed > 0


@pytest.mark.parametrize("when", ["fails", "fails_early"])
def test_a_failed_request_reaches_its_own_future_alone(pair, when):
    device, tap = tapped(ideal=True)
    with device:
        loaded, stream = device.load(pair[0]), device.stream()
        setattr(tap, when, 1)
        file = {"x": X[3], "classes": np.array(["cat"])}
        requests = [X[0], X[1], X[2, :, :5], file, np.full((1, 12), np.nan), "text", X[4]]
        futures = [stream.submit(loaded, x) for x in requests]
    errors = [str(future.exception() or "") for future in futures]
    for error, part in zip(errors, ["bus failed", "", "has shape", "", "NaN", "real numbers", ""]):
        assert part in error and bool(part) == bool(error)
    for n, x in (1, X[1]), (3, X[3]), (6, X[4]):
        assert np.array_equal(only(futures[n].result()), only(pair[0].run(x, ideal=True)))


@pytest.mark.parametrize("cancel", [False, True])
def test_closing_keeps_what_is_finished_and_ends_all_the_rest(pair, cancel):
    device, tap = tapped()
    loaded, stream, other = device.load(pair[0]), device.stream(), device.stream()
    finished = stream.submit(loaded, X[0])
    finished.result(PATIENCE_S)
    tap.gate.clear()
    tap.entered.clear()
    running, queued = (stream.submit(loaded, X[0]) for _ in range(2))
    other.wait(event := stream.record())
    behind = other.submit(loaded, X[0])
    assert tap.entered.wait(PATIENCE_S)
    closer = threading.Thread(target=device.close, kwargs={"cancel": cancel})
    closer.start()
    while cancel and not (queued.cancelled() and behind.cancelled()):
        closer.join(0.01)
    assert not event.wait(0)
    tap.gate.set()
    closer.join(PATIENCE_S)
    assert not closer.is_alive()
    assert np.array_equal(only(finished.result(0)), only(running.result(0)))
    assert not wait([queued, behind], 0).not_done and queued.cancelled() == cancel
    with pytest.raises(bitline.BitlineError, match="closed"):
        stream.submit(loaded, X[0])


def test_a_callback_may_close_the_device(pair):
    device, tap = tapped()
    loaded, closed = device.load(pair[0]), threading.Event()
    tap.gate.clear()
    future = device.stream().submit(loaded, X[0])
    future.add_done_callback(lambda _: (device.close(), closed.set()))
    tap.gate.set()
    assert closed.wait(PATIENCE_S)


def test_callbacks_of_cancelled_work_may_submit_and_free(pair):
    device, tap = tapped()
    loaded, stream, buffer = device.load(pair[0]), device.stream(), device.allocate((1, 12))
    tap.gate.clear()
    stream.submit(loaded, X[0])
    first, second = (stream.submit(loaded, X[0], out=buffer) for _ in range(2))
    refusals = []

    def again(_):
        buffer.free()
        with pytest.raises(bitline.BitlineError) as refusal:
            stream.submit(loaded, X[0])
        refusals.append(refusal)
        tap.gate.set()

    first.add_done_callback(again)
    assert tap.entered.wait(PATIENCE_S)
    (closer := threading.Thread(target=device.close, args=[True], daemon=True)).start()
    closer.join(PATIENCE_S)
    assert not closer.is_alive() and second.cancelled() and refusals[0].match("closed")


def test_ctrl_c_while_closing_cancels_the_rest(pair, monkeypatch):
    device, tap = tapped()
    loaded, stream = device.load(pair[0]), device.stream()
    tap.gate.clear()
    running, queued = (stream.submit(loaded, X[0]) for _ in range(2))
    assert tap.entered.wait(PATIENCE_S)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "join", Mock(side_effect=KeyboardInterrupt))
        device.close()
    tap.gate.set()
    assert queued.cancelled() and running.result(PATIENCE_S)


def test_work_that_is_not_done_leaves_no_stale_values(pair):
    device, tap = tapped(ideal=True)
    with device:
        loaded, stream, buffer = device.load(pair[0]), device.stream(), device.allocate((1, 12))
        tap.gate.clear()
        stream.submit(loaded, X[0])
        reads = []
        for spoil in (
            lambda: stream.submit(loaded, "text", out=buffer),
            lambda: stream.submit(loaded, X[0], out={"wrong": buffer}),
            lambda: stream.submit(loaded, X[0], out=buffer).cancel(),
            lambda: stream.write(buffer, "text"),
        ):
            stream.write(buffer, X[1])
            before = stream.read(buffer)
            spoil()
            reads.append((before, stream.read(buffer)))
        tap.gate.set()
    for before, after in reads:
        assert np.array_equal(before.result(), X[1]) and "is empty" in str(after.exception())


def test_a_buffer_may_take_the_place_of_a_program_that_failed(pair):
    device, tap = tapped(ideal=True)
    with device:
        loaded, stream, tap.fails = device.load(pair[0]), device.stream(), 1
        assert stream.submit(loaded, X[0]).exception()
        loaded.unload()
        buffers = [device.allocate(16) for _ in range(2)]
        for buffer in buffers:
            stream.write(buffer, np.arange(16))
            assert stream.read(buffer).result().tolist() == list(range(16))


def test_an_event_orders_two_streams_that_share_a_buffer(pair):
    device, tap = tapped(ideal=True)
    with device:
        first, second = (device.load(program) for program in pair)
        one, two, between = device.stream(), device.stream(), device.allocate((1, 12))
        tap.gate.clear()
        one.submit(first, x := X[0].copy(), out=between)
        x[:] = 0
        two.wait(event := one.record())
        copy, result = two.read(between), two.submit(second, between)
        assert not event.wait(0.05) and not copy.done()
        tap.gate.set()
        middle = only(pair[0].run(X[0], ideal=True))
        assert np.array_equal(copy.result(), middle)
        assert np.array_equal(only(result.result()), only(pair[1].run(middle, ideal=True)))
        one.submit(first, X[0, :, :3], out=between)
        assert "is empty" in str(one.submit(second, between).exception())


def test_the_pool_reuses_what_is_freed_and_says_when_it_is_full():
    with open_device(bitline.load_chip("npu-edge", {"memory.global.size": 4096})) as device:
        stream, buffers = device.stream(), [device.allocate(1024, "uint8") for _ in range(4)]
        for number, buffer in enumerate(buffers):
            stream.write(buffer, np.full(1024, number))
        buffers[0].free()
        buffers[2].free()
        with pytest.raises(
            bitline.BitlineError, match=r"needs 2 KiB .* largest free range has 1 KiB"
        ):
            device.allocate(512)
        buffers[1].free()
        stream.write(large := device.allocate(768), np.arange(768))
        assert stream.read(large).result().tolist() == list(range(768))
        assert set(stream.read(buffers[3]).result()) == {3}
        assert "given back" in str(stream.read(buffers[0]).exception())
        assert "cannot hold 300" in str(stream.write(buffers[3], np.full(1024, 300)).exception())


def test_programs_that_do_not_fit_together_say_why(pair, programs, tmp_path):
    pair[0].save(tmp_path / "a.blp")
    with open_device(CHIP) as device:
        loaded = device.load(tmp_path / "a.blp")
        with pytest.raises(bitline.BitlineError, match=r"cores at \(0, 0\).*a\.blp has.*--cores"):
            device.load(pair[0])
        with pytest.raises(bitline.BitlineError, match=r"mesh = \[12, 12\] and not \[3, 2\]"):
            device.load(programs["rram-mesh"])
        loaded.unload()
        assert device.stream().submit(device.load(pair[0]), X[:3]).result()["gemm1"].shape == (
            3,
            1,
            12,
        )


def test_two_programs_have_their_own_parts_of_global():
    chip = bitline.load_chip("npu-multi")
    both = [bitline.compile(dense(n), chip, calib=X, cores=(n, 0, n, 3)) for n in range(2)]
    with open_device(chip, driver=lambda driver: Tap()(driver)) as device:
        stream, loaded = device.stream(), [device.load(program) for program in both]
        for program, own in zip(both, loaded):
            assert np.array_equal(only(stream.submit(own, X).result()), only(program.run(X)))
    small = bitline.load_chip(chip, {"memory.global.size": both[0].profile().peak_bytes["global"]})
    both = [bitline.compile(dense(n), small, calib=X, cores=(n, 0, n, 3)) for n in range(2)]
    with open_device(small) as device, pytest.raises(bitline.BitlineError, match="global memory"):
        [device.load(program) for program in both]


def test_the_chip_runs_what_was_written_to_it(programs, cnn):
    program = programs["npu-edge"]
    link, inputs = ProgramLink(program._chip, ExecutionOrder()), {"x": cnn[1][:1, None]}
    results = []
    for damaged in False, True:
        driver = VirtualDriver(DeviceMemory(), link.pace)
        driver.known = program._chip
        *contents, block = link.pieces()
        for address, data in contents:
            driver.write(address, data)
        if damaged:
            driver.write(contents[0].address + 2, b"\x7f" * 16)
        driver.write(*block)
        results.append(only(run_singly(link, driver, Samples(inputs, 1, "stacked")))[0])
    assert np.array_equal(results[0], only(program.run(cnn[1][:1])))
    assert not np.array_equal(*results)
    with pytest.raises(bitline.BitlineError, match="unwritten memory"):
        VirtualDriver(DeviceMemory(), link.pace).write(*block)


def test_memory_keeps_the_last_bytes_written():
    random, board, plain = np.random.default_rng(0), DeviceMemory(), bytearray(64)
    board.write(0, bytes(plain))
    for _ in range(300):
        (a, b), (c, d) = np.sort(random.integers(0, 65, (2, 2))).tolist()
        plain[a:b] = data = random.bytes(b - a)
        board.write(a, data)
        assert board.read(c, d - c) == plain[c:d]


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("chip", "keys", "cores", "allowed"),
    [
        ("npu-multi", {}, (1, 1, 1, 3), {3, 5, 7}),
        ("pcm-64", {"mesh": [4, 4]}, (2, 1, 3, 3), {6, 7, 10, 11, 14, 15}),
        ("pcm-64", {"mesh": [2, 2], "chips": 2}, (1, 0, 1, 1), {1, 3, 5, 7}),
    ],
)
def test_a_program_keeps_to_its_cores(cnn, tmp_path, chip, keys, cores, allowed):
    (model, x), chip = cnn, bitline.load_chip(chip, keys)
    program = bitline.compile(model, chip, calib=x, cores=cores)
    assert len(used := cores_taken(program._binary)) > 1 and used <= allowed
    assert program._binary.chip == chip
    assert_binary_equals_graph(program, x, limit=2)
    (tmp_path / "plan.json").write_text(str(program._debug.plan))
    again = bitline.compile(model, chip, calib=x, cores=cores, plan=tmp_path / "plan.json")
    assert again._binary.code == program._binary.code


@pytest.mark.parametrize(
    ("cores", "message"),
    [
        ((0, 0, 3, 1), "on a 3x2 mesh, the cores' X1 must be a whole number from 0 to 2"),
        ((2, 0, 1, 1), r"\(2, 0\) lies beyond \(1, 1\)"),
        ((0, 0, 1), "X0,Y0,X1,Y1"),
        ((0, 0, 0, 0), "on the 1 of 6 cores that --cores leaves"),
    ],
)
def test_wrong_cores_are_explained(cores, message):
    with pytest.raises(bitline.BitlineError, match=message):
        bitline.compile(dense(0, 12_000), CHIP, calib=X, cores=cores)
