"""Loading a program into one manufactured chip: its cells get their errors, and are trimmed."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from bitline._base.progress import track
from bitline._base.threads import side_by_side
from bitline._base.types import Array
from bitline.hardware.analog.converters import adc_offsets, sensed_floor
from bitline.hardware.analog.devices import Cells
from bitline.hardware.analog.models import MODELS
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.binary import unpack_image
from bitline.hardware.isa.instructions import Matmul
from bitline.hardware.isa.settings import Settings
from bitline.sim.analog import Conditions, reading
from bitline.sim.analog.bands import (
    Band,
    Held,
    banded,
    make_band,
    matmul_record,
    plain_settings,
    scratch_bytes,
)
from bitline.sim.analog.trim import trim
from bitline.sim.values.arrays import column_spans, held_weights, rect_weights
from bitline.sim.values.batch import AnalogArrays, Loaded

_KEPT_CELLS = 1 << 25  # of arrays that several MATMULs share
_KEPT_WEIGHTS = 1 << 25  # that the next chip or age need not work out again
_MOST_SHARING = 1.5  # MATMULs for each array, up to which threads program them
Meant = dict[tuple[bytes, int], Array]  # the weights that an image of so many bits stands for


def _array_maker(
    loaded: Loaded, conditions: Conditions, known: Meant
) -> Callable[[int, int, bytes, int], Held]:
    """Return a cached function that programs an image into one array, with the device's errors."""
    binary, matrix = loaded.program.binary, loaded.program.binary.chip.matrix
    aged, fresh = (
        Cells(matrix.device, matrix.cell_bits, age_s, conditions.sources, conditions.celsius)
        for age_s in (conditions.age_s if binary.images else 0, 0)
    )
    arrays = binary.code.arrays_used

    @lru_cache(maxsize=256)
    def meant(image: bytes, weight_bits: int) -> Array:
        if (image, weight_bits) in known:
            return known[image, weight_bits].astype(np.float32)
        weights = held_weights(matrix.for_weight_bits(weight_bits), image)
        if len(known) * weights.size < _KEPT_WEIGHTS:
            known[image, weight_bits] = weights.astype(np.int16)
        return weights

    @lru_cache(maxsize=max(_KEPT_CELLS // (matrix.rows * matrix.cols), 1))
    def made(core: int, array: int, image: bytes, weight_bits: int) -> Held:
        cells = aged if (core, array) in binary.images else fresh  # SETW writes its cells anew
        compensation = binary.compensations.get((core, array)) if "wires" in cells.sources else None
        levels = unpack_image(matrix, compensation.targets if compensation else image)
        key = core, array, conditions.seed
        conductances = cells.conductances(levels, key)
        if "wires" in cells.sources:
            from bitline.sim.analog.wires import through_wires

            conductances = through_wires(conductances + cells.floor, cells.wire_load, arrays)
        elif sensed_floor(matrix):
            conductances += cells.floor
        variances = cells.read_variance
        read_variances = variances.take(levels) if np.ptp(variances) else float(variances[0])
        offsets = adc_offsets(matrix, key)
        return Held(meant(image, weight_bits), conductances, read_variances, offsets, compensation)

    return made


def _sizes(step: Matmul) -> tuple[int, int]:
    """Return how many inputs and outputs one vector of a MATMUL has."""
    rows = len(step.x.dims) - step.groups - step.depth
    inputs, outputs = (prod(d.size.at(()) for d in view.dims[rows:]) for view in (step.x, step.dst))
    return inputs, outputs


def _bands(
    matrix: Matrix,
    step: Matmul,
    settings: Settings,
    arrays: dict[int, Held],
    at_trim: dict[int, Held],
    key: tuple[int, ...],
    converts: bool,
) -> list[Band]:
    """Build the bands of a MATMUL, and trim them if its settings have probes.

    `at_trim` has the arrays as they were when the chip was trimmed, and may be `arrays` itself.
    """
    spans, bands = column_spans(step.rects), []
    probes = settings.probe_vectors(_sizes(step)[0], step.x.dtype).astype(np.float32)
    for numbers in banded(matrix, step.rects):
        parts = [(step.rects[n], arrays[step.rects[n].array]) for n in numbers]
        gains = (settings.column_gains[spans[n]] for n in numbers)
        weights = np.hstack([rect_weights(h.weights, r, g) for (r, h), g in zip(parts, gains)])
        columns: Array = np.r_[tuple(spans[n] for n in numbers)]
        band = probed = make_band(matrix, parts, settings, columns, weights, key, converts)
        if len(probes):
            if at_trim is not arrays:
                earlier = [(rect, at_trim[rect.array]) for rect, _ in parts]
                probed = make_band(matrix, earlier, settings, columns, weights, key, converts)
            trim(probed, matrix, settings, probes, weights)
            band.worths[:], band.offsets[:] = probed.worths, probed.offsets
        bands.append(band)
    return bands


def _alike_matmuls(loaded: Loaded, conditions: Conditions) -> list[list[int]]:
    """Group the MATMULs that err by their cells, which the steps of a recurrent layer share."""
    alike: dict[object, list[int]] = {}
    for number, images in loaded.images.items():
        step, core = (
            loaded.program.steps[number].instruction,
            loaded.program.steps[number].queue.core,
        )
        assert isinstance(step, Matmul)
        if conditions.layers is None or step.layer in conditions.layers:
            form = step.rects, step.weight_bits, step.settings, step.x.dtype, _sizes(step)
            alike.setdefault((core, *form, *images.values()), []).append(number)
    return list(alike.values())


def program_arrays(
    loaded: Loaded, conditions: Conditions, meant: Meant | None = None, threads: int = 1
) -> AnalogArrays:
    """Program the arrays of every MATMUL that errs under these conditions.

    `meant` carries what no condition changes from one call for a program to the next.
    """
    meant = {} if meant is None else meant
    program, made = loaded.program, _array_maker(loaded, conditions, meant)
    is_stale = conditions.at_trim != conditions
    made_at_trim = _array_maker(loaded, conditions.at_trim, meant) if is_stale else made
    matrix, converts = program.binary.chip.matrix, "converters" in conditions.sources
    if not converts:
        matrix = matrix.model_copy(update={"dac": matrix.dac.model_copy(update={"bits": 8})})
    if not converts and "read noise" not in conditions.sources:
        # The arrays are then linear, so one read of whole inputs gives the sum of all the steps.
        matrix = matrix.model_copy(update={"input_bits": 8})

    def programmed(numbers: list[int]) -> tuple[list[Array], list[Band]]:
        step, core = program.steps[numbers[0]].instruction, program.steps[numbers[0]].queue.core
        assert isinstance(step, Matmul)
        images, bits = loaded.images[numbers[0]], step.weight_bits
        given = None if step.settings is None else program.binary.settings[step.settings]
        narrowed = matrix.for_weight_bits(bits)
        settings = given or plain_settings(narrowed, step)
        settings = settings if converts else replace(settings, input_gain=1.0)
        arrays = {array: made(core, array, image, bits) for array, image in images.items()}
        at_trim = arrays
        if is_stale and settings.probes:
            at_trim = {array: made_at_trim(core, array, x, bits) for array, x in images.items()}
        bands = _bands(narrowed, step, settings, arrays, at_trim, (conditions.seed, core), converts)
        return matmul_record(bands, settings.digital_terms, *_sizes(step)), bands

    alike = _alike_matmuls(loaded, conditions)
    # Where MATMULs share arrays, each thread would program those for itself.
    uses = sum(len(loaded.images[numbers[0]]) for numbers in alike)
    is_shared = uses > _MOST_SHARING * program.binary.code.arrays_used
    is_plugin = matrix.device.model not in MODELS.built_in  # which may not expect threads
    results = side_by_side(programmed, alike, 1 if is_shared or is_plugin else threads)
    addresses, kept = np.zeros(len(program.steps), np.int64), []
    for numbers, (record, bands) in zip(
        track("Programming the arrays", alike), results, strict=True
    ):
        addresses[numbers] = record[0].ctypes.data
        kept.append((record, bands))
    size = max((scratch_bytes(bands) for _, bands in kept), default=0)
    return AnalogArrays(reading.read.address, addresses, size, kept)
