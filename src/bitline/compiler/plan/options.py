"""What the user asks of the planner."""

from dataclasses import dataclass, field
from typing import Literal

from bitline.compiler.plan.plan import Plan
from bitline.compiler.plan.switches import Switches

Goal = Literal["latency", "throughput", "memory", "energy", "accuracy"]


@dataclass(frozen=True)
class CompileOptions:
    goal: Goal = "latency"
    strategy: str = "search"  # the name of a mapper
    effort: int = 1  # the Plans that are timed on the virtual chip; one needs no timing
    switches: Switches = field(default_factory=Switches)
    plan: Plan | None = None  # the user's own, in place of a search
