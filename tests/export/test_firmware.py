import csv
import ctypes
import shutil
import subprocess
import zlib

import numpy as np
import pytest
from networks import Network
from onnx import TensorProto, helper

import bitline
from bitline.cli.main import main
from bitline.sim.analog import Conditions
from bitline.sim.board import DeviceMemory
from bitline.sim.chip import ExecutionOrder
from bitline.sim.driver import VirtualDriver

FLAGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-shared", "-fPIC"]
CALL = ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64
MOVE = ctypes.CFUNCTYPE(*CALL, ctypes.c_void_p, ctypes.c_size_t)
LAUNCH, WAIT = ctypes.CFUNCTYPE(*CALL), ctypes.CFUNCTYPE(*CALL, ctypes.c_int32)


class Calls(ctypes.Structure):
    _fields_ = (
        *(("context", ctypes.c_void_p), ("write", MOVE), ("read", MOVE)),
        *(("launch", LAUNCH), ("wait", WAIT)),
    )


def recording(log, analog):
    """A driver for C that notes each call, and passes it to a virtual chip with nothing on it."""
    chip = VirtualDriver(
        DeviceMemory(),
        ExecutionOrder("timed"),
        lambda x: x.analog(Conditions()) if analog else None,
    )

    def write(_, address, at, size):
        chip.write(address, data := ctypes.string_at(at, size))
        return log.append(("write", address, size, f"{zlib.crc32(data):#010x}")) or 0

    def read(_, address, at, size):
        ctypes.memmove(at, data := chip.read(address, size), size)
        return log.append(("read", address, size, f"{zlib.crc32(data):#010x}")) or 0

    def launch(_, program):
        chip.launch(program, (), [sum(row[0] == "launch" for row in log)])
        return log.append(("launch", program, 0, "")) or 0

    def wait(_, program, turn):
        chip.wait(program, turn)
        return log.append(("wait", program, 0, str(turn))) or 0

    return Calls(None, MOVE(write), MOVE(read), LAUNCH(launch), WAIT(wait))


def command(*words, status=0):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, words)))
    assert exit.value.code == status


def mixed():
    """Two inputs and four outputs, of several types and with names that C cannot take."""
    net = Network((1, 6))
    y = net.dense(net.input, 4)
    net.nodes.append(helper.make_node("Add", ["int */ 1", "int */ 1"], ["é"]))
    net.nodes.append(helper.make_node("Greater", ["int */ 1", net.constant(np.int32(3))[0]], ["?"]))
    net.nodes.append(helper.make_node("Identity", ["é"], ["twin"]))
    model = net.model(y)
    model.graph.input.append(helper.make_tensor_value_info("int */ 1", TensorProto.INT32, [1, 3]))
    for name, kind in (
        ("é", TensorProto.INT32),
        ("?", TensorProto.BOOL),
        ("twin", TensorProto.INT32),
    ):
        model.graph.output.append(helper.make_tensor_value_info(name, kind, [1, 3]))
    random = np.random.default_rng(0)
    x = {"x": random.normal(size=(3, 6)), "int */ 1": random.integers(-9, 9, (3, 3)) + 2**25}
    return bitline.compile(model, "npu-edge", calib=x), x


@pytest.mark.parametrize("case", ["npu-edge", "rram-mesh", "mixed", "quantized"])
def test_the_loader_makes_the_calls_that_the_monitor_shows(
    case, programs, cnn, tmp_path, unavailable, request
):
    if not shutil.which("gcc"):
        unavailable("needs gcc")
    if case == "quantized":
        (model,) = request.getfixturevalue("workloads").glob("models/*/dscnn*int8.tflite")
        program = bitline.compile(model, "npu-micro")
        (port,) = program._binary.inputs
        x = {port.name: np.random.default_rng(0).integers(-128, 128, (2, *port.shape[1:]), np.int8)}
    else:
        program, x = mixed() if case == "mixed" else (programs[case], {"x": cnn[1][:3] * 1.5})
    path, data, log = (tmp_path / name for name in ("1 net.blp", "x.npz", "bus.csv"))
    program.save(path)
    np.savez(data, **x)
    command("run", path, "--input", data, "-o", tmp_path / "y.npz", "--monitor", log)
    command("export", path, "--to", "c", "-o", tmp_path / "c")
    subprocess.run(["gcc", *FLAGS, tmp_path / "c/1_net.c", "-o", tmp_path / "net.so"], check=True)

    library, calls, wanted = ctypes.CDLL(tmp_path / "net.so"), [], program.run(x)
    driver = ctypes.byref(recording(calls, case == "rram-mesh"))
    inputs = [np.ascontiguousarray(x[port.name], port.dtype) for port in program._binary.inputs]
    outputs = [np.zeros_like(y, order="C") for y in wanted.values()]
    assert library.program1_net_load(driver) == 0
    for n in range(len(inputs[0])):
        assert library.program1_net_run(driver, *(own[n:].ctypes for own in inputs + outputs)) == 0
    rows = list(csv.DictReader(log.read_text("utf-8").splitlines()))
    assert calls == [
        (r["call"], int(r["address"], 16), int(r["bytes"]), r["argument"]) for r in rows
    ]
    monitored = np.load(tmp_path / "y.npz")
    for got, (name, y) in zip(outputs, wanted.items()):
        assert np.array_equal(got, y) and np.array_equal(monitored[name], y)

    cycles = [int(row["cycle"]) for row in rows]
    launches = [cycle for cycle, row in zip(cycles, rows) if row["call"] == "launch"]
    assert cycles == sorted(cycles) and launches[1] - launches[0] == program.profile().cycles
    assert {*x, *wanted} <= {name for row in rows for name in row["buffer"].split(" = ")}
    failing = Calls(None, MOVE(lambda *_: 7))
    assert library.program1_net_load(ctypes.byref(failing)) == 7


def test_a_part_on_the_host_is_refused_by_name(tmp_path, capsys):
    net = Network((1, 3, 3))
    model = net.model(net.op("Det", [net.input], (1,)))
    bitline.compile(model, "npu-edge").save(tmp_path / "det.blp")
    command("export", tmp_path / "det.blp", "--to", "c", "-o", tmp_path / "det.c", status=2)
    assert "on the host: det0" in capsys.readouterr().err and not (tmp_path / "det.h").exists()
