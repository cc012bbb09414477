"""The baseline of PUMA's compiler: a balanced pipeline of whole layers, with one layer a core."""

from collections.abc import Iterator

from bitline.compiler.mappers.interface import Mapper, MappingProblem, Placement
from bitline.compiler.mappers.resident.packing import Rules
from bitline.compiler.mappers.resident.replication import candidates, then_without_copies
from bitline.errors import BitlineError


def _one_layer_a_core(most_blocks: int, interval_cycles: float) -> list[Rules]:
    return [Rules(one_layer_a_core=True, most_blocks=most_blocks, most_side_cycles=interval_cycles)]


class Puma(Mapper):
    def placements(self, problem: MappingProblem) -> Iterator[Placement]:
        if not problem.arrays_per_core:
            raise BitlineError(
                f"the strategy 'puma' is for crossbar chips, and {problem.chip.name} is systolic"
            )
        packings = candidates(problem, rules=_one_layer_a_core)
        packings.sort(key=lambda x: x.interval_cycles)
        for candidate in then_without_copies(packings, problem):
            yield Placement(candidate.layers, candidate.cut, waits_for_whole_inputs=True)
