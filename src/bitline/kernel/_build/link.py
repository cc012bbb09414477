"""From a trace to a binary: addresses, the cores' queues, and the host's."""

from collections.abc import Sequence
from math import prod

from bitline.compiler.codegen.control import within_limits
from bitline.hardware.chip.schema import Scope
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.operands import Affine, Counter, Signal, View, Wait
from bitline.kernel._build.loops import with_loops
from bitline.kernel._build.lower import SCRATCH_ROWS, QueueLowering, has_halves, view_of
from bitline.kernel._build.tensor import KernelBuffer, Tensor
from bitline.kernel._build.trace import HOST, KernelTrace, OperandLayout

_SCRATCH_ELEMENTS = 2048  # in a row: enough for the cost of issuing to vanish
_LEAST_SCRATCH_ELEMENTS = 64


def _scratch(trace: KernelTrace, core: int) -> KernelBuffer | None:
    """Allocate a core's room for widening float16, in `register` unless that is all but full."""
    forms = {form for form, _ in trace.queues.get((core, "vector"), ())}
    results = [form.operands[0] for form in forms if has_halves(form)]
    if not results:
        return None
    wanted = min(
        max(prod(x.shape) for x in results if isinstance(x, OperandLayout)), _SCRATCH_ELEMENTS
    )
    least = min(wanted, _LEAST_SCRATCH_ELEMENTS)
    scope: Scope = "register"
    if trace.free_bytes(scope, core) < 4 * SCRATCH_ROWS * least:
        scope = "shared"
    room = trace.free_bytes(scope, core) // (4 * SCRATCH_ROWS)
    elements = SCRATCH_ROWS * max(min(wanted, room), least)
    # It is in use throughout, so it lies behind all other buffers.
    end = trace.used_bytes[scope, core]
    scratch = KernelBuffer("float16 scratch", scope, core, "float32", elements, address=end)
    return trace.allocate(scratch)


def _host_queue(
    trace: KernelTrace, inputs: Sequence[Tensor], outputs: Sequence[Tensor], layer: int
) -> isa.Queue:
    """Return the host's queue, which writes the inputs and reads the outputs.

    It has counter 0. Port n has slot n, and a later slot for its bits if it is float16.
    """

    def whole(x: Tensor) -> View:
        return view_of(trace, OperandLayout(x._buffer, (x.size,), (1,)), Affine(), Affine())

    ports = len(inputs) + len(outputs)
    body: list[isa.Instruction] = []
    for slot, x in enumerate(inputs):
        bits = slot
        if x.dtype == "float16":
            bits = slot + ports
            body.append(isa.Call(0, (slot,), (bits,)))
        body.append(isa.Write(whole(x), bits, signals=(Signal(0, Affine(slot + 1)),)))
    waits = tuple(Wait(n, Affine(len(queue))) for n, queue in enumerate(trace.queues.values(), 1))
    for slot, x in enumerate(outputs, len(inputs)):
        bits = slot + ports if x.dtype == "float16" else slot
        signals = (Signal(0, Affine(slot + 1)),)
        body.append(isa.Read(whole(x), bits, waits=waits, signals=signals, layer=layer))
        if bits != slot:
            body.append(isa.Call(1, (bits,), (slot,), layer=layer))
        waits = ()
    return isa.Queue(0, 0, "host", tuple(body))


def link(
    trace: KernelTrace, cores: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Binary:
    """Return the binary of a finished trace.

    Layer 0 is the host's writes, then comes one layer for each core, and then the host's reads.
    """
    trace.place()
    trace.close(cores, len(inputs))
    scratch = [_scratch(trace, core) for core in range(cores)]
    numbers = {queue_id: number for number, queue_id in enumerate([HOST, *trace.queues])}
    queues = [_host_queue(trace, inputs, outputs, cores + 1)]
    for (core, engine), operations in trace.queues.items():
        lowering = QueueLowering(trace, (core, engine), core + 1, numbers, scratch[core])
        queues.append(isa.Queue(core, 0, engine, lowering.body(with_loops(operations))))
    operands = [*inputs, *outputs]
    counters = tuple(map(Counter, [len(operands), *map(len, trace.queues.values())]))
    ports = tuple(Port(x._buffer.name, x.shape, x.dtype, slot) for slot, x in enumerate(operands))
    models: tuple[bytes, ...] = ()
    if any(x.dtype == "float16" for x in operands):
        from bitline.compiler.frontend.onnx.halves import converters

        models = converters()
    code = within_limits(isa.Code(counters, tuple(queues)), trace.chip)
    return Binary(trace.chip, code, ports[: len(inputs)], ports[len(inputs) :], host_models=models)
