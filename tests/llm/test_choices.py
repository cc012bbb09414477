"""Few bits, `--layers`, `--max-error` and analog strategies for decoders, and their checker."""

from dataclasses import replace

import pytest
import torch
from decoders import assert_gives_the_scores, decoder, tokens

from bitline import BitlineError, BitlineWarning, load_chip
from bitline.compiler.llm import planner
from bitline.compiler.llm.check import check_layout
from bitline.compiler.llm.forms import Wishes, first_forms
from bitline.compiler.llm.layout import Job
from bitline.compiler.llm.source import open_source
from bitline.explore.verify_language import verify_language
from bitline.hardware.isa.instructions import Matmul

IDS = tokens(2, 40, seed=3)


def forms(program):
    lines = program._debug.text("graph").splitlines()[1:]
    return {line.split("'")[1]: line.partition("# ")[2] for line in lines}


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """As in trained models, a few weights of each matrix are far larger than the rest."""
    model = decoder(
        tmp_path_factory.mktemp("spiky"), "llama", hidden_size=64, intermediate_size=128
    )
    for value in model.module.parameters():
        if value.ndim == 2:
            value.data *= torch.where(torch.rand(value.shape) < 0.02, 5.0, 0.7)
    model.module.save_pretrained(model.folder)
    return model


def test_rotations_save_few_bits_from_outliers(spiky):
    rotated, plain = (spiky.compile(weight_bits=4, disable=off) for off in ([], ["rotate"]))
    assert_gives_the_scores(spiky, rotated, limit=0.45)
    assert spiky.error(rotated, IDS) < 0.8 * spiky.error(plain, IDS)


def test_extra_bits_go_to_the_matrices_that_matter(tmp_path):
    """The first layer adds next to nothing to the residual stream."""
    sizes = {"hidden_size": 384, "intermediate_size": 512, "num_attention_heads": 6}
    model = decoder(tmp_path, "llama", **sizes)
    first = model.module.model.layers[0]
    first.mlp.down_proj.weight.data /= 1000
    first.self_attn.o_proj.weight.data /= 1000
    model.module.save_pretrained(tmp_path)
    four, eight = (model.compile("npu-edge", weight_bits=n, max_error="inf") for n in (4, 8))
    raised = {name for name, form in forms(four).items() if not form.startswith("4")}
    assert raised and not any(name.startswith("layer0") for name in raised)
    weights = open_source(tmp_path, with_weights=False).config.weights
    saved_bits = 8 * (eight._binary.constants_end - four._binary.constants_end) / weights
    assert 3.7 < saved_bits < 4  # beside 0.3 bits of scales, which both have


def test_choices_by_layer(models):
    layers = {"*.down": {"weight_bits": 3}, "layer0.down": {"weight_bits": 6}}
    layers["head"] = {"precision": "int16", "rotate": True}
    program = models["llama"].compile(layers=layers)
    found = {name: form.rpartition(", smoothing")[0] for name, form in forms(program).items()}
    assert found["layer0.down"] == "6 bits, rotated" and found["layer1.down"] == "3 bits, rotated"
    assert found["head"] == "8 bits, rotated, int16 inputs" and found["layer1.up"] == "8 bits"
    assert_gives_the_scores(models["llama"], program, limit=0.3)
    assert program.profile().macs == models["llama"].compile().profile().macs


@pytest.mark.parametrize("chip", ["sram-cim", "npu-multi"])
def test_a_tight_bound_raises_precision_and_a_miss_is_told(spiky, chip):
    usual = spiky.compile(chip)
    assert usual._debug.info.output_error == pytest.approx(spiky.error(usual, IDS), rel=0.4)
    with pytest.warns(BitlineWarning, match="beyond --max-error 0.001"):
        tight = spiky.compile(chip, max_error=0.001)
    assert "used rotations and 16-bit inputs" in " ".join(tight._debug.info.notes)
    assert spiky.error(tight, IDS) < 0.8 * spiky.error(usual, IDS)


def test_automatic_bits_follow_the_bound(models):
    programs = [models["gpt2"].compile(weight_bits="auto", max_error=x) for x in (0.3, 0.08)]
    assert programs[0].profile().cells_used < programs[1].profile().cells_used
    assert programs[1].profile().cells_used < models["gpt2"].compile().profile().cells_used
    assert [x._debug.info.output_error < bound for x, bound in zip(programs, (0.3, 0.08))] == [
        True
    ] * 2


