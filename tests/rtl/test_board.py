"""The board, against the virtual chip. All that runs here shares one Verilator build."""

import csv
import json
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
from networks import Network
from onnx import TensorProto, helper
from remembering import delay_line, normal, with_state
from tflite_cases import conv, dense
from tflite_writer import convert

import bitline
from bitline.cli.main import main
from bitline.errors import BitlineError, Fault
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.container import pack
from bitline.rtl.board import firmware as firmwares
from bitline.rtl.board import pins
from bitline.rtl.board.firmware import GCC, firmware_of, host_writes
from bitline.rtl.board.pins import Pin
from bitline.rtl.board.session import booted, infer
from bitline.rtl.board.system import CORE_ADDRESS, DEVICES_ADDRESS, UART_BIT_CYCLES, Device
from bitline.rtl.loader import image_of
from bitline.rtl.targets import outputs_on

SMALL = {
    "contexts": 4,
    "matrix.rows": 4,
    "matrix.cols": 2,
    "vector.lanes": 2,
    "memory.shared.size": "16 KiB",
    "memory.shared.bytes_per_cycle": 8,
    "memory.global.read_only": False,
}


@pytest.fixture(scope="module")
def chip(unavailable):
    for tool in "verilator", "g++", "make", GCC:
        if not shutil.which(tool):
            unavailable(f"needs {tool}")
    return bitline.load_chip("npu-micro", SMALL)


@pytest.fixture(scope="module")
def quantized(chip, tmp_path_factory):
    """An int8 TFLite model, whose samples the host passes on as they are."""
    content, _ = convert(lambda n: dense(n, conv(n, n.input(1, 4, 3, 2), 3), 7, 36), "int8")
    path = tmp_path_factory.mktemp("board") / "dense.tflite"
    path.write_bytes(content)
    program = bitline.compile(path, chip)
    program.save(path.with_suffix(".blp"))
    shape = program._binary.inputs[0].shape
    x = np.random.default_rng(0).integers(-128, 128, (3, *shape[1:]), np.int8)
    np.savez(path.with_suffix(".npz"), x=x)
    return program, x, path.with_suffix(".blp"), path.with_suffix(".npz")


def command(capsys, *words, status=0):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, words)))
    printed = capsys.readouterr()
    assert exit.value.code == status, printed.err
    return printed.err if status else printed.out


def assert_equals_the_virtual_chip(program, x):
    outputs, counts = outputs_on("board", program, x, True, None)
    np.testing.assert_equal(outputs, expected := program.run(x))
    assert [y.dtype for y in outputs.values()] == [y.dtype for y in expected.values()]
    return counts


