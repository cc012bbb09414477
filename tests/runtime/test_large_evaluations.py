"""`evaluate` reads its data in parts, on threads or on a cluster, and its figures stay the same."""

import json
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import soundfile
from clusters import cluster
from networks import Network
from PIL import Image

import bitline
from bitline.cli.main import main
from bitline.data import images, rows
from bitline.data.loading import load_samples
from bitline.errors import BitlineError, BitlineWarning
from bitline.explore import crews
from bitline.hardware.isa.binary import Port

COUNT = 450  # which is three parts


@pytest.fixture(scope="module")
def noisy():
    """A classifier of images on a chip with much read noise, and pixels for it."""
    net = Network((1, 3, 32, 32))
    body = net.conv(net.conv(net.input, 4, strides=(4, 4)), 4, strides=(2, 2))
    pixels = np.random.default_rng(0).integers(0, 256, (COUNT, 3, 32, 32), np.uint8)
    chip = bitline.load_chip("pcm-64", {"matrix.device.read_sigma": 0.3})
    x = pixels / np.float32(255)
    options = {"calib": x[:16], "max_error": "inf", "disable": ["digital"]}
    return bitline.compile(net.model(net.dense(body, 7)), chip, **options), pixels, x


def outputs_of(program, data, **options):
    seen = []
    program.evaluate(data, metric=lambda _, x: seen.append(x) or 0, labels=[0] * COUNT, **options)
    return seen


def save_images(folder, pixels):
    for number, image in enumerate(pixels):
        Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{number:04}.bmp")


@pytest.mark.parametrize("form", ["array", "npy", "big-endian", "columns", "npz", "zip", "folder"])
def test_parts_give_the_outputs_of_one_run(noisy, tmp_path, form):
    program, pixels, x = noisy
    data = {"array": x, "folder": tmp_path}.get(form, tmp_path / "data")
    if form == "folder":
        save_images(tmp_path, pixels)
    elif form != "array":
        array = {"big-endian": x.astype(">f8"), "columns": np.asfortranarray(x)}.get(form, x)
        with open(data, "wb") as file:
            if form in ("npz", "zip"):
                (np.savez if form == "npz" else np.savez_compressed)(file, x=array)
            else:
                np.save(file, array)
    for seed, got in enumerate(outputs_of(program, data, trials=2, threads=2)):
        np.testing.assert_array_equal(got, *program.run(x, seed=seed).values())


def test_a_tally_of_parts_is_the_score_of_all(noisy):
    program, _, x = noisy
    y = np.arange(COUNT) % 7
    (scores,) = program.run(x).values()
    for limit in None, 301:
        hits = (scores.argmax(axis=1) == y)[:limit]
        assert program.evaluate({"x": x, "y": y}, limit=limit, threads=3).score == hits.mean()


def test_memory_does_not_grow_with_the_samples(noisy, tmp_path):
    program, _, x = noisy

    def peak_bytes(times):
        np.savez(tmp_path / "d.npz", x=np.tile(x, (times, 1, 1, 1)), y=np.zeros(times * COUNT))
        tracemalloc.start()
        try:
            program.evaluate(tmp_path / "d.npz", ideal=True, threads=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)  # which loads the kernels
    assert peak_bytes(10) - peak_bytes(2) < x.nbytes / 2


@pytest.mark.parametrize("room_bytes", [1 << 30, 1 << 19])
def test_trials_decode_an_image_once_if_there_is_room(noisy, tmp_path, monkeypatch, room_bytes):
    program, pixels, x = noisy
    save_images(tmp_path, pixels)
    decoded, cropped = [], images._cropped
    monkeypatch.setattr(images, "_cropped", lambda *given: decoded.append(1) or cropped(*given))
    monkeypatch.setattr(rows, "_SPOOL_BYTES", room_bytes)
    got = outputs_of(program, tmp_path, trials=3)
    np.testing.assert_array_equal(got[2], *program.run(x, seed=2).values())
    assert (len(decoded) < 2 * COUNT) == (room_bytes > pixels.nbytes)


def test_sound_is_read_in_parts_that_cross_its_files(tmp_path):
    random = np.random.default_rng(1)
    clips = [random.uniform(-1, 1, 512 * n).astype(np.float32) for n in (700, 1, 500)]
    for number, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{number}.wav", clip, 8000, "FLOAT")
    with pytest.warns(BitlineWarning, match="knows no sample rate"):
        samples, _ = load_samples([Port("x", (1, 512), "float32", 0)], tmp_path, passes="once")
    frames = np.concatenate(clips).reshape(-1, 1, 512)
    for first, stop, starts in (0, 9, (0,)), (690, 710, (0, 10, 11)), (701, 1201, (0,)):
        part = samples.part(first, stop)
        assert part.starts == starts
        np.testing.assert_array_equal(part.values["x"], frames[first:stop])


def test_late_faults_in_the_data_are_named(noisy, tmp_path):
    program, _, x = noisy
    path, labels = tmp_path / "x.npy", np.zeros(COUNT)
    np.save(path, np.where(np.arange(COUNT)[:, None, None, None] == 400, np.nan, x))
    with pytest.raises(BitlineError, match="holds NaN in sample 400"):
        program.evaluate(path, labels=labels)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(BitlineError, match="cut short"):
        program.evaluate(path, labels=labels)
    with pytest.warns(BitlineWarning, match="spans 0 to 255"):
        program.evaluate(255 * x, labels=labels)


@pytest.mark.long
def test_a_cluster_gives_the_figures_of_one_machine(noisy, monkeypatch, tmp_path, capsys):
    program, _, x = noisy
    data, options = {"x": x, "y": np.arange(COUNT) % 7}, {"trials": 2, "age": "1d"}
    program.save(tmp_path / "model.blp")
    np.savez(tmp_path / "data.npz", **data)

    def printed(*flags):
        with suppress(SystemExit):
            main(["evaluate", f"{tmp_path}/model.blp", "--data", f"{tmp_path}/data.npz", *flags])
        return json.loads(capsys.readouterr().out)

    with cluster(2) as (address, _):
        assert printed("--json", "--scheduler", address) == printed("--json")
        there = outputs_of(program, x, scheduler=address, **options)
        explained = program.evaluate(data, scheduler=address, explain=True, limit=40, **options)
        with pytest.raises(BitlineError, match="has its own"):
            program.evaluate(data, scheduler=address, threads=2)
        monkeypatch.setattr(crews, "exact_version", lambda: "0.0.1")
        with pytest.raises(BitlineError, match=r"a worker has Bitline .* this machine 0\.0\.1"):
            program.evaluate(data, scheduler=address)
    np.testing.assert_array_equal(there, outputs_of(program, x, threads=1, **options))
    assert explained == program.evaluate(data, explain=True, limit=40, threads=1, **options)
