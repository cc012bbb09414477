"""Real models on real data, from a saved program alone."""

import wave

import numpy as np
import onnxruntime
import pytest
from checks import assert_binary_equals_graph

import bitline
from bitline.data.images import Preparation, read_folder
from bitline.data.loading import Folder

CHIPS = ("npu-edge", "rram-mesh")


@pytest.fixture
def saved(tmp_path):
    """Compiles, saves and loads, and checks that the chip does all the work."""

    def compile_and_load(model, chip, calib=None, **options):
        bitline.compile(model, chip, calib=calib, **options).save(tmp_path / "model.blp")
        program = bitline.load(tmp_path / "model.blp")
        figures = program.profile()
        assert figures.host_ops == [] and figures.macs_on_chip == figures.macs > 0
        return program

    return compile_and_load


def only(outputs):
    (value,) = outputs.values()
    return value


def in_float(model, x):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # old exporters' files draw a warning for each weight
    session = onnxruntime.InferenceSession(model, options)
    name = session.get_inputs()[0].name
    runs = (session.run(None, {name: sample[None].astype(np.float32)}) for sample in x)
    return [np.concatenate(output) for output in zip(*runs)]


def top1(scores, labels):
    return (scores.argmax(axis=1) == labels).mean()


@pytest.mark.long
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("name", "data", "points"),
    [("resnet8", "cifar10", 1), ("dscnn", "kws", 1), ("mobilenetv1", "vww", 2)],
)
def test_float_classifiers_keep_their_accuracy(workloads, saved, chip, name, data, points):
    model = workloads / f"models/mlperf_tiny/{name}_{data}_float.onnx"
    program = saved(model, chip, workloads / "data" / data / "calib.npz")
    test = np.load(workloads / "data" / data / "test.npz")
    wanted = top1(in_float(model, test["x"])[0], test["y"])
    assert top1(only(program.run(test["x"], ideal=True)), test["y"]) >= wanted - points / 100
    assert_binary_equals_graph(program, test["x"], limit=4)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_autoencoder_keeps_its_error(workloads, saved, chip):
    model = workloads / "models/mlperf_tiny/autoencoder_toycar_float.onnx"
    program = saved(model, chip, workloads / "data/toycar/calib.npz")
    x = np.load(workloads / "data/toycar/test.npz")["x"]
    assert np.square(only(program.run(x, ideal=True)) - x).mean() <= 10.3


@pytest.fixture(scope="module")
def resnet18(workloads, unavailable, tmp_path_factory):
    import resnet18

    path = tmp_path_factory.mktemp("resnet18") / "model.onnx"
    try:
        resnet18.export(path)
    except OSError as error:
        unavailable(f"cannot download ResNet-18: {error}")
    return path, *(
        resnet18.prepare(workloads / "data/imagenet" / part) for part in ("calib", "test")
    )


