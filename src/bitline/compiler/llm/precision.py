"""Choosing each matrix's bits, and what its inputs need to keep the scores within `--max-error`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf

from bitline._base.types import Array
from bitline.compiler.llm.calibration import Quantized, quantize_model, rounding_error
from bitline.compiler.llm.config import Config
from bitline.compiler.llm.forms import Form, Forms, Wishes, first_forms, for_matrix
from bitline.compiler.llm.harm import Harm, harms
from bitline.compiler.llm.reference import Texts
from bitline.compiler.llm.source import ModelFiles
from bitline.compiler.quant.refine import DEFAULT_MAX_ERROR

# With few bits, a model may have so many more for each weight: for its scales, biases and
# smoothing, and for the matrices that need them.
EXTRA_BITS = 0.49
_FLOAT_BITS = 32
_LEAST_BITS = 2
# Of a normal distribution in 15 even levels, and by how much each further bit divides it.
_FOUR_BIT_VARIANCE, _GAIN_OF_A_BIT = 0.0129, 3.45
_SHARE_OF_BOUND = 0.85  # for the matrices' rounding; the cache and new texts add to it
_ANALOG_SHARE = 0.6  # likewise, where noise is to come
_TRIES = 3


@dataclass(frozen=True)
class Outcome:
    quantized: Quantized
    harms: Mapping[str, Harm] | None  # if they were needed
    notes: tuple[str, ...] = ()


def _variance(bits: int) -> float:
    return float(_FOUR_BIT_VARIANCE * _GAIN_OF_A_BIT ** (4 - bits))


def stored_bits(config: Config, forms: Forms) -> float:
    """Return the mean bits of a weight, with all the constants that go with the matrices."""
    shapes = config.matrices.values()
    floats = sum(2 * (x.outputs + x.inputs) for x in shapes) + config.vocabulary  # and the ranks
    return (
        sum(forms[x.name].bits * x.weights for x in shapes) + _FLOAT_BITS * floats
    ) / config.weights


def _raises(
    config: Config, forms: Forms, wishes: Wishes, found: Mapping[str, Harm] | None
) -> Iterator[str]:
    """Yield a matrix for each bit that could be added, with those first that gain most by it.

    Without `found`, all matrices count as equally harmful.
    """
    gains = {}
    for shape in (x for x in config.matrices.values() if not wishes.has_set_bits(x)):
        harm = found[shape.name].surprise * found[shape.name].left if found else 1.0
        for bits in range(forms[shape.name].bits, wishes.most_bits):
            gains[shape.name, bits] = harm * _variance(bits) / shape.weights
    return (name for name, _ in sorted(gains, key=lambda step: -gains[step]))


def _with_bit(form: Form) -> Form:
    return replace(form, bits=form.bits + 1)


def with_extra_bits(
    config: Config, forms: Forms, wishes: Wishes, found: Mapping[str, Harm] | None
) -> dict[str, Form]:
    """Spend what is left of the extra bits."""
    raised = dict(forms)
    if wishes.bits == "auto":
        return raised
    spare = (wishes.bits + EXTRA_BITS - stored_bits(config, forms)) * config.weights
    for name in _raises(config, forms, wishes, found):
        if (cost := config.matrices[name].weights) <= spare:
            raised[name], spare = _with_bit(raised[name]), spare - cost
    return raised


def _expected(forms: Forms, found: Mapping[str, Harm]) -> float:
    """Return the square of the error that rounding should leave in the scores."""
    return sum(found[x].error * found[x].left * _variance(form.bits) for x, form in forms.items())


def _fewest_bits(
    config: Config, wishes: Wishes, found: Mapping[str, Harm], allowed: float
) -> dict[str, Form]:
    forms = first_forms(config, wishes)
    free = (x.name for x in config.matrices.values() if not wishes.has_set_bits(x))
    forms |= {name: replace(forms[name], bits=_LEAST_BITS) for name in free}
    expected = _expected(forms, found)
    for name in _raises(config, forms, wishes, found):
        if expected <= allowed:
            break
        before, forms[name] = forms[name], _with_bit(forms[name])
        expected += _expected({name: forms[name]}, found) - _expected({name: before}, found)
    return forms


def _automatic(
    config: Config,
    wishes: Wishes,
    found: Mapping[str, Harm],
    attempt: Callable[[Forms], tuple[Quantized, float]],
    aim: float,
) -> Quantized:
    """Return the model with the fewest bits that is within the aim, or else with the most."""
    allowed = aim**2
    for _ in range(_TRIES):
        forms = _fewest_bits(config, wishes, found, allowed)
        quantized, error = attempt(forms)
        if error <= aim:
            return quantized
        allowed = _expected(forms, found) * (0.9 * aim / error) ** 2
    return attempt(first_forms(config, wishes))[0]


def _widened(quantized: Quantized, wishes: Wishes) -> Quantized:
    forms = {
        name: form if for_matrix(wishes.precisions, name) else replace(form, passes=2)
        for name, form in quantized.forms.items()
    }
    return replace(quantized, forms=forms)


def quantized_within_bound(
    source: ModelFiles, texts: Texts, wishes: Wishes, exam: Texts, wanted: Array
) -> Outcome:
    """Quantize a model. `exam` is a few of the texts, for which the float model gives `wanted`."""
    config, bound = source.config, wishes.max_error or DEFAULT_MAX_ERROR
    forms = first_forms(config, wishes)

    def attempt(forms: Forms) -> tuple[Quantized, float]:
        quantized = quantize_model(source, texts, forms, wishes.clips)
        return quantized, rounding_error(source, exam, wanted, quantized)

    has_choices = wishes.bits == "auto" or with_extra_bits(config, forms, wishes, None) != forms
    found = harms(source, texts) if has_choices or wishes.is_analog else None
    aim = bound * (_ANALOG_SHARE if wishes.is_analog else _SHARE_OF_BOUND)
    if wishes.bits == "auto":
        assert found
        return Outcome(_automatic(config, wishes, found, attempt, aim), found)
    forms = with_extra_bits(config, forms, wishes, found)
    # Wider inputs do next to nothing against coarse or noisy weights.
    if bound == inf or wishes.bits < 8 or wishes.is_analog:
        return Outcome(quantize_model(source, texts, forms, wishes.clips), found)
    quantized, first = attempt(forms)
    remedies, error = [], first
    if error > aim and (rotating := first_forms(config, wishes, all_rotate=True)) != forms:
        remedies.append("rotations")
        quantized, error = attempt(rotating)
    if error > aim:
        wide = _widened(quantized, wishes)
        if rounding_error(source, exam, wanted, wide) < 0.9 * error:
            remedies.append("16-bit inputs")
            quantized = wide
    without = f"without that, rounding left the scores off by some {first:.0%}"
    note = f"used {' and '.join(remedies)}: {without}"
    return Outcome(quantized, found, (note,) if remedies else ())
