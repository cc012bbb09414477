"""What a program leaves to the host, read from the segments that its code calls."""

from collections import Counter

from bitline.compiler.debug import Debug
from bitline.compiler.graph.host import HostOp
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Call
from bitline.hardware.isa.workload import host_steps

_NO_REASON = "the program does not say why"


def _calls(binary: Binary) -> Counter[bytes]:
    """Return how often an inference runs each segment."""
    calls = Counter[bytes]()
    for step, times in host_steps(binary):
        if isinstance(step, Call):
            calls[binary.host_models[step.segment]] += times
    return calls


def macs_on_host(binary: Binary) -> int:
    """Return the multiply-accumulates that the host does in one inference."""
    if not (calls := _calls(binary)):
        return 0
    from bitline.compiler.frontend.onnx.macs import segment_macs  # ONNX is slow to import

    return sum(times * segment_macs(model) for model, times in calls.items())


def host_ops(binary: Binary, debug: Debug) -> tuple[HostOp, ...]:
    """Return the operators on the host. Only the debug section knows why they are there."""
    if not (calls := _calls(binary)):
        return ()
    if explained := debug.optional_facts.host_ops:
        return explained
    from bitline.compiler.frontend.onnx.segments import operators

    return tuple(HostOp(*operator, _NO_REASON) for model in calls for operator in operators(model))
