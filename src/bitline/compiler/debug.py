"""The debug section of a program: what explains the binary to people. The chip never reads it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from typing import Literal, cast

from pydantic import TypeAdapter

from bitline._base.stored import stored_as, stored_fields
from bitline.compiler.analog import LayerReport
from bitline.compiler.frontend.states import Reading
from bitline.compiler.graph.fingerprint import Fingerprints
from bitline.compiler.graph.host import HostOp
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.graph.store import dump_graph, load_graph
from bitline.compiler.plan.plan import Plan
from bitline.data.frames import Framing
from bitline.data.images import Preparation
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary

json_reader = cache(TypeAdapter)  # making one takes longer than reading a small Plan

_BEFORE_SCANS = Reading(has_scans=False)  # how a program that does not say was read


@stored_as("debug info")
@dataclass(frozen=True)
class DebugInfo:
    """This holds a program's names and reasons. A profile's figures all come from the binary."""

    layer_names: tuple[str, ...]  # by the instructions' tag
    addresses: tuple[int, ...]  # of the Plan's buffers
    host_ops: tuple[HostOp, ...]
    notes: tuple[str, ...]
    compiler: str  # its version
    fingerprints: Fingerprints  # of the float graph
    images: Preparation | None  # how the calibration images were prepared
    analog: tuple[LayerReport, ...] = ()
    kernel: bool = False  # it was built from a kernel, and so has no graph and no Plan
    output_error: float | None = None  # of the worst output, from running the calibration data
    describes: str = ""  # the `identity` of its program
    sound: Framing | None = None  # how sound is cut into its frames
    reading: Reading = _BEFORE_SCANS
    goal: str = ""  # of the compile; if it is empty, the next two are not recorded either
    preset: str = ""  # that the chip starts from
    overrides: tuple[str, ...] = ()  # the keys that a chip file or --set stated
    rewritten: Fingerprints | None = None  # of the float graph, if the quantizer rewrote it


_BLANK = DebugInfo((), (), (), (), "", {}, None)


def identity(binary: Binary) -> str:
    """Return a digest of a program's layout, by which a debug section is known to be its own.

    It leaves out the code and the values of constants and cells, which users edit to debug.
    """
    ports = [(port.name, port.shape, port.dtype) for port in binary.inputs + binary.outputs]
    blobs = *(segment.data for segment in binary.constants), *binary.host_models
    states = [state.size_bytes for state in binary.state]
    layout = binary.chip.name, ports, [len(blob) for blob in blobs], states, len(binary.images)
    return sha256(json.dumps(layout, default=int).encode()).hexdigest()[:16]


def info_text(info: DebugInfo) -> str:
    return json.dumps(info, default=stored_fields)


def dump_debug(info: DebugInfo, plan: Plan, graph: Graph) -> list[bytes]:
    return [info_text(info).encode(), str(plan).encode(), *dump_graph(graph)]


def with_info(blobs: Sequence[bytes], info: DebugInfo) -> list[bytes]:
    """Return a debug section with other facts, such as those that only a run can tell."""
    return [info_text(info).encode(), *blobs[1:]]


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise BitlineError("the program's debug section is malformed") from None


class Debug:
    """This reads a debug section, and parses each part when it is first needed."""

    def __init__(self, blobs: Sequence[bytes], binary: Binary) -> None:
        self.blobs, self._binary = blobs, binary

    @cached_property
    def info(self) -> DebugInfo:
        if not self.blobs:
            raise BitlineError("this needs the program's debug section, and it has none")
        with _parsing():
            info = cast(DebugInfo, json_reader(DebugInfo).validate_json(self.blobs[0]))
        if info.describes and info.describes != identity(self._binary):
            raise BitlineError("this needs the program's debug section, and it has another's")
        return info

    @cached_property
    def optional_facts(self) -> DebugInfo:
        """Return the info, or a blank one if the section is missing, broken or another's."""
        try:
            return self.info
        except BitlineError:
            return _BLANK

    def text(self, stage: Literal["plan", "graph"]) -> str:
        """Return the Plan or graph of a language model or kernel, which keep them only as text."""
        self.info  # noqa: B018  # which refuses another program's section
        with _parsing():
            return self.blobs[1 if stage == "plan" else 2].decode()

    def _need_model(self) -> None:
        if self.info.kernel:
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
