"""Spending spare analog arrays on the matrices whose errors do most harm."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import sqrt

import numpy as np

from bitline.compiler.analog import LayerReport, trial
from bitline.compiler.analog.inputs import Inputs
from bitline.compiler.llm.forms import Form, choice_for
from bitline.compiler.llm.harm import Harm
from bitline.compiler.llm.layout import Job
from bitline.compiler.llm.planner import most_tokens
from bitline.compiler.llm.shards import least_chips
from bitline.compiler.plan.switches import Switches
from bitline.hardware.chip.schema import Matrix

_COPIES = 2, 3, 4, 6, 8, 12, 16
# An unsigned DAC drives every row at half its range. With rows for each sign, bytes that follow a
# rotation drive about so many times less power.
_GAIN_OF_SIGNS = 10
_TRIAL_SHAPE, _TRIAL_RANGE = (128, 32), 2.5  # in deviations of the weights
# Of a weight's range, squared: the variance that a decoder bears, and from which clipping pays.
_BEARABLE_NOISE, _CLIPPING_NOISE = 1e-3, 4e-4


def _weight_noise(matrix: Matrix) -> float:
    """Return the variance of a weight's error in its cells, over the square of its range."""
    if not matrix.is_analog:
        return 0.0
    limit = (1 << matrix.weight_bits - 1) - 1
    normal = np.random.default_rng(0).standard_normal(_TRIAL_SHAPE) * limit / _TRIAL_RANGE
    weights, none = np.rint(normal).clip(-limit, limit).astype(np.int16), np.zeros(0)
    block = trial.Block(
        weights, np.full(weights.shape[1], limit), Inputs(none, none, 0, none, False)
    )
    errors = trial.cell_errors(matrix, block, high_bit=False)
    return errors.lasting + errors.read


def clipping_pays(matrix: Matrix) -> bool:
    return _weight_noise(matrix) > _CLIPPING_NOISE


def usual_copies(matrix: Matrix) -> int:
    """Return how many times the cells of its weights a decoder tends to need, to work well."""
    return int(np.clip(round(_weight_noise(matrix) / _BEARABLE_NOISE), 1, _COPIES[-1]))


def _share(matrix: Matrix, form: Form) -> float:
    """Return a form's variance of analog errors, relative to that of the plainest."""
    if form.is_digital:
        return 0.0
    return 1 / form.copies / (_GAIN_OF_SIGNS if form.signs > 1 and not matrix.dac.signed else 1)


def _dearer_forms(matrix: Matrix, name: str, form: Form, switches: Switches) -> Iterator[Form]:
    """Yield ever more exact forms of a matrix, as far as the user has left that open."""
    if form.is_digital:
        return
    if choice_for(switches, "pn", name) is None and not matrix.dac.signed and matrix.rows > 1:
        yield (form := replace(form, signs=2))
    if (
        choice_for(switches, "replicate", name) is None
        or choice_for(switches, "replicate", name) is True
    ):
        most = form.per_array(matrix)[1] // 2
        yield from (replace(form, copies=count) for count in _COPIES if count <= most)


class Ladder:
    """These are ever dearer jobs. Each rung gives one matrix more cells, where they gain most."""

    def __init__(self, job: Job, harms: Mapping[str, Harm], switches: Switches) -> None:
        self.first, self._harms, matrix, rungs = job, harms, job.chip.matrix, []
        for name, before in job.forms.items():
            for form in _dearer_forms(matrix, name, before, switches):
                saved = _share(matrix, before) - _share(matrix, form)
                cells = form.copies * form.signs - before.copies * before.signs
                gain = harms[name].surprise * saved / (cells * job.config.matrices[name].weights)
                rungs.append((gain, name, form))
                before = form
        self._rungs = [(name, form) for _, name, form in sorted(rungs, key=lambda x: -x[0])]

    def job(self, height: int) -> Job:
        return replace(self.first, forms={**self.first.forms, **dict(self._rungs[:height])})

    def _variances(self, height: int) -> dict[str, float]:
        forms, matrix = self.job(height).forms, self.first.chip.matrix
        return {
            name: self._harms[name].error * _share(matrix, form) for name, form in forms.items()
        }

    def variance(self, height: int) -> float:
        """Return the analog errors' variance at the scores, but for one measured factor."""
        return sum(self._variances(height).values())

    def height_for(self, variance: float) -> int:
        """Return the first rung with at most this variance, or else the last."""
        return bisect_left(
            range(len(self._rungs)), True, key=lambda n: self.variance(n) <= variance
        )

    def chips_for(self, height: int) -> int | None:
        job = self.job(height)
        return least_chips(job, most_tokens(job))

    def highest_that_fits(self, most: int) -> int:
        def is_too_large(height: int) -> bool:
            return (self.chips_for(height) or 1 << 62) > self.first.chip.chips

        return bisect_left(range(1, most + 1), True, key=is_too_large)

    def reports(self, height: int, measured: float) -> list[LayerReport]:
        """Return each matrix's share of the analog error that was `measured` at this rung."""
        job, before, after = self.job(height), self._variances(0), self._variances(height)
        scale = measured**2 / max(sum(after.values()), 1e-30)

        def report(name: str, form: Form) -> LayerReport:
            of_a_weight = job.chip.matrix.for_weight_bits(form.bits).cells_per_weight
            copies = 0 if form.is_digital else form.copies
            cells = job.config.matrices[name].weights * of_a_weight * copies * form.signs
            errors = sqrt(scale * before[name]), sqrt(scale * after[name])
            used = form.treatment.high_bit, form.signs > 1
            return LayerReport(name, copies, *used, cells, *errors, form.is_digital)

        return [report(name, form) for name, form in job.forms.items()]
