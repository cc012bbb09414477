"""Advice for a model that does not fit, and the compiles that show whether it works."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

from bitline._base.progress import report
from bitline.compiler.driver.confine import Compiled
from bitline.compiler.driver.request import Request
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import MAX_CORES

_MOST_TRIES = 6
_MOST_TRIED_CORES = 8192  # a compile for more takes minutes, which is too long for a refusal


def _settings_that_fit(
    compile_model: Callable[[Request], Compiled], request: Request, wanted: Mapping[str, int]
) -> dict[str, int] | None:
    """Follow each refusal's estimate in turn, as one shortage may hide another."""
    settings: dict[str, int] = {}
    for _ in range(_MOST_TRIES):
        if not wanted:
            break
        for key, estimate in wanted.items():
            failed = settings.get(key, 0)
            settings[key] = max(estimate, failed + failed // 8 + 1)  # so that few tries suffice
        report("Finding a chip that the model fits")
        try:
            with warnings.catch_warnings(action="ignore"):
                compile_model(replace(request, chip=load_chip(request.chip, settings)))
            return settings
        except DoesNotFit as error:
            wanted = error.wanted
        except BitlineError:  # no chip can be that large, or the model has another fault
            break
    return None


def with_advice(compile_model: Callable[[Request], Compiled], request: Request) -> Compiled:
    """Compile a model, or refuse it with the `--set` flags under which it fits."""
    try:
        return compile_model(request)
    except DoesNotFit as error:
        refusal = error
    chips = refusal.wanted.get("chips", 0)
    if _MOST_TRIED_CORES < chips * request.chip.cores_per_chip <= MAX_CORES:
        raise DoesNotFit(f"{refusal}; try --set chips={chips}", refusal.wanted)
    # A language model has the same layout without its weights, which need not be fetched.
    trial = replace(request, timing_only=bool(request.wishes and request.wishes.bits != "auto"))
    if settings := _settings_that_fit(compile_model, trial, refusal.wanted):
        flags = " ".join(f"--set {key}={value}" for key, value in settings.items())
        raise DoesNotFit(f"{refusal}; it fits with {flags}", settings)
    raise refusal
