"""Made-up sound and text for the first projects, so that they need no download."""

import io
import random
import wave

import numpy as np

from bitline._base.types import Array

# A telephone's key sounds the tone of its row and the tone of its column.
KEYS = "123456789*0#"
ROW_TONES_HZ, COLUMN_TONES_HZ = (697, 770, 852, 941), (1209, 1336, 1477)
RATE_HZ, FRAME = 8000, 256
_NOISE = 0.15  # its deviation, beside tones with amplitudes of 0.05 to 0.25

_HABITS = {
    "cat": ("drinks milk", "sleeps on the sofa"),
    "dog": ("finds a bone", "runs in the park"),
    "owl": ("hunts at night", "sits in a tree"),
    "fish": ("swims in the pond", "eats a worm"),
    "bee": ("makes honey", "lands on a flower"),
    "robot": ("counts to ten", "builds a chip"),
}
_LOOKS = "little", "old", "happy", "quiet"


def key_presses(count: int, seed: int) -> tuple[Array, Array]:
    """Return frames of noisy sound in which one key is held, and each key's place in KEYS."""
    rng = np.random.default_rng(seed)
    keys = rng.permutation(count) % len(KEYS)
    rows, columns = np.divmod(keys, len(COLUMN_TONES_HZ))
    time_s = np.arange(FRAME) / RATE_HZ
    sound = rng.normal(0, _NOISE, (count, FRAME))
    for tones_hz in np.take(ROW_TONES_HZ, rows), np.take(COLUMN_TONES_HZ, columns):
        cycles = tones_hz[:, None] * time_s + rng.random((count, 1))
        sound += rng.uniform(0.05, 0.25, (count, 1)) * np.sin(2 * np.pi * cycles)
    return sound.clip(-1, 1).astype(np.float32), keys


def wav_bytes(sound: Array) -> bytes:
    data = io.BytesIO()
    with wave.open(data, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(RATE_HZ)
        file.writeframes(np.round(sound * np.iinfo(np.int16).max).astype("<i2").tobytes())
    return data.getvalue()


def story(sentences: int, seed: int) -> str:
    """Return sentences in which each animal does only what such an animal does."""
    rng = random.Random(seed)
    animals = rng.choices([*_HABITS], k=sentences)
    made = (f"The {rng.choice(_LOOKS)} {x} {rng.choice(_HABITS[x])}." for x in animals)
    return " ".join(made) + "\n"
