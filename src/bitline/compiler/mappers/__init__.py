"""From the integer graph and a chip to Plans, by Bitline's own search or by another mapper."""

from collections.abc import Iterator

from bitline._base.entry_points import MAPPERS, Registry
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers.common import sequential
from bitline.compiler.mappers.completion import completions
from bitline.compiler.mappers.interface import Mapper, MappingProblem, Placement
from bitline.compiler.mappers.placement_check import WrongPlacement
from bitline.compiler.mappers.problem import mapping_problem
from bitline.compiler.mappers.resident import search, swapping
from bitline.compiler.mappers.resident.capacity import fits, too_large
from bitline.compiler.mappers.resident.puma import Puma
from bitline.compiler.mappers.resident.search import Search
from bitline.compiler.mappers.single_issue import search as single_issue
from bitline.compiler.mappers.streamed import streaming
from bitline.compiler.plan import work
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.plan import Plan
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip

STRATEGIES = Registry[Mapper]("strategy", MAPPERS, Mapper, {"search": Search, "puma": Puma})


def plans(graph: Graph, chip: Chip, options: CompileOptions) -> Iterator[Plan]:
    """Yield Plans, the best first by the cost model. Not all may find room for their buffers."""
    # These two searches choose tiles together with cores, which a Placement cannot say.
    if options.strategy == "search" and not chip.matrix.holds_weights:
        yield from streaming.plans(graph, chip, options)
        return
    if options.strategy == "search" and chip.single_issue:
        yield from single_issue.plans(graph, chip)
    layers, for_weights = work.on_matrix(graph, chip), work.for_weights(graph, chip)
    if fits(layers, for_weights, share_arrays=True):
        if options.strategy == "search" and options.goal != "memory":
            offers = search.offers([graph], chip, options.goal, options.effort)
            yield from (plan for _, plan in offers)
        problem = mapping_problem(graph, chip, options.goal)
        try:
            yield from completions(problem, _placements(options.strategy, problem))
        except WrongPlacement as error:
            raise BitlineError(
                f"the strategy '{options.strategy}' placed wrongly: {error}"
            ) from None
    elif chip.matrix.can_rewrite and options.strategy != "search":
        # Swapping asks no mapper, so its figures would be taken for those of the strategy.
        refusal = too_large(layers, chip)
        reason = f"the strategy '{options.strategy}' can place only weights that stay in arrays"
        raise DoesNotFit(f"{reason}: {refusal}", refusal.wanted)
    elif chip.matrix.can_rewrite:
        yield from sequential.plans(graph, swapping.groups(graph, chip), chip)
    else:
        raise too_large(layers, chip)


def _placements(strategy: str, problem: MappingProblem) -> Iterator[Placement]:
    mapper = STRATEGIES.find(strategy)
    count = 0
    with STRATEGIES.blaming(strategy):
        placements = mapper().placements(problem)
        if isinstance(placements, Placement):
            raise BitlineError(f"the strategy '{strategy}' must yield its Placement, not return it")
        for placement in placements:
            count += 1
            yield placement
    if not count:  # the compiler may then ask again, with a smaller form of the model
        raise DoesNotFit(f"the strategy '{strategy}' found no placement on {problem.chip.name}")
