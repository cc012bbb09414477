"""DATA as users give it: arrays, a .npy or .npz file, images, or sound."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bitline.data.array_files import open_arrays, read_arrays
from bitline.data.folders import holds_sound
from bitline.data.frames import Sound, checked_framing, open_sound, read_frames
from bitline.data.images import Preparation, read_folder
from bitline.data.labels import UnclearLabels
from bitline.data.pixels import is_image
from bitline.data.rows import Rows
from bitline.data.samples import Passes, Samples, as_samples
from bitline.data.sound import is_sound
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.isa.binary import Port


@dataclass(frozen=True)
class Folder:
    """A folder of images, or one image. They can be read only once their input is known."""

    path: Path
    preparation: Preparation = field(default_factory=Preparation)


def _is_one_image(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".npz") and is_image(path)


def opened(
    data: Any, preparation: Preparation | None = None, hop: int | None = None, defers: bool = False
) -> Any:
    """Turn a path into its arrays, a Folder of images or a Sound.

    Other data stays as it is. With `defers`, large arrays are read only when they are needed.
    """
    if not isinstance(data, str | os.PathLike):
        return data
    is_folder = os.path.isdir(data)
    has_sound = holds_sound(Path(data)) if is_folder else is_sound(Path(data))
    if hop is not None and not has_sound:
        raise BitlineError(f"--hop is for sound, such as a WAV or FLAC file, and not for {data}")
    if not has_sound and (is_folder or _is_one_image(Path(data))):
        if preparation and preparation.counts_to_255:
            message = "a mean or std is above 1, so both apply to pixels of 0..255, and not of 0..1"
            warnings.warn(message, BitlineWarning, stacklevel=2)
        return Folder(Path(data), preparation or Preparation())
    if preparation not in (None, Preparation()):
        raise BitlineError(f"--resize, --mean and --std are for a folder of images, not for {data}")
    if has_sound:
        return open_sound(Path(data), checked_framing(None, hop))
    return open_arrays(data) if defers else read_arrays(data)


def load_samples(
    ports: Sequence[Port], data: Any, limit: int | None = None, passes: Passes = None
) -> tuple[Samples, Any | None]:
    """Return the first `limit` samples, and all labels if there are any."""
    data = opened(data, defers=passes is not None)
    if isinstance(data, Sound):
        return read_frames(data, ports, limit, passes)
    if isinstance(data, Folder):
        data = read_folder(data.path, ports, data.preparation, limit, passes)
    is_input = any(port.name == "y" for port in ports)
    labels = data.get("y") if isinstance(data, Mapping) and not is_input else None
    labels = np.asarray(labels) if isinstance(labels, Rows) else labels
    samples = as_samples(ports, data, passes)
    is_cut = limit is not None and limit < samples.count
    if is_cut and isinstance(labels, np.ndarray) and labels.shape[:1] != (samples.count,):
        shape = list(labels.shape)
        labels = UnclearLabels(f"the data has {samples.count} samples, and labels of shape {shape}")
    return samples.first(limit), labels
