"""Sound to calibrate a speech model on: made-up syllables, from a source and filter model.

It has no words, but it has the pitch, the formants, the rhythm and the pauses of speech, and those
decide how large a model's channels get.
"""

import numpy as np
from scipy.signal import lfilter

from bitline._base.types import Array

RATE_HZ = 16_000
# The ranges of an adult's first four formants, and a bandwidth for each.
_FORMANTS_HZ = (280, 800), (900, 2200), (2400, 3000), (3300, 3900)
_BANDWIDTHS_HZ = 80, 110, 160, 220
_STEP = RATE_HZ // 200  # samples for which the formants stand still
_ROOM_NOISE = 1e-3


def _resonance(centre_hz: float, bandwidth_hz: float) -> tuple[list[float], list[float]]:
    """Return the coefficients of a filter with two poles, whose gain at 0 Hz is 1."""
    radius = np.exp(-np.pi * bandwidth_hz / RATE_HZ)
    poles = [1.0, -2 * radius * np.cos(2 * np.pi * centre_hz / RATE_HZ), radius**2]
    return [sum(poles)], poles


def _swelling(sound: Array, level: float) -> Array:
    return np.asarray(sound / sound.std() * level * np.hanning(len(sound)) ** 0.5)


def _vowel(pitch_hz: float, random: np.random.Generator) -> Array:
    """Return a buzz whose pitch and formants glide."""
    steps = int(random.integers(16, 44))
    first_hz, last_hz = pitch_hz * random.uniform(0.85, 1.2, 2)
    pitches_hz = np.linspace(first_hz, last_hz, steps * _STEP)
    sawtooth = np.cumsum(pitches_hz / RATE_HZ) % 1 - 0.5
    parts = (sawtooth + random.normal(0, 0.02, len(sawtooth))).reshape(steps, _STEP)
    for limits_hz, bandwidth_hz in zip(_FORMANTS_HZ, _BANDWIDTHS_HZ):
        first_hz, last_hz = random.uniform(*limits_hz, 2)
        state = np.zeros(2)
        for step, centre_hz in enumerate(np.linspace(first_hz, last_hz, steps)):
            parts[step], state = lfilter(
                *_resonance(centre_hz, bandwidth_hz), parts[step], zi=state
            )
    return _swelling(parts.ravel(), random.uniform(0.5, 1))


def _consonant(random: np.random.Generator) -> Array:
    """Return a short silence, and then a burst or a hiss."""
    noise = random.normal(size=int(random.uniform(0.015, 0.11) * RATE_HZ))
    hiss = lfilter(*_resonance(random.uniform(1500, 6500), 1200), noise)
    closure = np.zeros(int(random.uniform(0, 0.04) * RATE_HZ))
    return np.concatenate([closure, _swelling(hiss, random.uniform(0.05, 0.3))])


def babble(seconds: float, seed: int) -> Array:
    """Return phrases of syllables with pauses between, each in another voice, within -1..1."""
    random, length = np.random.default_rng(seed), int(seconds * RATE_HZ)
    parts: list[Array] = []
    while sum(map(len, parts)) < length:
        pitch_hz, level = random.uniform(90, 230), random.uniform(0.03, 0.12)
        for _ in range(random.integers(4, 14)):
            if random.uniform() < 0.7:
                parts.append(level * _consonant(random))
            parts.append(level * _vowel(pitch_hz, random))
        parts.append(np.zeros(int(random.uniform(0.15, 0.7) * RATE_HZ)))
    sound = np.concatenate(parts)[:length] + random.normal(0, _ROOM_NOISE, length)
    return np.asarray(np.clip(sound, -1, 1), np.float32)
