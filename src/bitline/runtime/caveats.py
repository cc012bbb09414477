"""Reasons why the results of a run may mean less than they seem to."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from bitline._base.units import show_seconds
from bitline.data.samples import Samples
from bitline.hardware.analog.checked_model import CheckedModel
from bitline.hardware.analog.device_model import ROOM_CELSIUS
from bitline.hardware.analog.devices import sources_of
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Write
from bitline.sim.analog import Conditions

# These three are guesses at what tells wrongly scaled data from unusual data.
_FEW_STEPS = 4  # quantization steps that the data spans
_FEW_SAMPLES = 3  # fewer may just be quiet
_FAR = 4  # times the calibrated range
RANDOM_TOKENS = "it is calibrated on random tokens, which may cost accuracy"


def _odd_span(
    name: str, low: float, high: float, step: float, parts: Iterable[Samples]
) -> tuple[float, float] | None:
    """Return an input's least and greatest value, if they are far from this range's."""
    least, most, count, size, outside = np.inf, -np.inf, 0, 0, 0
    for part in parts:
        values = part.values[name]
        least, most = min(least, float(values.min())), max(most, float(values.max()))
        count, size = count + part.count, size + values.size
        outside += int(np.count_nonzero((values < low) | (values > high)))
    too_small = count >= _FEW_SAMPLES and 0 < most - least < _FEW_STEPS * step
    clipped = max(most, high) - min(least, low) > _FAR * (high - low)
    return (least, most) if too_small or (clipped and outside / size > 1 / _FAR) else None


def _out_of_scale(name: str, samples: Samples, write: Write) -> Iterator[str]:
    """Yield a caveat if an input's values are far from the range that it was calibrated for."""
    assert write.scale is not None
    limits = np.iinfo(write.dst.dtype)
    low, high = ((end - write.zero) * write.scale for end in (limits.min, limits.max))
    odd_span = partial(_odd_span, name, low, high, write.scale)
    # Large data is read to its end only if its first part gives cause for doubt.
    if odd_span(islice(samples.parts(), 1)) and (span := odd_span(samples.parts())):
        least, most = span
        yield (
            f"the data for '{name}' spans {least:.3g} to {most:.3g}, and the program was "
            f"calibrated for {low:.3g} to {high:.3g}: is it scaled as the calibration data was?"
        )


def _of_age(binary: Binary, age_s: float) -> Iterator[str]:
    """Yield the reasons why the age may not do what the user expects."""
    chip, device = binary.chip, binary.chip.matrix.device
    if not chip.matrix.is_analog:
        yield f"the age changes nothing, because {chip.name} is not analog"
    elif not binary.images and binary.code.arrays_used:
        yield "the age changes nothing, because this program rewrites its arrays as it runs"
    elif "drift" not in sources_of(device, age_s):
        yield (
            f"the age changes nothing, because {chip.name}'s cells do not drift: see "
            "matrix.device.model and matrix.device.drift_exponent"
        )
    else:
        if len(binary.images) < binary.code.arrays_used:
            yield "the age changes only the arrays that are programmed at load, and not the others"
        if age_s > (checked_s := CheckedModel(device).checked_s):
            yield (
                f"the device model '{device.model}' is checked up to an age of "
                f"{show_seconds(checked_s)}, and extrapolated beyond"
            )


def _of_service(binary: Binary, asked: Conditions) -> Iterator[str]:
    """Yield the reasons why a temperature, or the trim's own conditions, change nothing."""
    chip, temperatures = binary.chip, {asked.celsius, asked.at_trim.celsius} - {ROOM_CELSIUS}
    if temperatures and not chip.matrix.is_analog:
        yield f"the temperature changes nothing, because {chip.name} is not analog"
    elif temperatures and "temperature" not in sources_of(chip.matrix.device, 0, max(temperatures)):
        yield (
            f"the temperature changes nothing, because {chip.name}'s cells do not depend on it: "
            "see matrix.device.conduction_ev and matrix.device.conduction_sigma_ev"
        )
    if asked.at_trim != asked and not any(settings.probes for settings in binary.settings):
        yield "the trim's age and temperature change nothing, because this program has no trim"


def caveats(
    binary: Binary, samples: Samples | None, ideal: bool, asked: Conditions
) -> Iterator[str]:
    """Yield each caveat that applies to this program and these samples, as a message."""
    if asked.age_s and not ideal:
        yield from _of_age(binary, asked.age_s)
    if not ideal:
        yield from _of_service(binary, asked)
    if binary.uncalibrated and not (ideal or binary.synthetic):
        yield (
            "this program was compiled without calibration data, so its converters and its trim "
            "are fitted to made-up inputs: with data, it would be more accurate"
        )
    if binary.synthetic and binary.language:
        yield f"this program was compiled without calibration data, so {RANDOM_TOKENS}"
    elif binary.synthetic:
        yield (
            "this program was compiled without calibration data, on synthetic ranges: its timing "
            "holds, but not its accuracy"
        )
    if binary.synthetic or samples is None:
        return
    steps = (step for queue in binary.code.queues if queue.engine == "host" for step in queue.body)
    writes = {step.slot: step for step in steps if isinstance(step, Write) and step.scale}
    for port in binary.inputs:
        if port.slot in writes:
            yield from _out_of_scale(port.name, samples, writes[port.slot])
