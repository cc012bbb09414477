"""The debug section of a program: what explains the binary to people. The chip never reads it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from typing import Literal, cast

from pydantic import TypeAdapter

from bitline.compiler.analog import LayerReport
from bitline.compiler.graph.fingerprint import Fingerprints
from bitline.compiler.graph.host import HostOp
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.graph.store import dump_graph, load_graph
from bitline.compiler.plan.plan import Plan
from bitline.errors import BitlineError
from bitline.runtime.images import Preparation

json_reader = cache(TypeAdapter)  # making one takes longer than reading a small Plan


@dataclass(frozen=True)
class Facts:
    layer_names: tuple[str, ...]  # by the instructions' tag
    addresses: tuple[int, ...]  # of the Plan's buffers
    macs_on_chip: int  # as the source model counts them
    macs_on_host: int
    host_ops: tuple[HostOp, ...]
    bound_cycles: int
    bound_interval_cycles: int
    notes: tuple[str, ...]
    compiler: str  # its version
    fingerprints: Fingerprints  # of the float graph
    images: Preparation | None  # how the calibration images were prepared
    analog: tuple[LayerReport, ...] = ()
    kernel: bool = False  # it was built from a kernel, and so has no graph and no Plan
    output_error: float | None = None  # of the worst output, from running the calibration data


def dump_debug(facts: Facts, plan: Plan, graph: Graph) -> list[bytes]:
    return [json.dumps(asdict(facts)).encode(), str(plan).encode(), *dump_graph(graph)]


def with_facts(blobs: Sequence[bytes], facts: Facts) -> list[bytes]:
    """Return a debug section with other facts, such as those that only a run can tell."""
    return [json.dumps(asdict(facts)).encode(), *blobs[1:]]


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise BitlineError("the program's debug section is malformed") from None


class Debug:
    """Each part is parsed when it is first needed."""

    def __init__(self, blobs: Sequence[bytes]) -> None:
        self.blobs = blobs

    @cached_property
    def facts(self) -> Facts:
        with _parsing():
            return cast(Facts, json_reader(Facts).validate_json(self.blobs[0]))

    def text(self, stage: Literal["plan", "graph"]) -> str:
        """Of a language model or a kernel, which keeps these as text alone."""
        with _parsing():
            return self.blobs[1 if stage == "plan" else 2].decode()

    def _need_model(self) -> None:
        if self.facts.kernel:
            raise BitlineError("this needs a model's graph, and the program is a kernel")

    @cached_property
    def plan(self) -> Plan:
        self._need_model()
        with _parsing():
            return cast(Plan, json_reader(Plan).validate_json(self.blobs[1]))

    @cached_property
    def graph(self) -> Graph:
        self._need_model()
        with _parsing():
            return load_graph(self.blobs[2:])
