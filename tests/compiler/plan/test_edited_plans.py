import json
import random

import numpy as np
import pytest

import bitline


@pytest.fixture
def with_plan(cnn, tmp_path):
    def compile_with(plan, chip):
        (tmp_path / "plan.json").write_text(json.dumps(plan), "utf-8-sig")
        return bitline.compile(cnn[0], chip, calib=cnn[1], plan=tmp_path / "plan.json")

    return compile_with


def plan_of(program):
    return json.loads(str(program._debug.plan))


def outputs(program, x):
    return next(iter(program.run(x, ideal=True).values()))


def convolution(plan):
    return next(s for group in plan["groups"] for s in group if s["layer"] == "conv2")


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_an_unedited_plan_gives_the_same_file(programs, with_plan, chip):
    assert with_plan(plan_of(programs[chip]), chip)._data == programs[chip]._data


def test_an_edit_changes_the_cycles_and_no_result(programs, with_plan, cnn):
    program, plan = programs["npu-edge"], plan_of(programs["npu-edge"])
    convolution(plan)["tile"][1] = 1
    edited = with_plan(plan, "npu-edge")
    assert edited.profile().cycles > program.profile().cycles
    assert np.array_equal(outputs(edited, cnn[1]), outputs(program, cnn[1]))


def ring(plan):
    return next(b for b in plan["buffers"] if b["ring"] and b["tensor"] == "conv0")


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda p: convolution(p).update(core=144), r"\(conv2\) names a core"),
        (lambda p: convolution(p).update(layer="conv_2"), "did you mean 'conv2'"),
        (lambda p: convolution(p).update(tiles=[1]), r"\['tiles'\]"),
        (lambda p: convolution(p).update(buffering="two"), r"\['buffering'\]"),
        (lambda p: convolution(p)["box"][1].__setitem__(1, 2), "do not cover it exactly once"),
        (lambda p: convolution(p)["tile"].__setitem__(1, 99), "tile outside its box"),
        (lambda p: convolution(p)["order"].reverse(), "depth innermost"),
        (lambda p: convolution(p)["sources"].__setitem__(0, 0), "does not hold what it needs"),
        (lambda p: convolution(p)["rects"][0].update(rows=5), "do not hold each of its"),
        (lambda p: convolution(p)["rects"][0].update(column=15), "rect outside"),
        (lambda p: convolution(p).update(next=0), "later stage of its layer"),
        (lambda p: p["groups"][0].reverse(), "comes before a stage that computes its input"),
        (lambda p: ring(p).update(ring=1), "a ring keeps too few rows"),
        (lambda p: ring(p).update(ring=2, barrier=True), "has a barrier, so its ring"),
        (lambda p: p["buffers"][-1].update(ring=1), "the host reads"),
    ],
)
def test_a_bad_plan_is_explained(programs, with_plan, edit, problem):
    plan = plan_of(programs["rram-mesh"])
    edit(plan)
    with pytest.raises(bitline.BitlineError, match=problem):
        with_plan(plan, "rram-mesh")


def test_a_tile_cannot_overwrite_itself_in_a_ring(programs, with_plan):
    plan = plan_of(programs["npu-edge"])
    next(b for b in plan["buffers"] if b["tensor"] == "conv0").update(ring=1)
    with pytest.raises(bitline.BitlineError, match=r"\(conv0\) writes \d+ rows at once"):
        with_plan(plan, "npu-edge")


def numbers(value):
    """Each number in a Plan, as its container and its key."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from numbers(item)
        elif not isinstance(item, str):
            yield value, key


@pytest.mark.long
@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_any_slip_is_refused_or_harmless(programs, with_plan, cnn, chip):
    rng, wanted, accepted = random.Random(0), outputs(programs[chip], cnn[1]), 0
    for _ in range(80):
        plan = plan_of(programs[chip])
        container, key = rng.choice(list(numbers(plan)))
        old = container[key]
        container[key] = (
            not old
            if isinstance(old, bool)
            else rng.choice([0, 1, 2, (old or 0) - 1, (old or 0) + 1])
        )
        try:
            program = with_plan(plan, chip)
        except bitline.BitlineError:
            continue
        accepted += 1
        assert np.array_equal(outputs(program, cnn[1]), wanted), (key, old, container)
    assert 10 < accepted < 70
