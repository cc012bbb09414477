"""The Plans of the simpler mappers, which a search ranks beside its own."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from bitline.compiler.driver.variants import usual_variants
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers import plans
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.plan import Plan
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

_PLANS_OF_A_FORM = 2


def plain_offers(graph: Graph, chip: Chip, options: CompileOptions) -> Iterator[tuple[Graph, Plan]]:
    """Yield the first Plans that the layers get in their usual forms."""
    for variant in usual_variants(graph, chip, options):
        with suppress(DoesNotFit):
            for plan in islice(plans(variant, chip, options), _PLANS_OF_A_FORM):
                yield variant, plan
