"""Sharing a model's groups among teams of cores, of which each hands an inference to the next."""

from collections.abc import Sequence
from typing import NamedTuple

from bitline.compiler.mappers.streamed.rough import Cost

_STEP = 1.02  # between the intervals that are tried


class Relay(NamedTuple):
    teams: tuple[int, ...]  # for each group
    interval_cycles: float


def _teams(costs: Sequence[Cost], interval_cycles: float) -> tuple[int, ...]:
    """Give each team as many groups in a row as it can do in that time."""
    teams, team, cycles = [], 0, 0.0
    for cost in costs:
        if cycles and cycles + cost.cycles > interval_cycles:
            team, cycles = team + 1, 0.0
        teams.append(team)
        cycles += cost.cycles
    return tuple(teams)


def shared_out(costs: Sequence[Cost], most_teams: int) -> Relay | None:
    """Return the relay with the shortest interval, or None if one team is as good.

    All teams share the port of `global`, so more teams than that can serve are not used.
    """
    if not costs or most_teams < 2:
        return None
    longest, total = max(x.cycles for x in costs), sum(x.cycles for x in costs)
    interval_cycles = max(longest, total / most_teams, sum(x.loading_cycles for x in costs))
    while (teams := _teams(costs, interval_cycles))[-1] >= most_teams:
        interval_cycles *= _STEP
    return Relay(teams, interval_cycles) if teams[-1] else None
