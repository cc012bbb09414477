import pickle
import re
import warnings

import numpy as np
import pytest
from networks import Network

import bitline
from bitline.data.array_files import read_arrays, write_arrays
from bitline.data.samples import as_output, as_samples
from bitline.hardware.isa.binary import Port

IMAGE = Port("image", (1, 8, 6, 3), "float32", 0)
BYTES = Port("bytes", (1, 3), "int8", 0, scale=0.5, zero=-10)


def scores(program, x, **options):
    (y,) = program.run(x, ideal=True, **options).values()
    return y


def test_outputs_follow_the_form_of_the_input(programs, cnn):
    program, x = programs["npu-edge"], cnn[1]
    folded = scores(program, x)
    assert folded.shape == (8, 5) and folded.dtype == np.float32
    assert np.array_equal(scores(program, x[:1]), folded[:1])
    assert np.array_equal(scores(program, x[:, None]), folded[:, None])
    for other in x.astype(np.float64), x.astype(">f4"), np.asfortranarray(x), x.tolist(), {"x": x}:
        assert np.array_equal(scores(program, other), folded)


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_batches_threads_and_orders_change_no_result(programs, cnn, chip):
    x = np.random.default_rng(0).standard_normal((77, *cnn[1].shape[1:]))
    alone = np.concatenate([scores(programs[chip], sample[None]) for sample in x])
    for threads, order in (1, "consumers"), (2, "producers"), (5, "random"), (100, "random"):
        assert np.array_equal(scores(programs[chip], x, threads=threads, order=order), alone)


def test_a_program_can_go_to_another_process(programs, cnn):
    copy = pickle.loads(pickle.dumps(programs["npu-edge"]))
    assert np.array_equal(scores(copy, cnn[1]), scores(programs["npu-edge"], cnn[1]))


def test_made_up_calibration_is_warned_of(cnn, workloads):
    model = workloads / "models/mlperf_tiny/autoencoder_toycar_int8.tflite"
    with pytest.warns(bitline.BitlineWarning, match="fitted to made-up inputs"):
        bitline.compile(model, "pcm-64").run(np.zeros((1, 640), np.int8))
    with pytest.warns(bitline.BitlineWarning, match="synthetic ranges"):
        bitline.compile(cnn[0], "npu-edge", calib="random").run(cnn[1])


@pytest.mark.parametrize("gain", [255, 1 / 255])
def test_data_on_another_scale_than_the_calibration_is_warned_of(programs, cnn, gain):
    with pytest.warns(bitline.BitlineWarning, match="is it scaled as the calibration data was"):
        programs["npu-edge"].run(cnn[1] * gain)
    with warnings.catch_warnings(action="error"):
        programs["npu-edge"].run(cnn[1] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"seed": -1}, "seed must be"),
        ({"age": "soon"}, "is no time"),
        ({"order": "producer"}, "did you mean 'producers'"),
    ],
)
def test_bad_options_are_named(programs, cnn, options, message):
    with pytest.raises(bitline.BitlineError, match=message):
        scores(programs["npu-edge"], cnn[1], **options)


def with_value(value):
    x = np.zeros((4, 8, 6, 3))
    x[2, 1] = value
    return x


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((4, 3, 8, 6)), "the data has its channels first, and the model takes them last"),
        (np.zeros((4, 9, 6, 3)), "[N, 8, 6, 3], and the data has shape [4, 9, 6, 3]"),
        (np.zeros((0, 8, 6, 3)), "no samples"),
        (with_value(np.nan), "holds NaN in sample 2"),
        (with_value(-np.inf), "holds -inf in sample 2"),
        (with_value(-np.inf), "in a mask, -1e9 does as well"),
        (with_value(1e300), "holds 1e+300 in sample 2"),
        (np.zeros((1, 8, 6, 3), complex), "must hold real numbers"),
        ([[1, 2], [3]], "is no array"),
        ({"images": np.zeros((1, 8, 6, 3))}, "no array for the input 'image'"),
    ],
)
def test_bad_data_is_explained(data, message):
    with pytest.raises(bitline.BitlineError, match=re.escape(message)):
        as_samples([IMAGE], data)


def test_nan_in_calibration_data_is_refused():
    net = Network((1, 4))
    with pytest.raises(bitline.BitlineError, match="NaN"):
        bitline.compile(
            net.model(net.dense(net.input, 2)), "npu-edge", calib=np.full((3, 4), np.nan)
        )


def test_a_quantized_input_takes_its_own_type_as_it_is_and_others_as_real_values():
    def steps(array):
        return as_output(BYTES, as_samples([BYTES], array).values["bytes"], "single").tolist()

    assert steps(np.int8([[-128, 4, 127]])) == [[-128, 4, 127]]
    assert steps(np.int16([[-128, 4, 127]])) == [[-128, -2, 127]]


def test_an_integer_input_takes_only_its_own_values():
    ids = Port("ids", (2,), "uint8", 0)
    assert as_samples([ids], [3.0, 255.0]).values["ids"].tolist() == [[3, 255]]
    for bad in [0.5, 1], [256, 1], [-1, 1]:
        with pytest.raises(bitline.BitlineError, match="takes uint8 values"):
            as_samples([ids], bad)


def test_an_input_that_steered_the_model_takes_only_that_value():
    ports, x = [IMAGE, Port("rate", (), "int64", 1, fixed=16000)], np.zeros((2, 8, 6, 3))
    assert as_samples(ports, {"x": x}).values["rate"].tolist() == [16000, 16000]
    with pytest.raises(bitline.BitlineError, match="compiled for rate = 16000"):
        as_samples(ports, {"x": x, "rate": 8000})


def test_inputs_must_agree_on_the_number_of_samples():
    with pytest.raises(bitline.BitlineError, match="different numbers of samples"):
        as_samples([IMAGE, BYTES], {"image": np.zeros((4, 8, 6, 3)), "bytes": np.zeros((3, 3))})


def test_any_name_survives_a_file(tmp_path):
    arrays = {name: np.arange(3) + i for i, name in enumerate(["file", "a/b:0", "allow_pickle"])}
    write_arrays(tmp_path / "out", arrays)
    assert {k: v.tolist() for k, v in read_arrays(tmp_path / "out").items()} == {
        k: v.tolist() for k, v in arrays.items()
    }


def test_pickles_and_broken_files_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, []], object))
    np.savez(tmp_path / "objects.npz", x=np.array([{}, []], object))
    np.savez_compressed(tmp_path / "whole.npz", x=np.arange(999))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:300])
    (tmp_path / "plain.npy").write_bytes(pickle.dumps([1]))
    for name, message in {
        "objects.npy": "pickled",
        "objects.npz": "pickled",
        "cut.npz": "cut short",
        "plain.npy": "is no .npy",
        "absent.npy": "No such file",
    }.items():
        with pytest.raises(bitline.BitlineError, match=message):
            read_arrays(tmp_path / name)
