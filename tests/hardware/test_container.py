import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from checks import assert_binary_equals_graph

import bitline
from bitline.compiler.graph.text import graph_text
from bitline.demo import digits
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack
from bitline.runtime.generation.replies import replies
from bitline.runtime.generation.rules import Sampling
from bitline.runtime.generation.session import tokenizer_of
from bitline.runtime.generation.tokens import Generator, Prompt

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh", "pcm-64"])
def test_a_program_from_an_earlier_release_opens_whole(chip):
    """These files are never made again: each stands for all that users have stored."""
    program, (x, y) = bitline.load(STORED / f"digits-{chip}-1.blp"), digits()[1]
    assert (program.run(x, ideal=True)["scores"].argmax(axis=1) == y).mean() > 0.98
    assert (program.run(x)["scores"].argmax(axis=1) == y).mean() > 0.95
    assert_binary_equals_graph(program, x, limit=3)
    figures = program.profile()
    assert figures.macs == 49_344 and not figures.layers[0].name.startswith("layer ")
    assert "Contract" in graph_text(program._debug.graph)
    stored = np.load(STORED / "digits-outputs-1.npz")
    assert np.array_equal(program.run(stored["x"], ideal=True)["scores"], stored[chip])
    # Another processor may round a current to the next step, and another seed moves far more.
    same, other = (
        program.run(stored["x"], seed=s)["scores"] - stored[f"{chip}, seed 3"] for s in (3, 4)
    )
    assert np.abs(same).mean() <= np.abs(other).mean() / 2


def test_a_language_model_from_an_earlier_release_generates():
    """A tiny Llama that was trained on this sentence alone. Some of its weights stream."""
    program = bitline.load(STORED / "llama-sram-cim-1.blp")
    tokenizer = tokenizer_of(program._binary)
    prompt = Prompt(tokenizer.encode("the chip reads", marked=True).tolist())
    (reply,) = replies(Generator(program._chip, None, Sampling()), tokenizer, [prompt], 32, ())
    assert reply.text == " a token and writes the weight of a core."
    assert program.profile().cycles > 0 and "layer0.qkv" in program._debug.text("graph")


def test_every_cut_and_flipped_bit_is_noticed(programs):
    data, rng = programs["npu-edge"]._data, random.Random(0)
    for place in [*range(40), *rng.sample(range(len(data)), 100)]:
        flipped = bytearray(data)
        flipped[place] ^= 1 << rng.randrange(8)
        for broken in data[:place], bytes(flipped):
            with pytest.raises(
                bitline.BitlineError, match=r"cut short|corrupt|not a Bitline|empty"
            ):
                bitline.Program(broken)


def test_assembly_errors_give_the_line_and_the_nearest_name():
    with pytest.raises(bitline.BitlineError, match=r"line 3: .*did you mean 'MATMUL'"):
        assemble("QUEUE engine='matrix'\r\n\r\n  MATMULL groups=0")


def test_equal_arrays_are_stored_once(programs):
    binary = programs["rram-mesh"]._binary
    image = np.zeros(len(next(iter(binary.images.values()))), np.uint8).tobytes()
    alike = replace(binary, images=dict.fromkeys(binary.images, image))
    saved = len(pack(binary, [])) - len(pack(alike, []))
    assert saved >= (len(set(binary.images.values())) - 1) * len(image)
