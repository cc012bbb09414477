"""What the user asks of the planner."""

from dataclasses import dataclass
from typing import Literal

from bitline.compiler.plan.plan import Plan

Goal = Literal["latency", "throughput", "memory", "energy"]
Strategy = Literal["search", "puma"]


@dataclass(frozen=True)
class Aim:
    goal: Goal = "latency"
    strategy: Strategy = "search"
    effort: int = 1  # the Plans that are timed on the virtual chip; one needs no timing
    multi_point: bool | None = None  # None leaves it to the cost model
    plan: Plan | None = None  # the user's own, in place of a search
