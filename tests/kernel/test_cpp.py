"""Kernels in C++."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from cpp_kernels import SOURCES, cases, file_bytes
from networks import Network

from bitline import BitlineError, load
from bitline.errors import DoesNotFit
from bitline.kernel import build, from_cpp
from bitline.kernel._project import create

GUIDE = Path(__file__).resolve().parents[2] / "docs/cpp.md"
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
HEAD = """#include <csignal>
#include <iostream>
#include <stdexcept>
#include "bitline_kernel.h"
using namespace bitline;
"""
# Each is one line of one kernel, so that they are compiled together.
MISTAKES = {
    'k.vector("add", z, x, x);': "the vector unit cannot reach 'z'",
    'k.vector("addd", a, a, a);': "did you mean 'add'",
    'k.alloc("big", "shared", {1000, 1000}, "int8");': "'big' overflows shared",
    'k.alloc("b", "shared", 1.5, "int8");': "must be whole numbers",
    "x[2];": "index 2 is outside axis 0",
    "x[{0, Slice(0, 2, 0)}];": "step cannot be zero",
    "x.shape(3);": "has no axis 3",
    "x.reshape({5, -1});": "cannot reshape",
    "Tensor().shape();": "expected a buffer",
    'k.tiling("tiel");': "no field 'tiel': did you mean 'tile'",
    'int8_t tile = k.tiling("tile");': "from -128 to 127, not 300",
    'k.tiling("tile").at(0);': "no item 0 in 300",
    'k.attr("alpha");': "no attribute 'alpha'",
    'k.chip("memory.shared.sise");': "did you mean 'memory.shared.size'",
    'k.reduce("sum", a[0], a, true);': "axis before `accumulate`",
    "k.free(a); k.copy(a, x);": "used after it was freed",
    'Tensor v; { auto t = k.temporary("t", "shared", 4, "float32"); v = t[0]; } k.copy(z, v);': (
        "'t' .* used after it was freed"
    ),
    'k.require(x.rank() == 2, "it takes \\"matrices\\"");': 'it takes "matrices"',
    "k.barrier(); std::raise(SIGSEGV);": "crashed with signal SIGSEGV",
    "k.barrier(); std::exit(0);": "exit status 0 instead of returning",
    'k.barrier(); throw std::runtime_error("too odd");': "threw an exception",
    "k.barrier(); throw 5;": "threw an exception",
    "k.barrier(); for (volatile int i = 0;; i = 1) {}": "hangs",
    "for (;;) k.copy(z[Slice(0, 0)], x[Slice(0, 0)]);": "hangs",
    "k.barrier(); for (;;) std::cout << std::string(999, '.');": "printed over 4 MiB",
}


def written(folder, text, name="kernel.cpp"):
    (path := Path(folder, name)).write_text(HEAD + text)
    return path


def built(kernel, **options):
    return build(kernel, "npu-multi", inputs={"x": X}, outputs={"z": X}, **options)


@pytest.mark.parametrize("case", [*cases()], ids=lambda case: case[0].__name__)
def test_an_example_has_the_bytes_of_its_python_twin(cc, case):
    twin, inputs, wanted, tiling = case
    kernel = from_cpp(SOURCES / f"{twin.__name__}.cpp")
    for chip, cores in ("npu-edge", 1), ("npu-multi", 3):
        options = {"inputs": inputs, "outputs": {"out": wanted}, "cores": cores, "tiling": tiling}
        program = build(kernel, chip, **options)
        assert file_bytes(program) == file_bytes(build(twin, chip, **options))
    np.testing.assert_allclose(program.run(inputs)["out"], wanted, rtol=1e-5)


def test_the_header_has_all_of_the_builder(cc, tmp_path, capfd):
    source = """
    BITLINE_TILING_STRUCT(Data, int8_t last; struct { float by; } steps[2];)
    void kernel(Kernel &k, Tensor x, std::optional<Tensor> z) {
        std::cout << "core " << k.core << " in " << x.scope() << '\\n';
        Data data = BITLINE_GET_TILING(k, Data);
        std::string fn = k.attr("fn");
        Shape order = k.attr("order").as<Shape>();
        int64_t lanes = k.chip("vector.lanes");
        Tensor meeting = k.alloc("meeting", "global", k.cores, "float32");
        Tensor a = k.alloc("a \\"1\\"\\n\\u00e9", "shared", {4, 3}, x.dtype(), 3);
        Tensor one = k.alloc("one", "register", {}, "float32");
        k.copy(a, x.transpose(order)[{ellipsis, k.core}]);
        k.vector(fn, a, a[Slice(none, none, -1)], a[{Slice(), data.last, none}]);
        k.vector("mad", a, a, k.tiling("steps").at(1).at("by"), data.steps[0].by);
        k.vector("max", a, a, -std::numeric_limits<double>::infinity());
        k.vector("add", a, a, k.attr("absent", lanes + k.tiling("steps").size() + k.tiling_key));
        k.reduce("max", one, a, none);
        k.reduce("sum", one, a.reshape({2, -1, 3}), {0, 1, 2}, true);
        k.copy(meeting[k.core], one);
        k.free(one);
        k.barrier();
        k.copy(a[0][Slice(1, none)], meeting);
        k.vector("neg", a, a);
        k.copy(k.operands().as<std::vector<Tensor>>()[1][k.core], a.T());
        k.require(z.has_value(), "the output is absent");
    }
    BITLINE_KERNEL(kernel)"""

    def kernel(k, x, z):
        meeting = k.alloc("meeting", "global", k.cores, "float32")
        a = k.alloc('a "1"\né', "shared", (4, 3), x.dtype, buffering=3)
        one = k.alloc("one", "register", (), "float32")
        k.copy(a, x.T[..., k.core])
        k.vector("sub", a, a[::-1], a[:, -1, None])
        k.vector("mad", a, a, 0.1, 0.5)
        k.vector("max", a, a, -np.inf)
        k.vector("add", a, a, k.chip.vector.lanes + 2)
        k.reduce("max", one, a, axis=None)
        k.reduce("sum", one, a.reshape(2, -1, 3), axis=(0, 1, 2), accumulate=True)
        k.copy(meeting[k.core], one)
        k.free(one)
        k.barrier()
        k.copy(a[0][1:], meeting)
        k.vector("neg", a, a)
        k.copy(z[k.core], a.T)

    tiling = {"steps": [{"by": 0.5}, {"by": 0.1}], "unused": 7, "last": -1}
    options = {"cores": 2, "tiling": tiling, "attrs": {"fn": "sub", "order": (2, 1, 0)}}
    program = built(from_cpp(written(tmp_path, source)), **options)
    assert file_bytes(program) == file_bytes(built(kernel, **options))
    assert capfd.readouterr() == ("", "core 0 in global\ncore 1 in global\n")


def test_a_failure_is_named_with_its_line(cc, tmp_path):
    lines = [
        "void kernel(Kernel &k, Tensor x, Tensor z) {",
        'Tensor a = k.alloc("a", "shared", x.shape(), x.dtype()); puts("so far");',
        'int mistake = k.attr("mistake");',
        *(f"if (mistake == {n}) {{ {statement} }}" for n, statement in enumerate(MISTAKES)),
        "}",
        "BITLINE_KERNEL(kernel)",
    ]
    path = written(tmp_path, "\n".join(lines), "my kernel.cpp")
    patient = from_cpp(path, timeout_s=60)
    impatient = from_cpp(path, timeout_s=1)
    for number, message in enumerate(MISTAKES.values()):
        kernel = impatient if message == "hangs" else patient
        with pytest.raises(BitlineError, match=message) as raised:
            built(kernel, tiling={"tile": 300}, attrs={"mistake": number})
        line = HEAD.count("\n") + 4 + number
        assert f"{path}, line {line}" in str(raised.value)
        assert "so far" in str(raised.value) or "printed over" in message
        assert (raised.type is DoesNotFit) == ("overflows" in message)
    with pytest.raises(BitlineError, match="takes 2 operands, and the operator has 3"):
        build(patient, "npu-multi", inputs={"x": X, "y": X}, outputs={"z": X})


def test_a_kernel_that_cannot_be_compiled_says_why(cc, tmp_path, monkeypatch):
    path = tmp_path / "kernel.cpp"
    with pytest.raises(BitlineError, match="no such file"):
        from_cpp(path)
    path.write_text("\nint kernel = oops;")
    with pytest.raises(
        BitlineError, match=r"(?s)kernel.cpp:2:.*oops.*ends with BITLINE_KERNEL\S+$"
    ):
        built(from_cpp(path))
    (tmp_path / "my tools").mkdir()
    (compiler := tmp_path / "my tools/c++").symlink_to(shutil.which("c++"))
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(BitlineError, match="oops"):
        built(from_cpp(path))
    compiler.unlink()
    with pytest.raises(BitlineError, match=r"no C\+\+ compiler .* CXX"):
        built(from_cpp(path))


@pytest.mark.parametrize("indices", ["0, 1", "Slice(0, 1), 1"])
def test_indices_without_braces_do_not_compile(cc, tmp_path, indices):
    source = f"void f(Kernel &k, Tensor x, Tensor z) {{ k.copy(z, x[{indices}]); }}"
    with pytest.raises(BitlineError, match=r"unused-value|need braces"):
        built(from_cpp(written(tmp_path, f"{source} BITLINE_KERNEL(f)")))


def test_the_operator_of_the_guide_passes(cli, cc, capsys):
    create(Path("Center"), "c++")
    files = re.findall(
        r"^`(Center/\S+)`:\n\n```\w+\n(.*?)^```", GUIDE.read_text("utf-8"), re.S | re.M
    )
    for name, text in files:
        Path(name).write_text(text)
    runpy.run_path("Center/test_op.py", run_name="__main__")
    assert len(files) == 5 and "Center passes" in capsys.readouterr().out


def test_a_new_project_has_the_bytes_of_a_python_one(cli, cc):
    create(Path("cpp/Axpy").absolute(), "c++")
    create(Path("python/Axpy").absolute(), "python")
    source = Path("cpp/Axpy/kernel.cpp")
    source.write_text(source.read_text().replace("    x = x", '    puts("{"); x = x'))
    programs = []
    for folder in "cpp", "python":
        flags = "-j", f"{folder}/Axpy/op.json", "--chip-version", "npu-multi", "--json"
        flags += "--repo-path", folder, "-w", f"{folder} work"
        found = cli("kernel", *flags, "--tiling-bin", cli("tiling", *flags).json["tiling_bin"]).json
        programs.append(Path(found["program"]).read_bytes())
    assert programs[0] == programs[1]


def test_a_new_project_is_a_custom_operator(cli, cc):
    create(Path("Axpy"), "c++")
    net = Network((1, 4, 6))
    axpy = net.op("Axpy", [net.input, net.op("Relu", [net.input], (1, 4, 6))], (1, 4, 6), alpha=2.0)
    onnx.save(net.model(axpy), "m.onnx")
    np.save("x.npy", x := net.samples(4))
    line = "compile", "m.onnx", "--chip", "npu-micro", "--calib", "x.npy", "-o", "m.blp"
    assert "give the kernel.py" in cli(*line, "--kernels", "Axpy/kernel.cpp", status=2).err
    cli(*line, "--kernels", "Axpy/kernel.py")  # The chip has no floats, so it must be lifted.
    cli("verify", "m.blp", "--model", "m.onnx", "--data", "x.npy", "--kernels", "Axpy/kernel.py")
    (found,) = load("m.blp").run(x).values()
    np.testing.assert_allclose(found, 2 * x + np.maximum(x, 0), atol=0.15)


def test_a_folder_needs_no_python_and_a_kernel_gets_lists_and_scalars(cli, cc):
    Path("ops/op_kernel").mkdir(parents=True)
    source = """void scale(Kernel &k, std::vector<Tensor> rows, std::optional<Tensor> absent,
                           int by, const Tensor &z) {
        k.require(!absent && rows.size() == 2, "these are not the operands");
        Tensor row = k.alloc("row", "shared", 3, "int32");
        k.copy(row, rows[k.core]);
        k.vector("mul", row, row, by);
        k.copy(z[k.core], row);
    }
    BITLINE_KERNEL(scale)
    BITLINE_TILING_STRUCT(Data, int32_t unused;)
    int bitline_tiling(const BitlineContext *, BitlineTiling *tiling) {
        Data data = {};
        tiling->block_dim = 2;
        BITLINE_SET_TILING(tiling, Data, data);
        return 0;
    }"""
    written("ops/op_kernel", source, "scale.cc")
    np.int32([1, 2, 3]).tofile("a")
    np.int32([2, 4, 6] * 2).tofile("z")
    rows = [{"name": n, "dtype": "int32", "shape": [3], "data_file": "a"} for n in "ab"]
    absent = {"name": "c", "dtype": "float", "shape": [], "ignore": True}
    by = {"name": "by", "dtype": "int32", "shape": None, "data_value": 2}
    z = {"name": "z", "dtype": "int32", "shape": [2, 3], "data_file": "z"}
    description = {"op_type": "Scale", "inputs": [rows, absent, by], "outputs": [z]}
    Path("op.json").write_text(json.dumps(description))
    flags = "-j", "op.json", "--chip-version", "npu-multi", "--repo-path", "ops", "--json"
    flags += "--tiling-bin", cli("tiling", *flags).json["tiling_bin"]
    found = cli("kernel", *flags).json
    assert found["ok"] and found["kernel"] == "ops/op_kernel/scale.cc"
    assert "a timeout is above 0" in cli("kernel", *flags, "--timeout", "nan", status=2).err
