"""Users' own tiling functions, operator files and projects."""

import ctypes
import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bitline import BitlineError
from bitline.kernel import debug

X = np.arange(400_000, dtype=np.float32)
LIBRARY = """#include <stdlib.h>
#include "bitline_tiling.h"
BITLINE_TILING_STRUCT(Data, uint32_t totalLength; uint32_t tileNum;)
int bitline_tiling(const BitlineContext *context, BitlineTiling *tiling) {
    Data data = {(uint32_t)context->inputs[0].size, 16};
    tiling->block_dim = context->cores;
    %s;
    BITLINE_SET_TILING(tiling, Data, data);
    return 0;
}
"""


def source(statement, name="repo/add_custom/op_host/tiling.c"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(LIBRARY % statement)


@pytest.fixture
def add(describe):
    return describe("AddCustom", [X, X], [X + X])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('puts("so far"); *(volatile int *)0 = 1', "crashed with signal SIGSEGV"),
        ("exit(0)", "ended its process"),
        ("for (;;) {}", "hangs"),
        ('return bitline_refuse(tiling, "too odd")', "status 1: too odd"),
        ("tiling->block_dim = 9", "block_dim, on a chip of 8 cores"),
        ("oops", "oops"),
    ],
)
def test_a_failing_library_is_named_and_loses_nothing(cli, add, cc, statement, message):
    good = Path(cli("tiling", *add).json["tiling_bin"])
    source(statement)
    timeout = 0.5 if message == "hangs" else 60
    flags = "--repo-path", "repo", "--timeout", timeout, "--log-file", "log.txt"
    err = cli("tiling", *add, *flags, status=2).err
    assert message in err and ("so far" in err) == ("puts" in statement)
    assert good.exists() and message in Path("log.txt").read_text()


def test_the_log_goes_into_no_source(cli, add):
    source("")
    path = Path("repo/add_custom/op_host/tiling.c")
    before = path.read_bytes()
    err = cli("tiling", *add, "--repo-path", "repo", "--log-file", path, status=2).err
    assert "is an input of this command" in err and path.read_bytes() == before


def test_values_that_were_edited_among_the_results_are_kept(cli, add):
    path = Path(cli("tiling", *add).json["tiling_bin"]).with_name("tiling_parse_result.json")
    path.write_text('{"block_dim": 2}')
    cli("tiling", *add, "--tiling-json", path)
    assert (path.parent / "earlier/1" / path.name).read_text() == '{"block_dim": 2}'


def test_a_wrong_tiling_is_found_by_the_kernel_step(cli, add, cc):
    def kernel(statement, status, *flags):
        source(statement)
        tiled = cli("tiling", *add, "--repo-type", "ops_adv", "--repo-path", "repo", *flags)
        ran = cli("kernel", *add, "--tiling-bin", tiled.json["tiling_bin"], status=status)
        return tiled.err + ran.err + ran.out

    assert "overflows shared" in kernel("data.tileNum = 1", 2)
    assert "--recompile-tiling" in kernel("", 2)
    assert "tail is uncovered: no tile writes 7 of" in kernel(
        "data.totalLength -= 7", 1, "--recompile-tiling"
    )


def test_an_installed_library_sees_the_operator_and_lays_out_any_struct(cli, cc):
    Path("tiling.cpp").write_text("""#include "bitline_tiling.h"
    #define COUNT (1u << 1)
    BITLINE_TILING_STRUCT(Data, int8_t rank; uint64_t size; float scale, alpha; /* ; */
        struct Pair { unsigned short int low; double high; } pairs[COUNT];
        int32_t last[COUNT + 1][1];)
    int bitline_tiling(const BitlineContext *c, BitlineTiling *tiling) {
        Data data = {(int8_t)-c->inputs[0].rank, (uint64_t)c->inputs[0].size};
        data.scale = c->inputs[1].value, data.alpha = bitline_attr(c, "alpha")->floats[0];
        data.pairs[1] = {(uint16_t)bitline_attr(c, "sizes")->ints[1], c->global_bytes_per_cycle};
        data.last[2][0] = c->outputs[0].shape[1];
        *tiling = {3, 7, c->shared_bytes};
        BITLINE_SET_TILING(tiling, Data, data);
        return 0;
    }""")
    Path("installed").mkdir()
    flags = "-shared", "-fPIC", "-I", debug.include_dir(), "-o", "installed/libmine.so"
    subprocess.run(["c++", *flags, "tiling.cpp"], check=True)
    op = debug.create_debug_op("Mine", "VectorCore", "npu-multi").tensor_input("x", np.ones((2, 5)))
    op.scalar_input("s", "float32", 1.5).custom_output("y", "int8", [4, 6], "y.bin")
    op.attr("alpha", "float", 0.25).attr("sizes", "list_int", [1, 9])
    executor = debug.create_op_executor(op, "work")
    info = executor.run_custom_tiling("installed")
    assert (info.block_num, info.tiling_key, info.tiling_workspace) == (3, 7, 262144)

    class Pair(ctypes.Structure):
        _fields_ = ("low", ctypes.c_uint16), ("high", ctypes.c_double)

    class Data(ctypes.Structure):
        _fields_ = (
            ("rank", ctypes.c_int8),
            ("size", ctypes.c_uint64),
            ("reals", ctypes.c_float * 2),
            ("pairs", Pair * 2),
            ("last", ctypes.c_int32 * 3),
        )

    wanted = bytes(Data(-2, 10, (1.5, 0.25), ((0, 0), (9, 64)), (0, 0, 6)))
    assert Path(info.tiling_bin).read_bytes() == wanted
    assert executor.run_tiling(executor.compile_ops_adv_tiling(".")) == info
    # The parsed values are enough to make the data again.
    flags = "-j", "work/Mine/operator.json", "--chip-version", "npu-multi", "--json"
    by_hand = cli("tiling", *flags, "--tiling-json", "work/Mine/tiling/tiling_parse_result.json")
    assert Path(by_hand.json["tiling_bin"]).read_bytes() == wanted
    Path("foreign.so").write_text("not a library")
    with pytest.raises(BitlineError, match="CANN"):
        executor.run_tiling("foreign.so")


