"""Bitline's own mapper for chips that hold their weights: it spends spare arrays on copies."""

from collections.abc import Iterator

from bitline.compiler.mappers.interface import Mapper, MappingProblem, Placement
from bitline.compiler.mappers.resident.replication import (
    candidates,
    then_without_copies,
    usual_rules,
)

# From balancing the pipeline, which is best for throughput, to making its first result early.
_LATENCY_WEIGHTS = (0.0, 0.5, 1.0)


class Search(Mapper):
    takes_multi_point = True

    def placements(self, problem: MappingProblem) -> Iterator[Placement]:
        packings = candidates(problem, _LATENCY_WEIGHTS, usual_rules)
        if problem.goal == "throughput":
            packings.sort(key=lambda x: (x.interval_cycles, x.first_result_cycles))
        else:
            packings.sort(key=lambda x: x.first_result_cycles)
        for candidate in then_without_copies(packings, problem):
            yield Placement(candidate.layers, candidate.cut, may_move_cores=True)
