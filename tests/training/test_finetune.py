"""`bitline finetune` from the command line: its result, its checkpoints and its refusals."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import small_cnn
from remembering import TIED, causal, cell, normal, only

import bitline
from bitline.cli.main import main
from bitline.compiler.frontend.trained import read_trained, write_trained
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.op import Constant
from bitline.demo import MODEL

torch = pytest.importorskip("torch")
from bitline.training import loop  # noqa: E402

SMALL = "--chip pcm-64 --cores 0,0,1,1 --disable replicate --disable digital --max-error inf"
QUICK = f"finetune m.onnx {SMALL} --data data.npz -o m.blp --steps 6"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a line in a folder with m.onnx and data.npz, and gives its output and its errors."""
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn()[0], "m.onnx")
    np.savez("data.npz", x=normal(40, 3, 10, 10))

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split(" "))
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return printed

    return run


def test_it_lowers_the_binarys_error_on_new_samples_at_no_cost(command, images):
    train, x = images
    np.savez("data.npz", x=train)
    flags = f"{SMALL} --set matrix.device.programming_sigma=0.15"
    line = f"finetune {MODEL} {flags} --data data.npz --calib data.npz -o m.blp --steps 80 --age 1d"
    result = json.loads(command(f"{line} --save-model m.blt --json").out)
    assert result["improved"] and (result["samples"], result["held_back"]) == (360, 40)
    command(f"compile {MODEL} {flags} --calib data.npz -o first.blp")
    trained, first = bitline.load("m.blp"), bitline.load("first.blp")
    wanted = only(first.run(x, ideal=True))

    def error(program):
        runs = [only(program.run(x, seed=seed, age="1d")) for seed in range(4)]
        return np.linalg.norm(np.array(runs) - wanted)

    assert error(trained) < 0.9 * error(first)
    assert trained._debug.plan == first._debug.plan
    assert trained.profile().cycles == first.profile().cycles
    assert "All checks pass" in command("verify m.blp --model m.blt --data data.npz --limit 2").out
    assert not Path("m.blp.checkpoint").exists()


def test_the_untrained_model_verifies_its_program_though_compiling_rewrote_it(command, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    torch.onnx.export(layer, (torch.zeros(1, 6, 8),), "m.onnx", input_names=["x"], verbose=False)
    np.savez("data.npz", x=normal(40, 6, 8))
    monkeypatch.setattr(loop, "share_of_rate", lambda *_: 1000)
    line = "finetune m.onnx --chip npu-edge --data data.npz -o m.blp --steps 2 --save-model m.blt"
    assert "without training" in command(line).out
    verify = "verify m.blp --model m.blt --data data.npz --limit 2"
    assert "All checks pass" in command(verify).out

    model = read_trained("m.blt")
    weights = next(node.inputs[1] for node in model.graph.nodes if isinstance(node.op, Contract))
    changed = replace(weights, op=Constant(weights.data * np.float32(1.01)))
    graph = model.graph.rebuild(lambda old, node: changed if old is weights else node)
    write_trained("m.blt", replace(model, graph=graph))
    assert "constants == those compiled: the first" in "".join(command(verify, status=1))


def test_few_bits_on_a_digital_chip_gain_from_training(images):
    given = {"weight_bits": 2, "max_error": "inf", "steps": 300}
    result = bitline.training.finetune(MODEL, "npu-edge", images[0], **given)
    assert result.after.output_error < result.before.output_error


def test_a_worse_result_gives_way_to_the_first_program(command, monkeypatch):
    monkeypatch.setattr(loop, "share_of_rate", lambda *_: 1000)
    assert "without training, since the trained one is no better" in command(QUICK).out
    command(f"compile m.onnx {SMALL} --calib data.npz -o first.blp")
    assert Path("m.blp").read_bytes() == Path("first.blp").read_bytes()


@pytest.mark.long
def test_an_interrupted_run_resumes_to_the_same_result(command, monkeypatch):
    whole = json.loads(command(f"{QUICK} --json").out)

    def interrupt(title, done, total):
        if done == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "report", interrupt)
        assert "goes on from m.blp.checkpoint" in command(QUICK, 130).err
    saved = Path("m.blp.checkpoint").read_bytes()
    assert "another model, chip, data or flags" in command(f"{QUICK} --seed 1", 2).err
    assert Path("m.blp.checkpoint").read_bytes() == saved
    resumed = json.loads(command(f"{QUICK} --json").out)
    assert resumed["resumed_at"] > 0 and resumed["after"] == whole["after"]
    Path("m.blp.checkpoint").write_bytes(saved[:300])
    assert "is corrupt" in command(QUICK, 2).err


def test_bad_input_is_refused(command):
    assert "must end in .blt" in command(f"{QUICK} --save-model m.pt", 2).err
    assert "is an input" in command(f"{QUICK} -o data.npz", 2).err
    np.savez("data.npz", x=normal(4, 3, 10, 10))
    assert "it takes 10 to hold one back" in command(QUICK, 2).err
    Path("m.blt").write_bytes(Path("data.npz").read_bytes())
    assert "no model from `bitline finetune`" in command("compile m.blt --chip pcm-64 -o x", 2).err


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("model", "shape", "options"),
    [(cell(), (100, 1, 6), {"states": TIED}), (causal(), (40, 10, 49, 1), {"stream": 2})],
    ids=["state", "stream"],
)
def test_always_on_models_learn_too(small_pcm, model, shape, options):
    given = {"steps": 40, "disable": ["replicate", "digital"], "max_error": "inf"} | options
    chip = bitline.load_chip(small_pcm, {"matrix.device.programming_sigma": 0.3})
    result = bitline.training.finetune(model, chip, normal(*shape), **given)
    assert result.program._binary.is_stream
    assert result.after.output_error < result.before.output_error