def rects(program, layer):
    tag = program._debug.info.layer_names.index(layer)
    steps = (step for queue in program._binary.code.queues for step in queue.body)
    return [rect for x in steps if isinstance(x, Matmul) and x.layer == tag for rect in x.rects]


def test_spare_arrays_take_copies_by_default(models):
    model = models["gpt2"]
    fast, usual = (model.compile("pcm-64", max_error=bound) for bound in ("inf", None))
    assert usual.profile().cells_used > fast.profile().cells_used
    errors = [model.error(program, IDS, age="1d") for program in (fast, usual)]
    assert errors[1] < 0.7 * errors[0]
    with pytest.warns(BitlineWarning, match=r"arrays of '.*--set chips=\d"):
        model.compile("pcm-64", {"mesh": [5, 2]})


def test_analog_strategies_by_layer(models):
    layers = {"head": {"digital": True}, "*.up": {"replicate": 3, "pn": True, "high-bit": True}}
    model = models["llama"]
    program = model.compile("pcm-64", layers=layers, max_error="inf")
    assert {(x.across, x.signs) for x in rects(program, "layer1.up")} == {(3, 2)}
    assert not rects(program, "head") and rects(program, "layer1.down")
    assert_gives_the_scores(model, program)
    assert model.error(program, IDS) < model.error(model.compile("pcm-64", max_error="inf"), IDS)


def test_explain_ranks_the_matrices(models):
    layers = {"*": {"replicate": 16}, "layer1.up": {"replicate": 1}}
    program = models["llama"].compile("pcm-64", layers=layers, max_error="inf")
    explained = program.evaluate(IDS, age="1d", explain=True)
    assert max(explained.layers, key=lambda x: x.output_error).name == "layer1.up"


def test_verify_names_the_first_layer_that_differs(copy):
    program = copy.compile()
    copy.module.transformer.h[1].attn.c_proj.weight.data *= -1
    try:
        copy.module.save_pretrained(copy.folder)
    finally:
        copy.module.transformer.h[1].attn.c_proj.weight.data *= -1
    check = verify_language(program._chip, program._debug, str(copy.folder), IDS)[0]
    assert check.first_difference == "layer1.out"


def with_block(layout, name, **changes):
    first, *rest = layout.slabs[name]
    blocks = replace(first.blocks[0], **changes), *first.blocks[1:]
    return replace(layout, slabs=layout.slabs | {name: [replace(first, blocks=blocks), *rest]})


def parted(layout):
    first, *rest = layout.slabs["layer0.up"]
    halves = [replace(first, outputs=span) for span in ((0, 1), (1, first.outputs[1]))]
    return replace(layout, slabs=layout.slabs | {"layer0.up": halves + rest})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: replace(x, slabs=x.slabs | {"head": x.slabs["head"][1:]}), "each output once"),
        (lambda x: with_block(x, "head", inputs=(1, 48)), "each input once"),
        (lambda x: with_block(x, "head", core=0), "also serves 'layer0.qkv'"),
        (lambda x: with_block(x, "head", core=64), "no core 64"),
        (lambda x: with_block(x, "head", array=1), "beyond the arrays"),
        (lambda x: with_block(x, "head", streamed=True), "cannot be rewritten"),
        (parted, "parts a gate from its value"),
        (lambda x: replace(x, tokens=1000), "do not fit in `register`"),
        (lambda x: replace(x, ring=x.ring - 1), "overwrite keys"),
        (lambda x: replace(x, caches=[x.caches[0][:1], x.caches[1]]), "1 caches for 2 heads"),
        (lambda x: replace(x, homes=x.homes[1:]), "one home"),
    ],
)
def test_the_checker_finds_a_spoilt_layout(tmp_path, spoil, message):
    decoder(tmp_path, "mistral", sliding_window=4)
    config = open_source(tmp_path, with_weights=False).config
    job = Job(config, load_chip("pcm-64"), first_forms(config, Wishes()), 64)
    (layout,) = next(planner.layouts(job))
    check_layout(job, layout)
    with pytest.raises(BitlineError, match=message):
        check_layout(job, spoil(layout))
