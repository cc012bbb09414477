"""What the user asks of the planner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from bitline.compiler.graph.nest import PLAIN, Replication
from bitline.compiler.plan.plan import Plan
from bitline.compiler.plan.switches import Switches

Goal = Literal["latency", "throughput", "memory", "energy", "accuracy"]


@dataclass(frozen=True)
class Remedy:
    """A remedy is what one layer, or one pass of it, gets against analog errors."""

    spread: Replication = PLAIN
    high_bit: bool = False
    is_digital: bool = False  # the vector units compute it, and it takes no cells


@dataclass(frozen=True)
class CompileOptions:
    goal: Goal = "latency"
    strategy: str = "search"  # the name of a mapper
    effort: int = 1  # the Plans that are timed on the virtual chip; one needs no timing
    switches: Switches = field(default_factory=Switches)
    plan: Plan | None = None  # the user's own, in place of a search
    remedies: Mapping[str, Remedy] | None = None  # by the name of a pass, once they are chosen
    batch: int | None = None  # texts that a language model decodes at once
