"""The best pipeline on a chip that holds its weights, over all forms of the model's layers.

Rivals are timed before any converter is fitted, since that takes long and changes no cycle.
"""

from bitline._base.progress import report
from bitline.compiler.analog.mapping import Mapped, idle_choices, onto_spare_rows
from bitline.compiler.driver.variants import searched_variants
from bitline.compiler.mappers.resident import search
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.quant import Quantized
from bitline.compiler.tuning import best_of
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip


def _is_for(chip: Chip, options: CompileOptions) -> bool:
    """Tell whether all arrays may go to speed. Techniques against errors have the first claim."""
    if not chip.matrix.holds_weights or chip.single_issue:
        return False
    takes_arrays = options.goal == "accuracy" or {"replicate", "pn"} & {*options.switches.enabled}
    is_searched = options.strategy == "search" and options.goal != "memory" and not options.plan
    return is_searched and not (takes_arrays and chip.matrix.is_analog)


def best_pipeline(quantized: Quantized, chip: Chip, options: CompileOptions) -> Mapped | None:
    """Return None if this search does not apply, or if none of its Plans fits."""
    if not _is_for(chip, options):
        return None
    report("Planning")
    graphs = list(searched_variants(quantized.graph, chip, options))
    offers = list(search.offers(graphs, chip, options.goal, options.effort))
    if len(offers) > 1 or not chip.matrix.is_analog:
        if (winner := best_of(offers, chip, options)) is None:
            return None
        if not chip.matrix.is_analog:
            return Mapped(*winner, notes=idle_choices(chip, options))
        offers = [winner[:2]]
    try:
        return onto_spare_rows(*offers[0], quantized.calibration, chip, options) if offers else None
    except DoesNotFit:
        return None