@pytest.mark.long
def test_resnet18_keeps_its_accuracy_in_a_small_program(resnet18, saved):
    model, calib, test = resnet18
    npu, crossbar = (saved(model, chip, calib["x"]) for chip in CHIPS)
    scores = only(npu.run(test["x"], threads=2))
    assert top1(scores, test["y"]) >= top1(in_float(model, test["x"])[0], test["y"]) - 0.01
    assert np.array_equal(only(crossbar.run(test["x"][:32], ideal=True, threads=2)), scores[:32])
    for program in npu, crossbar:
        assert program.profile().instructions <= 50_000
        assert_binary_equals_graph(program, test["x"], orders=["random"], limit=2)


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize("chip", [*CHIPS, "npu-micro"])
@pytest.mark.parametrize(
    "name",
    [
        "mlperf_tiny/resnet8_cifar10_int8",
        "mlperf_tiny/dscnn_kws_int8",
        "mlperf_tiny/mobilenetv1_vww_int8",
        "mlperf_tiny/autoencoder_toycar_int8",
        "wild/mobilenet_v1_0.25_128_uint8",
    ],
)
def test_quantized_tflite_models_equal_litert(workloads, saved, chip, name):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    model = workloads / f"models/{name}.tflite"
    program, (port,) = (program := saved(model, chip)), program._binary.inputs
    if "uint8" in name:
        x = read_folder(workloads / "data/imagenet/test", [port], Preparation(), 8)[port.name]
    else:
        real = np.load(workloads / "data" / name.split("_")[-2] / "test.npz")["x"][:8]
        x = np.clip(np.rint(real / port.scale) + port.zero, -128, 127).astype(np.int8)
    litert = Interpreter(str(model), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    for sample, got in zip(x, only(program.run(x, ideal=True)), strict=True):
        litert.set_tensor(litert.get_input_details()[0]["index"], sample[None])
        litert.invoke()
        wanted = litert.get_tensor(litert.get_output_details()[0]["index"])[0]
        assert got.dtype == wanted.dtype
        assert np.abs(got.astype(int) - wanted).max() <= ("autoencoder" not in name)
    assert_binary_equals_graph(program, x, orders=["random"], limit=3)


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize("chip", [*CHIPS, "npu-multi"])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("resnet8_cifar10_float", "cifar10"),
        ("dscnn_kws_hybrid", "kws"),
        ("mobilenetv1_vww_float", "vww"),
    ],
)
def test_float_tflite_models_decide_as_their_onnx_twins(workloads, saved, chip, name, data):
    folder, x = (
        workloads / "models/mlperf_tiny",
        np.load(workloads / "data" / data / "test.npz")["x"][:100],
    )
    program = saved(folder / f"{name}.tflite", chip, workloads / "data" / data / "calib.npz")
    twin = in_float(folder / f"{name.replace('hybrid', 'float')}.onnx", x)[0]
    assert top1(only(program.run(x, ideal=True)), twin.argmax(axis=1)) >= 0.95


@pytest.mark.long
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("ultraface_rfb_320", Preparation((240, 320), (127,), (128,))),
        ("fastestdet", Preparation((352, 352))),
    ],
)
def test_detectors_follow_float(workloads, saved, chip, name, how):
    model, photos = workloads / f"models/wild/{name}.onnx", workloads / "data/imagenet"
    # The runs here are ideal, and a search for remedies against analog errors would take minutes.
    bound = "inf" if chip == "rram-mesh" else None
    program = saved(model, chip, Folder(photos / "calib", how), max_error=bound)
    (port,) = program._binary.inputs
    x = read_folder(photos / "test", [port], how, 8)[port.name]
    grey = in_float(model, np.full_like(x[:1], 0 if how.mean else 0.5))
    outputs = program.run(x, ideal=True).values()
    for got, wanted, blank in zip(outputs, in_float(model, x), grey, strict=True):
        # Most of a detector's output is the same for any image, and would flatter the cosine.
        a, b = (got - blank).ravel(), (wanted - blank).ravel()
        assert a @ b >= 0.98 * np.linalg.norm(a) * np.linalg.norm(b)
    assert_binary_equals_graph(program, x, orders=["random"], limit=2)


def speech(path, step):
    """What `step(inputs)` makes of each frame, carrying its state; and the inputs that it got."""
    with wave.open(str(path)) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)
    sound, state, feeds, speaking = (
        np.pad(sound, (64, 0)),
        np.zeros((2, 1, 128), np.float32),
        [],
        [],
    )
    for start in range(0, len(sound) - 575, 512):
        feeds.append(
            {"input": sound[None, start : start + 576], "state": state, "sr": np.array(16000)}
        )
        probability, state = step(feeds[-1])
        speaking.append(probability.item() > 0.5)
    return np.array(speaking), {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize("chip", CHIPS)
def test_voice_detection_carries_its_state(workloads, saved, chip):
    model, folder = workloads / "models/wild/silero_vad_16k.onnx", workloads / "data/speech"
    session = onnxruntime.InferenceSession(model)
    calib = speech(folder / "calib.wav", lambda feed: session.run(None, feed))[1]
    wanted = speech(folder / "test.wav", lambda feed: session.run(None, feed))[0]
    program = saved(model, chip, calib)
    got = speech(folder / "test.wav", lambda feed: program.run(feed, ideal=True).values())[0]
    assert (got == wanted).mean() >= 0.98
