"""Segmentation: the mean over classes of intersection over union, by scikit-learn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from bitline._base.types import Array, Shape
from bitline.data.images import image_layout
from bitline.errors import BitlineError
from bitline.metrics.measures import Measure
from bitline.metrics.task import (
    Against,
    Judge,
    Outputs,
    Part,
    Tally,
    Task,
    Undefined,
    Verdict,
    finite,
    usual_threshold,
)

_VOID = (255, -1)  # labels of pixels that do not count, as in Pascal VOC and Cityscapes
_NO_MASKS = "masks: add an array `y` with each pixel's class, or give --labels"
_MAX_CLASSES = 1 << 24  # of an output that holds class numbers


@dataclass(frozen=True)
class _Reading:
    """This is how an output gives each pixel's class."""

    name: str
    shape: Shape  # without its axes of length 1
    class_axis: int | None  # None if a pixel has one value
    is_index: bool  # that value is the class, and not the score of class 1
    threshold: float | None

    @property
    def pixels(self) -> Shape:
        return tuple(n for axis, n in enumerate(self.shape) if axis != self.class_axis)

    @property
    def classes(self) -> int:
        if self.class_axis is None:
            return _MAX_CLASSES if self.is_index else 2
        return self.shape[self.class_axis]


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _class_axis(task: Task, shape: Shape, mask: Shape | None) -> int | None:
    """Find the axis of classes: by the masks' shape, or else by the input's."""
    without = {None: shape, 0: shape[1:], len(shape) - 1: shape[:-1]}
    given, layout = _squeezed(task.binary.inputs[0].shape), image_layout(task.binary.inputs[0])
    of_input = [(layout.height, layout.width)] if layout else [given, given[1:], given[:-1]]
    for pixels in mask, *of_input:
        fitting = [axis for axis, rest in without.items() if rest and rest == pixels]
        if len(fitting) == 1:
            return fitting[0]
    if len(shape) == 2:
        return None
    if len(shape) == 3 and layout:
        return 0 if layout.channels_first else 2
    raise BitlineError(
        f"mean IoU needs a class, or the scores of all classes, for each pixel, and it cannot tell "
        f"the pixels of '{task.port.name}', which has shape {list(task.port.shape)}"
    )


def _resized(plane: Array, size: Shape, is_index: bool) -> Array:
    from PIL import Image

    how = Image.Resampling.NEAREST if is_index else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize((size[1], size[0]), how))


def _masks(reading: _Reading, size: Shape, outputs: Outputs) -> Array:
    """Return the class of each pixel of each sample. Scores are first resized to the masks."""
    values = finite(outputs, reading.name).reshape(-1, *reading.shape)
    threshold = usual_threshold(values) if reading.threshold is None else reading.threshold
    masks = np.empty((len(values), *size), np.int32)
    for number, value in enumerate(values):
        axis = reading.class_axis
        planes = value[None] if axis is None else np.moveaxis(value, axis, 0)
        if size != reading.pixels:
            planes = np.stack([_resized(plane, size, reading.is_index) for plane in planes])
        if axis is not None:
            masks[number] = planes.argmax(axis=0)
        else:
            masks[number] = planes[0] if reading.is_index else planes[0] > threshold
    return masks


def _pairs(true: Array, made: Array) -> Array:
    """Return rows of a true class, a predicted one, and how many pixels have that pair."""
    counted = true >= 0
    codes = true[counted].astype(np.int64) * _MAX_CLASSES + made[counted].clip(0, _MAX_CLASSES - 1)
    found, counts = np.unique(codes, return_counts=True)
    return np.stack([*np.divmod(found, _MAX_CLASSES), counts], axis=1)


def _mean_iou(pairs: list[Array], kept: Array) -> float:
    from sklearn.metrics import jaccard_score  # which is slow to import

    true, made, counts = np.concatenate([pairs[n] for n in np.flatnonzero(kept)]).T
    if not len(counts):
        raise Undefined("every pixel of the masks is marked to be left out")
    return float(jaccard_score(true, made, average="macro", sample_weight=counts))


def _counted(reading: _Reading, masks: Array, part: Part) -> list[Array]:
    return [*map(_pairs, part.of(masks), _masks(reading, masks.shape[1:], part.outputs))]


def _verdict_of_pairs(parts: Sequence[list[Array]]) -> Verdict:
    pairs = [*chain.from_iterable(parts)]
    of_part = partial(_mean_iou, pairs)
    return Verdict(of_part(np.ones(len(pairs), bool)), of_part=of_part)


def _verdict(reading: _Reading, masks: Array, outputs: Outputs) -> Verdict:
    return _verdict_of_pairs([_counted(reading, masks, Part(0, {}, outputs))])


def _judge(measure: Measure, against: Against, reading: _Reading, masks: Array) -> Judge:
    # The usual threshold for one score a pixel shows only in all the samples.
    is_by_sample = reading.is_index or (reading.class_axis, reading.threshold) != (None, None)
    tally = Tally(partial(_counted, reading, masks), _verdict_of_pairs) if is_by_sample else None
    return Judge(measure, against, (reading.name,), partial(_verdict, reading, masks), tally)


def _checked(masks: Array, reading: _Reading) -> Array:
    """Return the masks as class numbers, with -1 where a pixel does not count."""
    masks = masks.reshape(len(masks), *_squeezed(masks.shape[1:]))
    size = masks.shape[1:]
    if size != reading.pixels and not len(size) == len(reading.pixels) == 2:
        raise BitlineError(
            f"a mask needs a class for each of the {list(reading.pixels)} pixels of "
            f"'{reading.name}', and has shape {list(size)}"
        )
    values = np.unique(masks)
    if reading.classes == 2 and set(values.tolist()) <= {0, 255}:  # black and white
        return np.asarray(masks == 255, np.int16)
    void = [value for value in _VOID if reading.is_index or not 0 <= value < reading.classes]
    is_class = (values >= 0) & (values < reading.classes) & (values == np.floor(values))
    if len(bad := values[~is_class & ~np.isin(values, void)]):
        raise BitlineError(
            f"a mask has the value {bad[0]}, and '{reading.name}' has classes from 0 to "
            f"{reading.classes - 1}: mark pixels that do not count with 255"
        )
    return np.where(np.isin(masks, void), -1, masks.astype(np.int32))


def segments_judge(task: Task, measure: Measure) -> Judge:
    port, masks = task.port, task.truth.masks()
    shape = _squeezed(port.shape)
    is_index = port.scale is None and np.dtype(port.dtype).kind in "iub"
    mask_shape = None if masks is None else _squeezed(masks.shape[1:])
    if mask_shape == shape and len(shape) == 3 and image_layout(task.binary.inputs[0]):
        raise BitlineError("the masks have a plane for each class: give each pixel's class number")
    axis = None if is_index else _class_axis(task, shape, mask_shape)
    if task.options.threshold is not None and (is_index or axis is not None):
        raise BitlineError(f"--threshold is for one score a pixel, and '{port.name}' has classes")
    reading = _Reading(port.name, shape, axis, is_index, task.options.threshold)
    if masks is None:
        floats = _masks(reading, reading.pixels, task.float_outputs(_NO_MASKS))
        return _judge(measure, "float model", reading, floats)
    return _judge(measure, "labels", reading, _checked(masks, reading))
