"""The right answers for some samples, from the data itself or from `--labels`.

Each metric asks for its own kind. The classes in a folder's labels.csv are no boxes, masks or
signals, so for those metrics such data has no labels.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.data.array_files import read_arrays
from bitline.data.boxes import Boxes, boxes_of_array, cropped, read_coco, read_yolo
from bitline.data.companions import companions, files_below, is_text, twin_folder
from bitline.data.folders import IMAGES, listing
from bitline.data.frames import Framing, Sound, open_sound, read_frames
from bitline.data.images import Crop, crop_of, image_layout
from bitline.data.label_tables import Spans, read_table
from bitline.data.labels import UnclearLabels
from bitline.data.loading import Folder, load_samples
from bitline.data.masks import read_mask
from bitline.data.pixels import has_image_suffix, upright_size
from bitline.data.samples import Samples, as_array, to_real
from bitline.data.sound import has_sound_suffix, read_header
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Port

NONE = "none"  # as --labels, it sets the data's own aside
_ARRAYS, _TABLES = (".npy", ".npz"), (".txt", ".csv", ".tsv")


def numeric(labels: Any) -> Array:
    """Return labels as numbers, or say why they are none."""
    if isinstance(labels, UnclearLabels):
        raise BitlineError(labels.message)
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "U" and labels.size:
        name = next((x for x in labels.ravel() if not x.isdigit()), labels.ravel()[0])
        raise BitlineError(
            f"labels must be class numbers, such as 0 or 17, one for each sample, and '{name}' is "
            "text"
        )
    return np.atleast_1d(as_array(labels, "y"))


def _saved_array(path: Path) -> Array:
    arrays = read_arrays(path)
    if "y" not in arrays and len(arrays) != 1:
        raise BitlineError(f"{path} has the arrays {list(arrays)}: call the labels `y`")
    return arrays["y"] if "y" in arrays else next(iter(arrays.values()))


@dataclass(frozen=True)
class Truth:
    data: Any  # opened, and prepared as the program needs
    inputs: tuple[Port, ...]
    samples: Samples
    limit: int | None
    own: Any  # the labels that came with the data, for all of it
    named: Any  # a path or arrays that take their place, NONE, or None

    @property
    def is_refused(self) -> bool:
        return isinstance(self.named, str) and self.named == NONE

    @property
    def is_named(self) -> bool:
        return self.named is not None and not self.is_refused

    def emptied(self) -> "Truth":
        return replace(self, named=NONE)

    @property
    def _path(self) -> Path | None:
        if not self.is_named or not isinstance(self.named, str | os.PathLike):
            return None
        if not os.path.exists(self.named):
            raise BitlineError(f"cannot read {self.named}: there is no such file or folder")
        return Path(self.named)

    @cached_property
    def _files(self) -> list[Path] | None:
        """Return all the image or sound files of the data, or None if it is arrays."""
        if isinstance(self.data, Sound):
            return [clip.path for clip in self.data.clips]
        return listing(self.data.path, IMAGES)[0] if isinstance(self.data, Folder) else None

    @cached_property
    def _total(self) -> int:
        """Return how many samples the data has without the limit."""
        if self.limit is None or self.samples.count < self.limit:
            return self.samples.count
        if isinstance(self.data, Folder):
            return len(self._files or ())
        return load_samples(self.inputs, self.data, passes="once")[0].count

    def _first(self, labels: Any) -> Any:
        """Return the labels of the samples in use, from those of all the data."""
        if len(labels) != self._total:
            source = self._path or "`labels`"
            raise BitlineError(
                f"the data has {self._total:,} samples, and {source} has labels for {len(labels):,}"
            )
        return labels[: self.samples.count]

    def _companions(self, folder: Path, has_suffix: Callable[[str], bool]) -> list[Path | None]:
        """Return a folder's file for each file of the data. Arrays take them in their order."""
        if self._files is None:
            return list(self._first(files_below(folder, has_suffix)))
        if isinstance(self.data, Folder):
            root = self.data.path
        else:
            root = Path(os.path.commonpath([file.absolute().parent for file in self._files]))
        return companions(self._files, root, folder, has_suffix)

    def _all_companions(self, folder: Path, has_suffix: Callable[[str], bool]) -> list[Path]:
        """Return the same for the files in use, each of which must have its own."""
        used = len(self.samples.starts) if isinstance(self.data, Sound) else self.samples.count
        found = self._companions(folder, has_suffix)[:used]
        if self._files and None in found:
            raise BitlineError(f"{folder} has no file for {self._files[found.index(None)].name}")
        return [path for path in found if path]

    def _crops(self) -> Sequence[Crop | None]:
        """Return the part of each image that the model sees."""
        if not isinstance(self.data, Folder) or not self._files:
            return [None] * self.samples.count
        layout = next(filter(None, map(image_layout, self.inputs)))
        resize = self.data.preparation.resize
        return [crop_of(upright_size(x), layout, resize) for x in self._files[: self.samples.count]]

    def _given(self, wanted: str) -> Any:
        """Return the labels in use if they are arrays, or None. `wanted` says what else serves."""
        if path := self._path:
            if path.suffix.lower() not in _ARRAYS or path.is_dir():
                raise BitlineError(f"this metric takes {wanted} as --labels, and not {path}")
            return self._first(np.atleast_1d(_saved_array(path)))
        if self.is_named:
            return self._first(self.named if isinstance(self.named, list) else numeric(self.named))
        if self.is_refused or self.own is None:
            return None
        if isinstance(self.own, UnclearLabels | list):
            return self.own[: self.limit] if isinstance(self.own, list) else self.own
        is_array = isinstance(self.own, np.ndarray)
        return np.atleast_1d(self.own if is_array else as_array(self.own, "y"))[: self.limit]

    def _beyond_classes(self, wanted: str) -> Any:
        """Return the same, unless they are the data's own and have just a class for each sample."""
        if not self.is_named and self._files is not None:
            return None
        labels = self._given(wanted)
        if self.is_named or labels is None or isinstance(labels, UnclearLabels):
            return labels
        are_classes = len(labels) == self.samples.count and all(np.size(x) == 1 for x in labels)
        return None if are_classes else labels

    def _span_flags(self, tables: Sequence[Array | Spans | None]) -> Array:
        """Return each frame's label, given the spans in each sound file."""
        starts, frame_s = self.samples.starts, self.samples.frame_s
        if frame_s is None:
            raise BitlineError(f"{self._path} has spans of time, or nothing, and the data no sound")
        flags = []
        for table, count in zip(tables, np.diff([*starts, self.samples.count]).tolist()):
            if isinstance(table, np.ndarray):
                raise BitlineError(f"each file in {self._path} needs spans: a start and an end")
            flags.append(table.flags(count, frame_s) if table else np.zeros(count, np.int64))
        return np.concatenate(flags)

    def per_sample(self) -> Any:
        """Return each sample's class or row of classes, unchecked, or None if there are none."""
        path = self._path
        if path and path.is_dir() and isinstance(self.data, Sound):
            files = self._companions(path, is_text)
            if not any(files):
                raise BitlineError(f"{path} has no .txt file with the name of a sound file")
            return self._span_flags([read_table(file) if file else None for file in files])
        if path and path.suffix.lower() in _TABLES:
            table = read_table(path)
            if isinstance(table, Spans) and isinstance(self.data, Sound) and self.data.clips[1:]:
                raise BitlineError("for several sound files, --labels is a folder of their spans")
            return self._span_flags([table]) if isinstance(table, Spans) else self._first(table)
        return self._given("a .npy, .npz, .txt or .csv file")

    def for_function(self) -> Any:
        """Return the labels for a user's metric, which may be of any kind."""
        if isinstance(self.named, list):
            return self._first(self.named)
        labels = self.per_sample()
        return numeric(labels) if isinstance(labels, UnclearLabels) else labels

    def masks(self) -> Array | None:
        """Return the class of each pixel of each sample, unchecked."""
        folder = self._path
        if self.named is None and isinstance(self.data, Folder):
            folder = twin_folder(self.data.path, "masks")
        if folder and folder.is_dir():
            files = self._all_companions(folder, has_image_suffix)
            masks = [*map(read_mask, files, self._crops())]
            if len({mask.shape for mask in masks}) > 1:
                raise BitlineError(f"the masks in {folder} differ in size, and the samples do not")
            return np.stack(masks)
        labels = self._beyond_classes("a folder of masks, or a .npy or .npz file")
        return None if labels is None else self._stacked(numeric(labels))

    def _stacked(self, labels: Array) -> Array:
        """Return labels with the samples as their first axis, which a lone sample may lack."""
        count = self.samples.count
        if len(labels) != count and self.samples.form != "single":
            shape = list(labels.shape)
            raise BitlineError(f"the data has {count} samples, and labels of shape {shape}")
        return labels if len(labels) == count else labels[None]

    def _boxes_beside(self) -> Path | None:
        """Find boxes where tools put them: in a twin folder `labels`, or among the images."""
        if self.named is not None or not isinstance(self.data, Folder):
            return None
        for folder in twin_folder(self.data.path, "labels"), self.data.path:
            if folder and any(self._companions(folder, is_text)):
                return folder
        found = [*self.data.path.glob("[!.]*.json")]
        return found[0] if len(found) == 1 else None

    def boxes(self, class_count: int | None) -> list[Boxes] | None:
        """Return each sample's boxes, in the part of its image that the model sees."""
        path, count = self._path or self._boxes_beside(), self.samples.count
        if path and path.is_dir():
            files = self._companions(path, is_text)
            if not any(files):
                raise BitlineError(f"{path} has no .txt file with the name of an image")
            whole = [read_yolo(file, class_count) for file in files[:count]]
        elif path and path.suffix.lower() == ".json":
            whole = read_coco(path, self._files[:count] if self._files else None, class_count)
            whole = whole if self._files else self._first(whole)
        else:
            rows = self._beyond_classes("a COCO .json file, or a folder of YOLO .txt files")
            if rows is None:
                return None
            rows = rows if isinstance(rows, list) else self._stacked(numeric(rows))
            whole = [
                boxes_of_array(as_array(each, "y"), f"y[{n}]", class_count)
                for n, each in enumerate(self._first(rows) if len(rows) != count else rows)
            ]
        return [cropped(x, crop.part) if crop else x for x, crop in zip(whole, self._crops())]

    def _clean_sound(self, path: Path, output: Port) -> Array:
        """Cut clean sound into the output's frames, each of which ends where the input's does."""
        if not isinstance(self.data, Sound) or self.samples.frame_s is None:
            raise BitlineError(f"{path} is sound and the data is not: give a .npy file as --labels")
        rate_hz = self.data.framing.rate_hz or self.data.clips[0].rate_hz
        framing = Framing(rate_hz, round(self.samples.frame_s * rate_hz))
        if path.is_dir():
            files = self._all_companions(path, has_sound_suffix)
            clean = Sound(tuple(map(read_header, files)), None, framing)
        else:
            clean = open_sound(path, framing)
        frames, _ = read_frames(clean, [output], self.limit)
        if (frames.count, frames.starts) != (self.samples.count, self.samples.starts):
            raise BitlineError(
                f"the clean sound in {path} is not as long as the data, file by file"
            )
        return frames.values[output.name]

    def signal(self, output: Port) -> Array | None:
        """Return the real values [samples, values] that an output should have."""
        path, count, size = self._path, self.samples.count, prod(output.shape)
        if path and (path.is_dir() or has_sound_suffix(path.name)):
            return self._clean_sound(path, output).reshape(count, size)
        if size == 1:
            labels = self.per_sample()
        else:
            labels = self._beyond_classes("clean sound, or a .npy or .npz file")
        if labels is None:
            return None
        clean = self._stacked(numeric(labels))
        lengths, wanted = ([n for n in x if n != 1] for x in (clean.shape[1:], output.shape))
        is_flat = min(len(lengths), len(wanted)) <= 1
        if prod(lengths) != size or not (is_flat or lengths == wanted):
            raise BitlineError(
                f"'{output.name}' has shape {list(output.shape)}, and each sample's clean signal "
                f"{list(clean.shape[1:])}"
            )
        is_quantized = output.scale is not None and clean.dtype == output.dtype
        return (to_real(output, clean) if is_quantized else clean).reshape(count, size)
