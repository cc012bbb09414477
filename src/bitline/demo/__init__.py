"""The digit classifier of `bitline demo`, which examples/train_digits.py makes.

The data is UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, as
scikit-learn ships it.
"""

from pathlib import Path

import numpy as np

from bitline._base.types import Array

MODEL = Path(__file__).with_name("digits.onnx")
_TEST_EVERY = 4


def digits() -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Return the training set and the held-out set, as images [N, 1, 8, 8] in 0..1 and labels."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    held_out = np.arange(len(labels)) % _TEST_EVERY == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])
