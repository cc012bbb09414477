"""What a refusal advises works when it is followed."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from bitline._base.units import parse_bytes, show_shortage

SMALL_ARRAYS = "--set mesh=1,1 --set matrix.arrays=1 --set matrix.rows=32"


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize(
    "chip",
    [
        f"rram-mesh {SMALL_ARRAYS}",
        f"rram-mesh {SMALL_ARRAYS} --set single_issue=true",
        f"rram-mesh {SMALL_ARRAYS} --set memory.shared.size=64",
        "rram-mesh --set matrix.arrays=1 --set matrix.rows=32 --cores 1,1,1,1",
        "npu-micro --set memory.shared.size=128 --set memory.global.size=512",
    ],
)
def test_a_model_fits_with_the_flags_that_its_refusal_gives(bitline, chip):
    line = f"compile m.onnx --calib data.npz -o m.blp --chip {chip}"
    flags = bitline(line, status=2).err.partition("it fits with ")[2].strip()
    assert re.fullmatch(r"(--set \S+ ?)+", flags)
    bitline(f"{line} {flags}")


def test_a_need_as_it_is_printed_is_enough_and_is_more_than_there_is():
    sizes = np.exp2(np.random.default_rng(0).uniform(1, 40, 2000)).astype(int).tolist()
    for size in 74302, 1 << 20, *sizes:
        needed, present = show_shortage(size, size - 1)
        assert needed != present and size <= parse_bytes(needed) <= 1.001 * size


def test_a_very_large_model_gets_an_estimate_without_a_trial(bitline):
    sizes = {"n_embd": 4096, "n_head": 32, "n_layer": 32, "n_positions": 1024, "vocab_size": 32000}
    Path("config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    err = bitline("compile config.json --chip rram-mesh --timing-only -o m.blp", status=2).err
    assert re.search(r"; try --set chips=\d+$", err)