def test_the_python_calls_lead_to_the_kernel_step(cli):
    op = debug.create_debug_op("AddCustom", "VectorCore", "npu-multi")
    op.tensor_input("../x", X[:99]).tensor_input("y", X[:99]).tensor_output("z", 2 * X[:99])
    executor = debug.create_op_executor(op)
    assert executor.run_ops_adv_tiling().block_num == 1
    values = {"totalLength": 99, "tileNum": 2}
    info = executor.run_tiling(lambda context: {"block_dim": context.cores, "data": values})
    flags = "-j", "debug_workspace/AddCustom/operator.json", "--chip-version", "npu-multi"
    assert "over 8 cores" in cli("kernel", *flags, "--tiling-bin", info.tiling_bin).out


def test_a_python_operator_with_a_script_lists_and_a_scalar(cli):
    Path("ops/Scale").mkdir(parents=True)
    Path("ops/Scale/tiling.py").write_text(
        "def tiling(c):\n"
        "    return {'block_dim': len(c.inputs[0]), 'data': {'by': [{'n': c.inputs[2].value}]}}"
    )
    Path("ops/Scale/kernel.py").write_text("""def kernel(k, rows, absent, by, z):
    print("which leaves the JSON whole")
    row = k.alloc("row", "shared", 3, "int32")
    k.copy(row, rows[k.core])
    k.vector("mul", row, row, k.tiling.by[0].n + by)
    k.copy(z[k.core], row)""")
    Path("ops/make.py").write_text("""import array, pathlib, sys
for name, values in {"a": [1, 2, 3], "z": [4, 8, 12] * 2}.items():
    pathlib.Path(sys.argv[2], name).write_bytes(array.array("i", values))""")
    rows = [{"name": n, "dtype": "int32", "shape": [3], "data_file": "a"} for n in "ab"]
    absent = {"name": "c", "dtype": "float", "shape": [], "ignore": True}
    description = {
        "op_type": "Scale",
        "gen_data": True,
        "data_script": "make.py",
        "inputs": [rows, absent, {"name": "by", "dtype": "int32", "shape": None, "data_value": 2}],
        "outputs": [{"name": "z", "dtype": "int32", "shape": [2, 3], "data_file": "z"}],
    }
    Path("ops/op.json").write_text(json.dumps(description, indent=1), "utf-8-sig", newline="\r\n")
    flags = "-j", "ops/op.json", "--chip-version", "npu-multi", "--customize-path", "ops", "--json"
    found = cli("kernel", *flags, "--tiling-bin", cli("tiling", *flags).json["tiling_bin"]).json
    assert found["ok"] and found["golden"] == "its files" and found["cores_used"] == 2
    Path("ops/Scale/kernel.py").write_text("kernel, TUNABLE = print, 5")
    assert "TUNABLE is a list" in cli("kernel", *flags, "--tiling-bin", "x", status=2).err


@pytest.mark.parametrize("op_type", ["../out", "..", "/tmp/x", "a/../../b", "a\\b", "", "A\n", 5])
def test_an_op_type_cannot_leave_the_work_folder(cli, describe, tmp_path, op_type):
    flags = describe(op_type, [X[:1]], [X[:1]])
    Path("hand.json").write_text('{"n": {"dtype": "uint8", "value": 1}}')
    before = sorted(tmp_path.rglob("*"))
    assert "op_type" in cli("tiling", *flags, "--tiling-json", "hand.json", status=2).err
    with pytest.raises(BitlineError, match="op_type"):
        debug.create_debug_op(op_type, "VectorCore", "npu-multi")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("float32", "flaot32", "inputs[0].dtype: 'flaot32' is no type"),
        ("[400000]", "[-1]", "inputs[0].shape[0]"),
        ("[400000]", "[5]", "need one shape"),
        ("AddCustom", "AdCustom", "did you mean 'AddCustom'"),
        ("}]", "},]", "not valid JSON"),
    ],
)
def test_a_wrong_operator_file_is_named(cli, add, old, new, message):
    Path("op.json").write_text(Path("op.json").read_text().replace(old, new, 1))
    assert message in cli("tiling", *add, status=2).err


def test_a_new_project_passes_and_is_never_overwritten(cli, cc, capsys):
    cli("new", "op", "Axpy")
    runpy.run_path("Axpy/test_op.py", run_name="__main__")
    assert "Axpy passes" in capsys.readouterr().out
    Path("Axpy/kernel.py").write_text("mine")
    assert "already exists" in cli("new", "op", "Axpy", status=2).err
    assert Path("Axpy/kernel.py").read_text() == "mine"
