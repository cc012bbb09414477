"""Sound as a speech model's frames: the logarithm of its power in bands of the mel scale."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline.data.loading import opened
from bitline.data.samples import as_array
from bitline.data.sound import is_sound, read_header, read_samples
from bitline.errors import BitlineError
from bitline.hardware.isa.language import Mel

_TOP_HZ = 8000
# Slaney's scale is linear up to 1 kHz, which is 15 mels, and then has 27 mels for a ratio of 6.4.
_KNEE_HZ, _KNEE_MELS, _MELS_A_NEPER = 1000, 15, 27 / np.log(6.4)
_LEAST_POWER, _RANGE_BELS = 1e-10, 8
_CUT_SHARE, _PAUSE_S = 1 / 6, 0.1  # a long recording is cut at a pause in this last part of a clip
_MOST_CLIPS = 1024


def _filters(mel: Mel, bins: int) -> Array:
    """Return [frequencies, bins]: triangles of equal area, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + _MELS_A_NEPER * np.log(_TOP_HZ / _KNEE_HZ), bins + 2)
    above_knee = _KNEE_HZ * np.exp((mels - _KNEE_MELS) / _MELS_A_NEPER)
    edges = np.where(mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, above_knee)
    hertz = np.linspace(0, mel.rate_hz // 2, mel.window // 2 + 1)
    corners = (edges[n : n + 3] for n in range(bins))
    return np.stack([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners], axis=1)


def log_mel(samples: Array, mel: Mel, shape: Shape) -> Array:
    """Return a clip as [frames, bins], as Whisper takes it. Silence fills what it leaves."""
    frames, bins = shape
    whole = np.pad(samples.astype(np.float64), (0, frames * mel.hop - len(samples)))
    padded = np.pad(whole, mel.window // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, mel.window)[:: mel.hop][:frames]
    power = np.square(np.abs(np.fft.rfft(windows * np.hanning(mel.window + 1)[:-1])))
    bels = np.log10(np.maximum(power @ _filters(mel, bins), _LEAST_POWER))
    return np.asarray((np.maximum(bels, bels.max() - _RANGE_BELS) + 4) / 4, np.float32)


def _clips(samples: Array, most: int, pause: int) -> list[Array]:
    """Cut a recording into clips of at most so many samples, each at its quietest late moment."""
    clips = []
    while len(samples) > most:
        first = most - int(most * _CUT_SHARE) // pause * pause
        late = np.square(samples[first:most]).reshape(-1, pause).sum(axis=1)
        end = first + int(late.argmin()) * pause + pause // 2 if len(late) else most
        clips.append(samples[:end])
        samples = samples[end:]
    return [*clips, samples]


def _of_files(paths: list[Path], mel: Mel, shape: Shape) -> Array:
    headers, most = [*map(read_header, paths)], shape[0] * mel.hop
    if sum(-(-header.length_at(mel.rate_hz) // most) for header in headers) > _MOST_CLIPS:
        raise BitlineError(
            f"the sound makes more than {_MOST_CLIPS:,} clips of {most / mel.rate_hz:g} s: "
            "give it in parts"
        )
    recordings = (read_samples(header, mel.rate_hz, 1)[:, 0] for header in headers)
    pause = max(int(_PAUSE_S * mel.rate_hz), 1)
    return np.stack(
        [log_mel(x, mel, shape) for whole in recordings for x in _clips(whole, most, pause)]
    )


def read_frames(data: Any, mel: Mel, shape: Shape) -> Array:
    """Return [clips, frames, bins], from a sound file, a folder of them, or `input_features`.

    Those are [bins, frames] for each clip, as the transformers library makes them.
    """
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() not in (".npy", ".npz"):
        path = Path(data)
        inside = (x for x in path.rglob("*") if is_sound(x) and not x.name.startswith("."))
        if not (paths := sorted(inside) if path.is_dir() else [path]):
            raise BitlineError(f"{path} holds no sound files")
        return _of_files(paths, mel, shape)
    if isinstance(data := opened(data), Mapping):
        if not (names := [name for name in ("input_features", "x") if name in data]):
            raise BitlineError("the data has no array for the input 'input_features' (or 'x')")
        data = data[names[0]]
    features = as_array(data, "the frames of sound")
    if features.shape[-2:] != shape[::-1] or features.ndim > 3 or not features.size:
        raise BitlineError(
            f"this model takes sound: a file, or input_features of shape {list(shape[::-1])}, "
            f"and not {list(features.shape)}"
        )
    if not np.isfinite(features).all():
        raise BitlineError("the frames of sound hold NaN or infinity")
    return np.ascontiguousarray(features.reshape(-1, *shape[::-1]).swapaxes(1, 2), np.float32)
