"""A profile's figures come from the binary, whatever its debug section says."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from decoders import CONTEXT, VOCABULARY, decoder
from networks import Network

import bitline as api
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.disassemble import disassemble
from bitline.hardware.isa.instructions import Matmul


def edited(program, edit):
    code = assemble(edit(disassemble(program._binary.code)))
    return pack(replace(program._binary, code=code), program._debug.blobs)


def without_words(figures):
    """A profile, less the names and the reasons that only the debug section has."""
    layers = [layer | {"name": None} for layer in figures["layers"]]
    host_ops = [op | {"reason": None} for op in figures["host_ops"]]
    return figures | {"layers": layers, "host_ops": host_ops}


@pytest.fixture(scope="module")
def hosted():
    """A program whose host does a determinant and a product of integers."""
    net = Network((1, 8))
    square = net.op("Reshape", [net.dense(net.input, 16), net.constant([4, 4])], (4, 4))
    rows = net.op("NonZero", [square], ())
    rows = net.op("Cast", [rows], (), to=1)
    gram = net.op("MatMul", [rows, net.op("Transpose", [rows], ())], (2, 2))
    model = net.model(net.op("Det", [square], ()), gram)
    return api.compile(model, "npu-edge", calib=net.samples(8))


@pytest.mark.parametrize("section", ["none", "broken", "another's"])
@pytest.mark.parametrize("name", ["rram-mesh", "hosted"])
def test_no_figure_depends_on_the_debug_section(bitline, programs, hosted, name, section):
    program, other = programs["rram-mesh"], hosted
    if name == "hosted":
        program, other = other, program
    blobs = {"none": [], "broken": [b"{}"], "another's": other._debug.blobs}[section]
    Path("p.blp").write_bytes(pack(program._binary, blobs))
    figures = bitline("profile p.blp --json --trace trace.json").json
    assert without_words(figures) == without_words(asdict(program.profile()))
    assert (figures["macs"] > figures["macs_on_chip"]) == (name == "hosted")
    assert all(re.fullmatch(r"layer \d+", layer["name"]) for layer in figures["layers"])
    bitline("report p.blp -o p.html")
    assert "conv0" not in Path("p.html").read_text("utf-8")
    assert f"{figures['macs']:,}" in api.load("p.blp")._repr_html_()
    assert "debug section" in bitline("inspect p.blp --stage graph", status=2).err


@pytest.mark.parametrize("chip", ["npu-edge", "sram-cim", "flash-tiny"])
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_macs_are_the_model_s_however_the_chip_does_them(chip, precision):
    net = Network((1, 4, 8, 8))
    y = net.conv(net.conv(net.input, 4, group=4), 6, dilations=(2, 2))
    options = {"enable": ["multi-point"], "layers": {"conv1": {"precision": precision}}}
    program = api.compile(net.model(y), chip, calib=net.samples(4), **options)
    macs = 8 * 8 * 3 * 3 * (4 + 4 * 6)
    assert program._chip.trace.macs.sum() > macs == program.profile().macs


def test_the_bound_counts_each_weight_once():
    """The flash of npu-micro gives a byte a cycle, and a second use of a weight needs no more."""
    net = Network((1, 64))
    weights = net.normal(64, 64)
    y = net.op("Relu", [net.op("MatMul", [net.input, weights], (1, 64))], (1, 64))
    model = net.model(net.op("MatMul", [y, weights], (1, 64)))
    figures = api.compile(model, "npu-micro", calib=net.samples(40)).profile()
    assert (figures.macs, figures.bound_cycles) == (2 * 64 * 64, 64 * 64)


def test_edited_code_changes_the_macs():
    net = Network((1, 16))
    program = api.compile(net.model(net.dense(net.input, 8)), "sram-cim", calib=net.samples(8))
    (step,) = (x for q in program._binary.code.queues for x in q.body if isinstance(x, Matmul))
    assert (step.rects[0].rows, program.profile().macs) == (16, 16 * 8)
    fewer = edited(program, lambda text: text.replace("rect(0, 0, 0, 16,", "rect(0, 0, 0, 4,"))
    assert api.Program(fewer).profile().macs == 4 * 8


def test_a_language_model_s_macs_are_its_weights_and_its_attention(tmp_path):
    width, layers = 48, 2
    weights = layers * 12 * width * width + VOCABULARY * width
    program = decoder(tmp_path, "gpt2").compile("npu-edge", calib=None, timing_only=True)
    figures = api.Program(pack(program._binary, [])).profile()
    assert figures.macs == weights + layers * 2 * width * CONTEXT
    assert figures.bound_cycles == pytest.approx(weights / 8, rel=0.01)  # of 8 bytes a cycle


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"(MATMUL .*), waits=\[[^]]*\]", r"\1", "race on|unwritten memory"),
        (r"(WRITE .*)slot=0", r"\1slot=9", "tensor 9, which nothing has made"),
        (r"(READ .*)slot=\d+", r"\1slot=9", "which nothing has made"),
        (r"(READ .*)size=\[1, 5\]", r"\1size=[1, 4]", "has 4|got"),
    ],
)
def test_a_program_that_faults_when_run_has_no_figures(bitline, programs, old, new, message):
    Path("p.blp").write_bytes(edited(programs["npu-edge"], lambda text: re.sub(old, new, text)))
    for line in "run p.blp --input data.npz -o y.npz", "profile p.blp", "report p.blp -o p.html":
        assert re.search(message, bitline(line, status=2).err)
    assert not Path("p.html").exists()


def test_a_segment_that_the_host_cannot_load_has_no_figures(hosted):
    broken = replace(hosted._binary, host_models=(b"\xff",) * len(hosted._binary.host_models))
    with pytest.raises(api.BitlineError, match="ONNX Runtime failed"):
        api.Program(pack(broken, [])).profile()
