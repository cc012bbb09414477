"""A sound file, or a folder of them, cut into the frames that a model takes."""

import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitline._base.arguments import whole
from bitline._base.progress import track
from bitline._base.stored import stored_as
from bitline._base.types import Array, Shape
from bitline.data.folders import SOUNDS, listing
from bitline.data.labels import UnclearLabels
from bitline.data.rows import Rows
from bitline.data.samples import Passes, Samples, as_samples
from bitline.data.sound import MAX_RATE_HZ, MAX_VALUES, Clip, read_header, read_samples
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.isa.binary import Port

_RATE_NAMES = ("sr", "fs", "sample_rate", "sampling_rate", "samplerate", "sampleRate")
_STEREO = 2
_FULL_SCALE_INT16 = 32768


@stored_as("sound framing")
@dataclass(frozen=True)
class Framing:
    """How sound becomes frames. What is None is left to the files and the model's input."""

    rate_hz: int | None = None
    hop: int | None = None  # samples from one frame to the next

    def over(self, stored: "Framing") -> "Framing":
        """Take from `stored` whatever is not given here."""
        return Framing(self.rate_hz or stored.rate_hz, self.hop or stored.hop)


@dataclass(frozen=True)
class Sound:
    """Sound files, which can be cut into frames only once the input that they are for is known."""

    clips: tuple[Clip, ...]
    labels: Array | UnclearLabels | None  # one for each clip
    framing: Framing = field(default_factory=Framing)

    def framed(self, stored: Framing | None) -> "Sound":
        """Return this sound, to be cut as `stored` says wherever it does not say itself."""
        return replace(self, framing=self.framing.over(stored or Framing()))


@dataclass(frozen=True)
class _Frame:
    """This is how an input holds a frame."""

    port: Port
    length: int  # in samples of one channel
    channels: int = 1
    channels_first: bool = False


def checked_framing(rate_hz: Any, hop: Any) -> Framing:
    """Return the framing that a user asks for."""
    return Framing(
        None if rate_hz is None else whole("--sample-rate", rate_hz, 1, MAX_RATE_HZ),
        None if hop is None else whole("--hop", hop, 1, MAX_VALUES),
    )


def open_sound(path: Path, framing: Framing) -> Sound:
    """Read the header of a sound file, or of each in a folder."""
    paths, labels = listing(path, SOUNDS) if path.is_dir() else ([path], None)
    return Sound(tuple(map(read_header, paths)), labels, framing)


def usual_rate_hz(sound: Sound) -> int:
    """Return the rate that most of the files have."""
    rates = Counter(clip.rate_hz for clip in sound.clips)
    rate_hz = rates.most_common(1)[0][0]
    if len(rates) > 1:
        message = f"the sound files differ in rate, and all are brought to {rate_hz:,} Hz: "
        message += "compile with --sample-rate if the model takes another"
        warnings.warn(message, BitlineWarning, stacklevel=2)
    return rate_hz


def rate_arrays(rate_hz: int) -> dict[str, Array]:
    """Return the sample rate under each name that a model's input for it may have."""
    return {name: np.array(rate_hz) for name in _RATE_NAMES}


def _takes_rate(port: Port) -> bool:
    is_integer = np.dtype(port.dtype).kind in "iu" and port.scale is None
    return port.name in _RATE_NAMES and is_integer and prod(port.shape) == 1


def _takes_pcm(port: Port) -> bool:
    """Tell whether an input takes the integers of a 16-bit file, and not real values."""
    return port.dtype == "int16" and port.scale in (None, 1)


def _frame_of(ports: Sequence[Port]) -> _Frame:
    """Find the input that takes samples, and how long its frames are."""
    free = [port for port in ports if port.fixed is None and not _takes_rate(port)]
    if len(free) != 1:
        names = [port.name for port in free]
        raise BitlineError(f"sound serves a model with one input, and this one has {names}")
    port = free[0]
    if np.dtype(port.dtype).kind != "f" and port.scale is None and not _takes_pcm(port):
        raise BitlineError(
            f"the input '{port.name}' takes {port.dtype}, and sound is real values or int16"
        )
    lengths = [length for length in port.shape if length != 1]
    if len(lengths) < 2:
        return _Frame(port, prod(lengths))
    if len(lengths) == 2 and _STEREO in lengths:
        return _Frame(port, max(lengths), _STEREO, channels_first=lengths[0] == _STEREO)
    raise BitlineError(
        f"the input '{port.name}' has shape {list(port.shape)}, which is no frame of sound: "
        "a model that takes features, such as a spectrogram, needs them in a .npz file"
    )


def _hop(frame: _Frame, framing: Framing) -> int:
    hop = framing.hop or frame.length
    if hop > frame.length:
        raise BitlineError(
            f"--hop {hop} would skip sound, since the input '{frame.port.name}' takes "
            f"{frame.length} samples"
        )
    return hop


def check_no_overlap(ports: Sequence[Port], framing: Framing) -> None:
    """Refuse a hop with which a streamed model, that keeps its own past, would hear sound twice."""
    length = _frame_of(ports).length
    if framing.hop not in (None, length):
        raise BitlineError(
            f"the program was compiled with --stream for {length:,} new samples a frame: "
            f"compile it again for --hop {framing.hop}"
        )


