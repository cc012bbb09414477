"""The digit classifier of `bitline demo`, which examples/train_digits.py makes.

The data is UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, as
scikit-learn ships it.
"""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from bitline._base.types import Array

MODEL = Path(__file__).with_name("digits.onnx")
_TEST_EVERY = 4


def digits() -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Return the training set and the held-out set, as images [N, 1, 8, 8] in 0..1 and labels."""
    # Importing scikit-learn would take a quarter of the demo's time.
    table = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(table), np.int64, delimiter=",")
    pixels, labels = rows[:, :-1], rows[:, -1]
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    held_out = np.arange(len(labels)) % _TEST_EVERY == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])
