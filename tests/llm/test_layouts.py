"""Wherever weights and caches lie, a program gives its model's scores."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from decoders import (
    CONTEXT,
    assert_gives_the_scores,
    continued,
    decoder,
    generator,
    new_tokens,
    tokens,
)

import bitline
from bitline.compiler.llm import choosing, planner, shards
from bitline.compiler.llm.forms import Wishes, first_forms
from bitline.compiler.llm.layout import Job
from bitline.compiler.llm.source import open_source
from bitline.hardware.isa.instructions import Setw
from bitline.hardware.isa.language import Run
from bitline.runtime.generation.session import open_session
from bitline.sim.timing.overlap import Launched

SMALL = {"mesh": [2, 2], "matrix.arrays": 8, "matrix.rows": 32, "matrix.cols": 128}
ANALOG = {"mesh": [3, 3], "matrix.arrays": 4, "matrix.rows": 64, "matrix.cols": 128}
CHIPS = {
    "resident": ("sram-cim", {}),
    "streamed": ("sram-cim", SMALL),
    "one array": ("sram-cim", {"mesh": [1, 1], "matrix.arrays": 1, "contexts": 1}),
    "many chips": ("sram-cim", SMALL | {"chips": 8, "memory.global.bytes_per_cycle": 2}),
    "too few chips": ("sram-cim", SMALL | {"chips": 2}),
    "odd arrays": ("sram-cim", {"matrix.arrays": 5, "matrix.rows": 20, "matrix.cols": 56}),
    "small memories": ("sram-cim", {"memory.shared.size": 8192, "memory.register.size": 1024}),
    "npu-edge": ("npu-edge", {}),
    "npu-multi": ("npu-multi", {}),
    "small systolic": ("npu-edge", {"memory.shared.size": 8192}),
    "rram-mesh": ("rram-mesh", {}),
    "pcm-64": ("pcm-64", {}),
    "analog streamed": ("pcm-64", ANALOG | {"mesh": [3, 1], "matrix.write_cycles": 1}),
}


def layout_of(program):
    return json.loads(program._debug.text("plan"))


def stretches(program):
    return [own for layer in layout_of(program)["caches"] for own in layer]


def rewrites(program):
    return any(isinstance(step, Setw) for q in program._binary.code.queues for step in q.body)


@pytest.mark.long_cases(keep_every=7)
@pytest.mark.parametrize("chip", CHIPS)
def test_scores_are_those_of_transformers(model, chip):
    program = model.compile(*CHIPS[chip])
    assert_gives_the_scores(model, program)
    assert rewrites(program) == (
        chip.endswith(("streamed", "one array", "odd arrays", "few chips"))
    )


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize("chip", ["resident", "streamed", "npu-multi", "rram-mesh"])
def test_four_bits_cost_accuracy_and_halve_the_weights(model, chip):
    four, eight = (model.compile(*CHIPS[chip], weight_bits=bits) for bits in (4, 8))
    assert_gives_the_scores(model, four, limit=0.45)
    assert model.error(four, tokens(2, 16)) > model.error(eight, tokens(2, 16), ideal=True)
    small, large = four.profile(), eight.profile()
    if chip in ("resident", "rram-mesh"):
        assert small.arrays_used < 0.7 * large.arrays_used
    else:
        assert small.energy_by_part_uj["global"] < 0.7 * large.energy_by_part_uj["global"]


def apart_from_the_weights(program):
    """Returns the profile without what follows the weights: the cells' energy, and the trim's."""
    figures = asdict(program.profile())
    del figures["activity"], figures["energy_by_part_uj"]["matrix"]
    del figures["energy_uj"], figures["energy_range_uj"]
    del figures["programming_uj"], figures["break_even_inferences"]
    for layer in figures["layers"]:
        del layer["energy_uj"]
    return figures


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", ["streamed", "many chips", "npu-multi", "analog streamed"])
def test_timing_only_gives_the_same_figures(model, chip):
    real, bare = (
        model.compile(*CHIPS[chip], timing_only=only, max_error="inf") for only in (False, True)
    )
    assert apart_from_the_weights(bare) == apart_from_the_weights(real)
    assert not bare._binary.images and not bare._binary.constants_end


@pytest.mark.parametrize("split", ["by layer", "within layers"])
def test_each_split_over_chips(model, split, monkeypatch):
    def ranked(_, rivals):
        return [x for x in rivals if x.split == split and not x.streamed_weights]

    monkeypatch.setattr(choosing, "_ranked", ranked)
    program = model.compile("sram-cim", {"chips": 3, "mesh": [3, 1], "matrix.arrays": 8})
    assert layout_of(program)["split"] == split and not rewrites(program)
    assert len({core // 3 for core, _ in program._binary.images}) > 1
    assert_gives_the_scores(model, program)


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize(("mesh", "scope"), [([8, 8], "shared"), ([1, 1], "global")])
def test_a_long_cache_is_cut_into_stretches(model, mesh, scope):
    program = model.compile("sram-cim", {"mesh": mesh, "memory.shared.size": 8192}, context=200)
    assert min(map(len, stretches(program))) > 1
    assert {stretch["scope"] for own in stretches(program) for stretch in own} == {scope}
    assert_gives_the_scores(model, program)


@pytest.mark.parametrize("context", [1, 2, 33])
def test_short_contexts(model, context):
    assert_gives_the_scores(model, model.compile(context=context), limit=0.07)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("chip", ["streamed", "npu-multi"])
def test_other_widths_are_timed_alike_without_weights(model, chip):
    program = model.compile(*CHIPS[chip], weight_bits=6)
    timed = model.compile(*CHIPS[chip], weight_bits=6, timing_only=True)
    assert_gives_the_scores(model, program, limit=0.2)
    assert timed.profile().cycles == program.profile().cycles


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("chip", ["resident", "streamed", "odd arrays", "npu-multi"])
def test_odd_sizes(tmp_path, chip, bits):
    sizes = {"n_embd": 35, "n_head": 5, "n_inner": 67, "n_layer": 1, "vocab_size": 301}
    model = decoder(tmp_path, "gpt2", **sizes)
    program = model.compile(*CHIPS[chip], weight_bits=bits)
    assert_gives_the_scores(model, program, limit=0.05 if bits == 8 else 0.45)


def test_generating_from_the_cache_equals_recomputing_the_prefix(model):
    program, prompt = model.compile(), tokens(5)
    text = [*prompt, *new_tokens(program, prompt, CONTEXT - 4)]
    assert len(text) == CONTEXT + 1 and len(set(text[5:])) > 2
    for place in range(5, len(text)):
        assert program.run(text[:place])["logits"][-1].argmax() == text[place]


def speed_after(program, prompt_tokens):
    continued(made := generator(program), [tokens(prompt_tokens)], 2)
    return made.speed()


def test_a_later_token_and_a_longer_prompt_take_longer(model):
    program = model.compile(context=256)
    early, late = speed_after(program, 2), speed_after(program, 255)
    assert late.tokens_per_s < early.tokens_per_s
    assert late.energy_per_token_uj > early.energy_per_token_uj
    assert early.first_token_ms < late.first_token_ms < 255e3 / early.tokens_per_s
    assert late.tokens_per_s == pytest.approx(program.profile().throughput_per_s)


def test_resident_weights_beat_streamed_ones(model):
    profiles = [
        model.compile(
            "sram-cim", SMALL | {"chips": n, "memory.global.bytes_per_cycle": 2}
        ).profile()
        for n in (1, 8)
    ]
    assert profiles[1].cycles < profiles[0].cycles / 2
    assert all(found.bound_cycles <= found.cycles for found in profiles)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"batch": 4}])
def test_a_longer_chain_is_never_slower(models, options):
    """Six hold the weights. With links so slow, it is better to stream some than to use them."""
    rates = {}
    for delay in 200, 20_000:
        chips = (SMALL | {"chips": n, "chip_link.latency_cycles": delay} for n in (1, 2, 5, 6, 9))
        programs = (
            models["gpt2"].compile("sram-cim", x, timing_only=True, **options) for x in chips
        )
        rates[delay] = [program.profile().throughput_per_s for program in programs]
        assert rates[delay] == sorted(rates[delay])
    assert rates[200][-1] >= rates[200][0] and rates[20_000][-1] == rates[20_000][0]


def test_a_prompts_launches_overlap_along_a_chain(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "_ranked", lambda _, rivals: rivals[:1])
    model = decoder(tmp_path, "llama", num_hidden_layers=6)
    program = model.compile("sram-cim", SMALL | {"chips": 16}, context=256, timing_only=True)
    chip, launches = program._chip, program._binary.launches
    each = [Launched(launches.of_runs(x, False)) for x in launches.packed([Run(0, 0, 256)])]
    overlapped, apart = (chip.timer.in_turn(each, n, chip.activities)[0] for n in (None, 1))
    assert apart == sum(chip.timer.cycles(x.parameters) for x in each)
    assert apart / len(each) < overlapped < apart / 3


def test_compiling_twice_gives_the_same_file(model):
    assert model.compile()._data == model.compile()._data


def test_analog_errors_follow_the_seed_and_not_the_batch(model):
    program, ids = model.compile("pcm-64"), tokens(3, 12)
    assert model.error(program, ids, ideal=True) < model.error(program, ids) < 0.6
    first, again, other = (
        program.run(ids, seed=seed, threads=threads)["logits"]
        for seed, threads in ((1, 1), (1, 2), (2, 1))
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_loaded_arrays_age_and_rewritten_ones_do_not(models):
    program = models["gpt2"].compile(*CHIPS["analog streamed"])
    chip, ids = program._chip, tokens(1, 8)
    assert program._binary.images and rewrites(program)
    with pytest.warns(bitline.BitlineWarning, match="only the arrays that are programmed at load"):
        old = program._conditions(None, False, 0, "1y")
    tags = [program._debug.info.layer_names.index(name) for name in ("layer0.qkv", "head")]
    for tag, ages in zip(tags, (True, False)):
        young, aged = (
            next(open_session(chip, np.arange(1), chip.analog(own)).feed(ids, with_scores=True))
            for own in (replace(old, age_s=age, layers=frozenset([tag])) for age in (0, old.age_s))
        )
        assert np.array_equal(young, aged) != ages


def test_layers_are_packed_where_they_cannot_be_spread(tmp_path):
    decoder(tmp_path, "gpt2", n_embd=48, n_inner=500, vocab_size=1000)
    config = open_source(tmp_path, with_weights=False).config
    small = {"mesh": [1, 1], "matrix.arrays": 3, "matrix.cols": 64}
    job = Job(config, bitline.load_chip("sram-cim", small), first_forms(config, Wishes()), 8)
    chip = bitline.load_chip("sram-cim", small | {"chips": shards.least_chips(job, 8)})
    assert not next(planner.layouts(replace(job, chip=chip)))[0].streamed_weights


def test_weights_that_fit_no_fixed_arrays_name_the_chips_that_would_do(model):
    small = ANALOG | {"mesh": [1, 1]}
    with pytest.raises(bitline.BitlineError, match=r"do not fit.*--set chips=(\d+)") as error:
        model.compile("pcm-64", small)
    least = int(str(error.value).rpartition("=")[2].rstrip(")"))
    assert_gives_the_scores(model, model.compile("pcm-64", small | {"chips": least}))
