"""From a user's `ideal`, `seed` and `age` to the chip that is simulated."""

import shlex
import warnings

from bitline._base.arguments import whole
from bitline._base.units import parse_seconds
from bitline.data.samples import Samples
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.analog.devices import check_age
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.runtime.caveats import caveats
from bitline.sim.analog import Conditions

Age = str | float | None


def _age_seconds(age: Age) -> float:
    try:
        if isinstance(age, str):
            return parse_seconds(age)
        if age is not None and not 0 <= age < float("inf"):
            raise ValueError(f"{age} is no number of seconds")
        return float(age or 0)
    except (ValueError, TypeError, OverflowError) as error:
        raise BitlineError(f"age: {error}") from None


def conditions_of(chip: Chip, ideal: bool, seed: int, age: Age) -> Conditions | None:
    """Check a user's arguments and return their Conditions, or None for a chip without errors."""
    seed, age_s = whole("seed", seed, 0, 1 << 63), _age_seconds(age)
    if ideal or not chip.matrix.is_analog:
        return None
    check_age(chip.matrix.device, age_s)
    return Conditions(seed, age_s)


def refuse_uncalibrated(binary: Binary) -> None:
    """Refuse to give values from ranges that nobody asked to have made up."""
    if binary.timing_only and binary.synthetic:
        raise BitlineError(
            "this program was compiled without calibration data, so it is for timing alone. To get "
            "outputs, compile it with samples of real inputs: bitline compile MODEL --chip "
            f"{shlex.quote(binary.chip.name)} --calib DATA -o PROGRAM.blp (calib=DATA in Python). "
            "--calib random makes up ranges on purpose"
        )


def warn_of_caveats(binary: Binary, samples: Samples | None, ideal: bool, age: Age) -> None:
    refuse_uncalibrated(binary)
    for caveat in caveats(binary, samples, ideal, _age_seconds(age)):
        warnings.warn(caveat, BitlineWarning, stacklevel=4)