@pytest.mark.long
def test_a_run_shows_on_the_uart_the_monitor_and_the_waves(quantized, tmp_path, capsys):
    program, x, blp, data = quantized
    out, log, waves = tmp_path / "out.npz", tmp_path / "spi.csv", tmp_path / "board.vcd"
    words = "run", blp, "--input", data, "--on", "board", "-o", out, "--json"
    report = json.loads(command(capsys, *words, "--monitor", log, "--waves", waves))
    ((name, expected),) = program.run(x).items()
    np.testing.assert_equal(dict(np.load(out)), {name: expected})
    assert report["uart"] == [f"sample {n}: top class {y.argmax()}" for n, y in enumerate(expected)]
    # The core fetches weights while the host prepares its turn, so less of its work overlaps.
    assert 0.9 * program.profile().cycles < report["cycles"] < report["host_cycles"]

    rows = list(csv.DictReader(log.read_text().splitlines()))
    assert [row["command"] for row in rows] == ["run", "read"] + 3 * [
        "write",
        "run",
        "read",
        "read",
    ]
    assert [row["data"] for row in rows[2::4]] == [f"0x{sample.tobytes().hex()}" for sample in x]
    assert [row["data"] for row in rows[5::4]] == [f"0x{y.tobytes().hex()}" for y in expected]
    assert {row["buffer"] for row in rows[5::4]} == {name}
    header = struct.unpack("<3I", bytes.fromhex(rows[4]["data"][2:]))
    assert header == (0, report["cycles"], report["host_cycles"])

    lines = waves.read_text().splitlines()
    times_ns = [int(line[1:]) // 1000 for line in lines if line.startswith("#")]
    assert any(" spi_miso " in line for line in lines)
    assert (
        times_ns[0] == 40 * int(rows[2]["cycle"]) == 40 * int(rows[6]["cycle"]) - 20 * len(times_ns)
    )


def test_evaluate_scores_what_the_board_gives(quantized, tmp_path, capsys):
    program, x, blp, _ = quantized
    (scores,) = program.run(x).values()
    labels = (scores.argmax(1) + np.array([0, 0, 1])) % scores.shape[1]
    np.savez(data := tmp_path / "labelled.npz", x=x, y=labels)
    report = json.loads(command(capsys, "evaluate", blp, "--data", data, "--on", "board", "--json"))
    assert report["top1"] == pytest.approx(2 / 3)
    assert 0 < report["cycles"] < report["host_cycles"]


def test_the_host_quantizes_floats(chip):
    net = Network((1, 2, 5, 5))
    model, x = net.model(net.dense(net.conv(net.input, 3), 5)), net.samples(8)[:, 0]
    assert_equals_the_virtual_chip(bitline.compile(model, chip, calib=x), x[:2])


def test_the_host_runs_a_segment_between_two_layers(chip):
    net = Network((1, 6))
    scores, k = net.dense(net.input, 9), net.constant(np.array([4]))
    net.nodes.append(helper.make_node("TopK", [scores[0], k[0]], ["best", "positions"]))
    model = net.model(net.dense(("best", (1, 4)), 3))
    model.graph.output.append(helper.make_tensor_value_info("positions", TensorProto.INT64, [1, 4]))
    x = net.samples(8)[:, 0]
    program = bitline.compile(model, chip, calib=x, max_error=np.inf)
    assert program._binary.host_models
    assert_equals_the_virtual_chip(program, x[:2])


def row(memory, base, size):
    return f"{memory}.int8(base={base}, shape=[{size}], strides=[1], at=[d0], size=[{size}])"


def assembled(chip, size, first, instruction, last):
    """A program whose input goes to `first`, and whose output comes from `last`."""
    code = f"""
        COUNTER c0, period=1
        COUNTER c1, period=1
        QUEUE engine='host'
        WRITE dst={first}, slot=0, signals=[c0(1)]
        READ src={last}, slot=1, waits=[c1 >= 1]
        QUEUE engine='load'
        {instruction}, waits=[c0 >= 1], signals=[c1(1)]
    """
    ports = (Port("x", (size,), "int8", 0),), (Port("y", (size,), "int8", 1),)
    return bitline.Program(pack(Binary(chip, assemble(code), *ports), []))


def test_both_movers_write_and_read_global_at_its_pace(chip):
    size = 203
    first, last = row("global", 3, size), row("global", 1001, size)
    program = assembled(chip, size, first, f"COPY dst={last}, src={first}", last)
    x = np.random.default_rng(0).integers(-128, 128, (2, size), np.int8)
    outputs, counts = outputs_on("board", program, x, True, None)
    np.testing.assert_array_equal(outputs["y"], x)
    # Each byte passes the memory's port four times, at one byte a cycle.
    assert 4 * size < counts["cycles"] < 5 * size


def test_an_index_beyond_its_table_is_a_fault(chip):
    x, y = row("shared", 0, 2), row("shared", 8, 2)
    program = assembled(chip, 2, x, f"GATHER dst={y}, src={x}, indices={x}", y)
    assert_equals_the_virtual_chip(program, np.array([-1, -2], np.int8))
    with pytest.raises(Fault, match="an index beyond its table"):
        outputs_on("board", program, np.array([0, 2], np.int8), True, None)


def test_the_firmware_resets_the_core_before_its_indices_overflow(quantized, monkeypatch):
    monkeypatch.setattr(firmwares, "image_of", lambda x: image_of(x)._replace(most_inferences=2))
    assert_equals_the_virtual_chip(*quantized[:2])


def test_a_deadlock_is_reported(quantized, monkeypatch):
    def without_a_queue(binary):
        image = image_of(binary)
        return image._replace(control=image.control[:-1])

    monkeypatch.setattr(firmwares, "image_of", without_a_queue)
    with pytest.raises(Fault, match="deadlock"):
        outputs_on("board", *quantized[:2], True, None)


def test_an_empty_board_gets_the_exported_files_over_spi(quantized, tmp_path, capsys):
    program, x, blp, _ = quantized
    binary, firmware, log = program._binary, firmware_of(program._chip), tmp_path / "spi.csv"
    sample = {name: values[0] for name, values in program._samples(x)[0].values.items()}
    with booted(binary, firmware, log, preloads=False) as master:
        (real,) = infer(master, binary, firmware, sample).outputs.values()
    (port,), (expected,) = binary.outputs, program.run(x[:1]).values()
    np.testing.assert_array_equal(np.rint(real[0] / port.scale) + port.zero, expected)

    printed = command(capsys, "export", blp, "--to", "board", "-o", tmp_path)
    rows = list(csv.DictReader(log.read_text().splitlines()))
    for row, name in zip(rows, ("ram.bin", "global.bin")):
        assert row["data"] == f"0x{(tmp_path / name).read_bytes().hex()}"
    assert all(row["address"] in printed for row in rows[2:])


def test_a_host_without_firmware_traps(quantized):
    program = quantized[0]
    empty = replace(firmware_of(program._chip), image=b"")
    with pytest.raises(Fault, match="cannot run"), booted(program._binary, empty):
        pass


def test_a_program_without_outputs_is_refused():
    empty = Binary(bitline.load_chip("npu-micro"), assemble(""), (), ())
    with pytest.raises(BitlineError, match="this one has none"):
        firmware_of(bitline.Program(pack(empty, []))._chip)


def test_a_missing_compiler_is_named_with_its_packages(quantized, tmp_path, monkeypatch, capsys):
    _, _, blp, data = quantized
    monkeypatch.setattr(shutil, "which", lambda name: name != GCC)
    words = "run", blp, "--input", data, "--on", "board", "-o", tmp_path / "out.npz"
    error = command(capsys, *words, status=2)
    assert "install gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf" in error


@pytest.mark.parametrize("seed", range(5))
def test_the_hosts_writes_unpack_to_the_cores(seed):
    random = np.random.default_rng(seed)
    addresses = 4 * np.cumsum(random.choice([1, 1, 1, 0, 7], 300))
    writes = np.stack([addresses, random.choice([0, 0, 2**32 - 1], 300), np.full(300, 15)], axis=1)
    writes[random.integers(300, size=30), 2] = random.integers(1, 15, 30)
    pairs = list(struct.iter_unpack("<II", host_writes(writes.astype(np.uint32))))
    unpacked, setting = [], 0
    for address, data in pairs:
        if address == DEVICES_ADDRESS + 4 * Device.NEXT_WRITE:
            setting = data
            continue
        skipped, repeats = divmod(setting, 1 << 28)
        unpacked += [
            [address - CORE_ADDRESS + 4 * n, data, 15 - skipped] for n in range(repeats + 1)
        ]
        setting = 0
    assert unpacked == writes.tolist()


def test_the_uart_decoder_reads_frames_that_touch():
    # A start bit, the data from its lowest bit, and a stop bit: "U", and then a zero.
    levels = [Pin.UART_TX * int(bit) for bit in "1" + "0101010101" + "0000000001"]
    capture = np.stack([UART_BIT_CYCLES * np.arange(len(levels)), levels], axis=1)
    assert pins.uart_bytes(capture) == b"U\0"


def test_the_core_keeps_state_from_frame_to_frame(chip):
    frames = normal(7, 1, 4, 1, 1)
    assert_equals_the_virtual_chip(with_state(delay_line(), chip, frames), frames)
