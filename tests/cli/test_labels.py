"""A score is given only for labels that name one class for each sample."""

from pathlib import Path

import numpy as np
import pytest
from networks import Network
from PIL import Image

import bitline as api

EVALUATE = "evaluate npu-edge.blp --data"


@pytest.fixture
def data(bitline):
    """The samples and their classes, of which the program gets six in eight right."""
    return np.load("data.npz")["x"], np.load("data.npz")["y"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda hot: hot.astype(bool),
        lambda hot: hot[:, None],
        lambda hot: hot * 0.9 + 0.02,
        lambda hot: hot * 2 - 1,
        lambda hot: hot.argmax(axis=1)[:, None].astype(np.float32),
    ],
)
def test_each_form_of_labels_gives_the_same_score(bitline, data, encode):
    np.savez("d.npz", x=data[0], y=encode(np.eye(5)[data[1]]))
    assert bitline(f"{EVALUATE} d.npz --json").json["top1"] == 0.75


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([0, 0, 0, 0, 0], "no class"),
        ([0, 1, 0, 1, 0], "2 classes"),
        ([0, 0.5, 0.5, 0, 0], "2 classes"),
        ([np.nan] * 5, "no class"),
    ],
)
def test_a_row_without_exactly_one_class_is_refused(bitline, data, row, cause):
    hot = np.eye(5)[data[1]]
    hot[3] = row
    np.savez("d.npz", x=data[0], y=hot)
    assert f"row 3 of the labels has {cause}" in bitline(f"{EVALUATE} d.npz", 2).err


def test_a_limit_does_not_hide_that_labels_are_missing(bitline, data):
    np.savez("d.npz", x=data[0], y=data[1][1:])
    assert "8 samples" in bitline(f"{EVALUATE} d.npz --limit 4", 2).err


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("0.png,1,3\n1.png,2,4\n", "columns 2 and 3 could each hold the labels"),
        ("file,cat,dog\n0.png,1,0\n1.png,0,1\n", "columns 2 and 3 could each hold the labels"),
        ("file,fold\n0.png,1\n1.png,2\n", "no column of labels"),
        ("file,cv_fold\n0.png,1\n1.png,2\n", "no column of labels"),
        ("file,x,y\n0.png,1,1\n1.png,2,0\n", "no column of labels"),
        ("file,label,fold\n0.png,1,1\n1.png,,2\n", "line 3: this image has no label"),
        ("file,label\n0.png,1\n1.png,2,3\n", "line 3 has more numbers than headings"),
        ("file,label\n0.png,1\n1.png,2 3\n", "'2 3' is text"),
    ],
)
def test_an_unclear_table_is_not_scored_but_its_images_run(bitline, table, cause):
    Path("photos").mkdir()
    for number in range(2):
        Image.new("RGB", (10, 10), (200 * number, 0, 0)).save(f"photos/{number}.png")
    Path("photos/labels.csv").write_text(table)
    assert cause in bitline(f"{EVALUATE} photos", 2).err
    bitline("run npu-edge.blp --input photos -o y.npz")


def square_program(features):
    """Save a program with as many outputs as inputs, and return samples and their outputs."""
    net = Network((1, features))
    model, x = net.model(net.dense(net.input, features)), net.samples(40)[:, 0]
    program = api.compile(model, "npu-edge", calib=x)
    program.save("square.blp")
    return x, *program.run(x).values()


def test_an_autoencoder_has_an_error_and_no_top1(bitline):
    x, made = square_program(32)
    for y in np.arange(40) % 2, np.arange(40) % 10, x:
        np.savez("d.npz", x=x, y=y)
        found = bitline("evaluate square.blp --data d.npz --json").json
        assert "top1" not in found and found["mse"] == pytest.approx(np.square(made - x).mean())


def test_a_classifier_with_as_many_classes_as_features_has_its_top1(bitline):
    x, scores = square_program(6)
    for y in scores.argmax(axis=1), np.eye(6)[scores.argmax(axis=1)]:
        np.savez("d.npz", x=x, y=y)
        assert bitline("evaluate square.blp --data d.npz --json").json["top1"] == 1
