"""From a user's `ideal`, `seed`, `age` and the like to the chip that is simulated."""

import shlex
import warnings
from numbers import Real
from typing import NamedTuple

from bitline._base.arguments import whole
from bitline._base.units import parse_seconds, show_seconds
from bitline.data.samples import Samples
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.analog.device_model import ROOM_CELSIUS, ZERO_CELSIUS_K
from bitline.hardware.analog.devices import check_age
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.runtime.caveats import caveats
from bitline.sim.analog import Conditions

Age = str | float | None
_MAX_CELSIUS = 1000


class Service(NamedTuple):
    """How warm a chip runs, and how old and warm it was when it was trimmed, as a user gives it."""

    celsius: float | None = None
    trim_age: Age = None
    trim_celsius: float | None = None

    def given(self) -> dict[str, bool]:
        """Return for each field whether the user gave it. A temperature of 0 counts."""
        return {name: value is not None for name, value in self._asdict().items()}


USUAL_SERVICE = Service()


def _age_seconds(name: str, age: Age) -> float:
    try:
        if isinstance(age, str):
            return parse_seconds(age)
        if age is not None and not 0 <= age < float("inf"):
            raise ValueError(f"{age} is no number of seconds")
        return float(age or 0)
    except (ValueError, TypeError, OverflowError) as error:
        raise BitlineError(f"{name}: {error}") from None


def _celsius(name: str, celsius: float | None) -> float | None:
    if celsius is None:
        return None
    is_number = isinstance(celsius, Real) and not isinstance(celsius, bool)
    if not (is_number and -ZERO_CELSIUS_K < celsius <= _MAX_CELSIUS):
        raise BitlineError(
            f"{name} takes degrees Celsius, above {-ZERO_CELSIUS_K} and up to {_MAX_CELSIUS}, "
            f"not {celsius!r:.40}"
        )
    return float(celsius)


def _asked(seed: int, age: Age, service: Service) -> Conditions:
    """Return the Conditions that a user's arguments stand for, whatever the chip."""
    age_s, celsius = _age_seconds("age", age), _celsius("celsius", service.celsius)
    trim_age_s = None if service.trim_age is None else _age_seconds("trim age", service.trim_age)
    if trim_age_s is not None and trim_age_s > age_s:
        advice = ": give --age too" if age is None else f", and not {show_seconds(age_s)}"
        raise BitlineError(
            f"a chip is trimmed before it runs, so with a trim age of {show_seconds(trim_age_s)} "
            f"the age must be that or more{advice}"
        )
    return Conditions(
        whole("seed", seed, 0, 1 << 63),
        age_s,
        celsius=ROOM_CELSIUS if celsius is None else celsius,
        trim_age_s=trim_age_s,
        trim_celsius=_celsius("trim celsius", service.trim_celsius),
    )


def conditions_of(
    chip: Chip, ideal: bool, seed: int, age: Age, service: Service = USUAL_SERVICE
) -> Conditions | None:
    """Check a user's arguments and return their Conditions, or None for a chip without errors."""
    conditions = _asked(seed, age, service)
    if ideal or not chip.matrix.is_analog:
        return None
    for age_s in conditions.age_s, conditions.at_trim.age_s:
        check_age(chip.matrix.device, age_s)
    return conditions


def refuse_uncalibrated(binary: Binary) -> None:
    """Refuse to give values from ranges that nobody asked to have made up."""
    if binary.timing_only and binary.synthetic:
        raise BitlineError(
            "this program was compiled without calibration data, so it is for timing alone. To get "
            "outputs, compile it with samples of real inputs: bitline compile MODEL --chip "
            f"{shlex.quote(binary.chip.name)} --calib DATA -o PROGRAM.blp (calib=DATA in Python). "
            "--calib random makes up ranges on purpose"
        )


def warn_of_caveats(
    binary: Binary, samples: Samples | None, ideal: bool, age: Age, service: Service = USUAL_SERVICE
) -> None:
    refuse_uncalibrated(binary)
    for caveat in caveats(binary, samples, ideal, _asked(0, age, service)):
        warnings.warn(caveat, BitlineWarning, stacklevel=4)
