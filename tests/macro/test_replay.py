import numpy as np
import pytest

import bitline
from bitline.macro.checks.behaviour import verilog_against_chip
from bitline.macro.checks.patterns import patterns
from bitline.macro.checks.replay import Replay, replayed


def simulated(folder, macro, products):
    return verilog_against_chip(macro, (folder / "macro.v").read_text(), products, "", "")


@pytest.mark.parametrize("seed", range(12))
def test_any_chip_s_verilog_equals_the_virtual_chip(built, seed):
    random = np.random.default_rng(seed)

    def pick(low, high):
        return int(random.integers(low, high + 1))

    keys = {"cell_bits": pick(1, 8), "input_bits": pick(1, 8), "read_cycles": pick(1, 3)}
    keys |= {"write_cycles": pick(0, 2), "differential": bool(pick(0, 1))}
    keys |= {"dac.bits": pick(2, 8), "dac.signed": bool(pick(0, 1)), "adc.bits": pick(1, 12)}
    keys |= {"adc.count": pick(1, 4), "adc.cycles": pick(0, 3), "adc.all_columns": not pick(0, 2)}
    keys["weight_bits"] = 4 if keys["differential"] and pick(0, 1) else 8
    folder, macro = built(("sram-cim", "rram-mesh")[seed % 2], pick(1, 20), pick(16, 30), keys)
    check = simulated(folder, macro, patterns(macro.chip, seed))
    assert check.ok, check.faults


def test_a_layer_of_resnet8_takes_the_profile_s_cycles(built, workloads, tmp_path):
    folder, macro = built("sram-cim", 256, 256)
    data = workloads / "data/cifar10/calib.npz"
    model = workloads / "models/mlperf_tiny/resnet8_cifar10_int8.tflite"
    program = bitline.compile(model, bitline.load_chip(macro.chip, {"mesh": [2, 2]}))
    program.save(tmp_path / "p.blp")
    *convolutions, _ = (own for own in program.profile().layers if own.matrix_cycles)
    timed = min(convolutions, key=lambda own: own.energy_uj)
    layer = replayed(macro.chip, Replay(tmp_path / "p.blp", data, timed.name))
    check = simulated(folder, macro, layer.products)
    assert check.ok and check.figures["sums"] == 8 * 8 * 64
    # The layer's copies have equal shares of its vectors, and work at once.
    assert check.figures["cycles"] == timed.matrix_cycles * len(layer.products)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("chip", "keys", "enable"),
    [
        ("sram-cim", {}, []),
        ("rram-mesh", {"differential": False}, []),
        ("pcm-64", {"arrays": 8, "adc.noise": 0.1}, ["pn", "high-bit"]),
    ],
)
def test_each_layer_of_a_program_replays(built, cnn, tmp_path, chip, keys, enable):
    (folder, macro), (model, x) = built(chip, 48, 32, keys), cnn
    program = bitline.compile(model, macro.chip, calib=x, enable=enable)
    program.save(tmp_path / "p.blp")
    np.save(tmp_path / "x.npy", x)
    names = [own.name for own in program.profile().layers if own.matrix_cycles]
    assert len(names) > 1
    for name in names:
        layer = replayed(macro.chip, Replay(tmp_path / "p.blp", tmp_path / "x.npy", name, 4))
        check = simulated(folder, macro, layer.products)
        assert check.ok and any(p.sums.any() for p in layer.products), check.faults


def test_the_command_replays_or_says_why_not(built, command, cnn, programs, tmp_path):
    folder, macro = built("pcm-64", 16, 16)
    np.save(tmp_path / "x.npy", cnn[1])
    words = "verify", folder, "--program", tmp_path / "p.blp", "--input", tmp_path / "x.npy"
    programs["rram-mesh"].save(tmp_path / "p.blp")
    assert "matrix.rows is 128, not 16" in command(*words, status=2)
    bitline.compile(cnn[0], macro.chip, calib=cnn[1]).save(tmp_path / "p.blp")
    assert "unknown layer on arrays 'none'" in command(*words, "--layer", "none", status=2)
    last = command(*words, "--vectors", 1, "--json")["checks"][-1]
    assert (last["name"], last["ok"], last["figures"]["vectors"]) == ("replayed layer", True, 1)