def describe(ports: Sequence[Port], framing: Framing) -> str:
    """Say how sound reaches these inputs, or refuse them if it cannot."""
    frame = _frame_of(ports)
    hop = _hop(frame, framing)
    text = f"sound goes to '{frame.port.name}' in frames of {frame.length:,} samples"
    if framing.rate_hz is None:
        return f"{text}, one every {hop:,}"
    text += f" at {framing.rate_hz:,} Hz, one every {hop:,} ({framing.rate_hz / hop:.6g} a second)"
    rates = [f"; '{port.name}' is set to {framing.rate_hz}" for port in ports if _takes_rate(port)]
    return text + "".join(rates)


def _rate_hz(sound: Sound, ports: Sequence[Port]) -> int:
    """Return the rate at which the model is to hear the sound."""
    if sound.framing.rate_hz:
        return sound.framing.rate_hz
    if fixed := [port.fixed for port in ports if _takes_rate(port) and port.fixed]:
        return whole("the program's sample rate", fixed[0], 1, MAX_RATE_HZ)
    rate_hz = usual_rate_hz(sound)
    message = f"the program knows no sample rate, so it gets the sound at {rate_hz:,} Hz: "
    message += "compile with --sample-rate, or calibrate on sound"
    warnings.warn(message, BitlineWarning, stacklevel=2)
    return rate_hz


def _frame_counts(sound: Sound, rate_hz: int, hop: int, limit: int | None) -> list[int]:
    """Return how many frames each clip gives, up to the clip that reaches the limit."""
    counts: list[int] = []
    total = 0
    for clip in sound.clips:
        count = max(clip.length_at(rate_hz) // hop, 1)
        if limit is not None and total + count >= limit:
            return [*counts, limit - total]
        counts.append(count)
        total += count
    return counts


def _cut(samples: Array, frame: _Frame, hop: int, count: int) -> Array:
    """Return [count, channels, length]. Each frame ends one hop after the frame before it.

    Zeros stand for what came before the clip, and fill up a clip that is shorter than a hop.
    """
    heard = samples[: count * hop]
    padded = np.pad(heard, [(frame.length - hop, count * hop - len(heard)), (0, 0)])
    return sliding_window_view(padded, frame.length, axis=0)[::hop]


def _sample_shape(port: Port) -> Shape:
    return port.shape[1:] if port.shape[:1] == (1,) else port.shape


def _as_input(frames: Array, frame: _Frame) -> Array:
    """Give frames of [count, channels, length] the layout and the type of the model's input."""
    if _takes_pcm(frame.port):
        steps = np.rint(frames * _FULL_SCALE_INT16)
        frames = steps.clip(-_FULL_SCALE_INT16, _FULL_SCALE_INT16 - 1).astype(np.int16)
    if not frame.channels_first:
        frames = frames.transpose(0, 2, 1)
    return frames.reshape(len(frames), *_sample_shape(frame.port))


def read_frames(
    sound: Sound, ports: Sequence[Port], limit: int | None, passes: Passes = None
) -> tuple[Samples, Any]:
    """Return the first `limit` frames, and for each of them its file's label if there are any."""
    frame = _frame_of(ports)
    hop, rate_hz = _hop(frame, sound.framing), _rate_hz(sound, ports)
    counts = _frame_counts(sound, rate_hz, hop, limit)
    longest = max(clip.length_at(rate_hz) for clip in sound.clips[: len(counts)])
    held = max(counts) if passes else sum(counts)
    if max(held * frame.length, longest) * frame.channels > MAX_VALUES:
        raise BitlineError(
            f"at {rate_hz:,} Hz the sound or its frames have more than {MAX_VALUES:,} samples: "
            "give less sound, or a longer --hop"
        )
    starts = tuple(accumulate(counts[:-1], initial=0))

    @lru_cache(maxsize=1)  # a long file serves many parts in turn
    def frames_of(clip: int) -> Array:
        heard = read_samples(sound.clips[clip], rate_hz, frame.channels)
        return _cut(heard, frame, hop, counts[clip])

    def read(first: int, stop: int) -> Array:
        clips = range(bisect_right(starts, first) - 1, bisect_left(starts, stop))
        by_clip = [
            frames_of(clip)[max(first - starts[clip], 0) : stop - starts[clip]]
            for clip in track("Reading sound", clips)
        ]
        return _as_input(np.concatenate(by_clip), frame)

    rows = Rows((sum(counts), *_sample_shape(frame.port)), read)
    arrays: dict[str, Any] = {x.name: np.full(x.shape, rate_hz) for x in ports if _takes_rate(x)}
    arrays[frame.port.name] = rows
    samples = replace(as_samples(ports, arrays, passes), starts=starts, frame_s=hop / rate_hz)
    if isinstance(sound.labels, np.ndarray):
        return samples, np.repeat(sound.labels[: len(counts)], counts, axis=0)
    return samples, sound.labels
