"""Real float models against their integer graphs."""

import wave

import numpy as np
import pytest
from PIL import Image
from quant_helpers import lowered, on_matrix_unit

from bitline.compiler.frontend.onnx import read_onnx
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.passes import simplify


def both(path, calib, floats=True, shapes=None, samples=None):
    """The float graph and the integer graph, and what the quantizer had to say."""
    graph = simplify(read_onnx(path, shapes or {}, samples))
    result = lowered(graph, {port.name: x for port, x in zip(graph.inputs, calib)}, floats)
    assert on_matrix_unit(result.graph)
    return (graph, result.graph), result.notes


def outputs(graph, *inputs):
    return list(evaluate(graph, {port.name: x for port, x in zip(graph.inputs, inputs)}).values())


def tiny(workloads, model):
    """The test set, and the integer graph's outputs for it."""
    folder = workloads / "data" / model.split("_")[1]
    calib, test = (np.load(folder / f"{name}.npz") for name in ("calib", "test"))
    x, samples = (data["x"][:, None].astype(np.float32) for data in (test, calib))
    graphs, notes = both(workloads / f"models/mlperf_tiny/{model}_float.onnx", [samples], False)
    assert notes == ()
    return test, outputs(graphs[1], x)[0][:, 0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "least"),
    [("resnet8_cifar10", 0.89), ("dscnn_kws", 0.881), ("mobilenetv1_vww", 0.878)],
)
def test_a_classifier_keeps_its_accuracy_in_bytes(workloads, model, least):
    test, scores = tiny(workloads, model)
    assert np.mean(scores.argmax(1) == test["y"]) >= least


def test_the_autoencoder_keeps_its_error(workloads):
    test, rebuilt = tiny(workloads, "autoencoder_toycar")
    assert np.mean((rebuilt - test["x"]) ** 2) < 9.9


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize(
    ("model", "size", "prepare"),
    [
        ("ultraface_rfb_320", (320, 240), lambda x: (x - 127) / 128),
        ("fastestdet", (352, 352), lambda x: x[:, :, ::-1] / 255),
    ],
)
def test_a_detector_sees_what_float_sees(workloads, model, size, prepare):
    def photos(part):
        files = sorted((workloads / "data/imagenet" / part).glob("*.[jJ]*"))[:8]
        pixels = np.float32([Image.open(file).convert("RGB").resize(size) for file in files])
        return pixels.transpose(0, 3, 1, 2)[:, None]

    graphs, _ = both(workloads / f"models/wild/{model}.onnx", [prepare(photos("calib"))])
    x = photos("test")
    # Most of a detector's output is the same for any image, and would flatter the cosine.
    blank = outputs(graphs[0], prepare(np.full_like(x[:1], 128)))
    for grey, wanted, got in zip(blank, *(outputs(graph, prepare(x)) for graph in graphs)):
        u, v = wanted - grey, got - grey
        assert np.vdot(u, v) > 0.98 * np.linalg.norm(u) * np.linalg.norm(v)


@pytest.mark.long
def test_a_voice_detector_carries_its_own_state(workloads):
    def frames(part):
        with wave.open(str(workloads / f"data/speech/{part}.wav")) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
        return np.lib.stride_tricks.sliding_window_view(np.pad(sound, (64, 0)), 576)[::512, None]

    def decisions(graph):
        state = blank[:1]
        for frame in frames("test"):
            chance, state = outputs(graph, frame[None], state, rate[:1])
            yield chance.item() > 0.5

    calib = frames("calib")
    blank, rate = np.zeros((len(calib), 2, 1, 128), np.float32), np.full(len(calib), 16000)
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    path = workloads / "models/wild/silero_vad_16k.onnx"
    pairs = [both(path, [calib, blank, rate], f, shapes, {"sr": rate})[0] for f in (True, False)]
    wanted = list(decisions(pairs[0][0]))
    for _, integer in pairs:
        assert np.mean(np.equal(list(decisions(integer)), wanted)) >= 0.98
