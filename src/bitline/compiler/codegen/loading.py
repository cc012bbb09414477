"""Loading a buffer from `global`, once for all the stages that read it."""

from bitline.compiler.codegen.pending import PendingInstruction, QueueId
from bitline.compiler.codegen.views import Held, LoopFrame
from bitline.compiler.graph.nest import identity
from bitline.compiler.graph.nodes import Node
from bitline.compiler.plan import work
from bitline.compiler.plan.buffers import loading_stage
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa


def load_buffer(
    tensor: Node, target: Held, source: Held, layer: int, chip: Chip
) -> PendingInstruction:
    """Return the loop that copies a buffer's part of a tensor from `global`."""
    stage = loading_stage(tensor, target.buffer, chip)
    frame, indices = LoopFrame(stage), identity(len(tensor.shape))
    rows = indices[work.row_axis(tensor.shape)] if indices else None
    touch, dims = work.Touch(tensor, stage.box, rows), frame.hull_dims(indices)
    dst, src = (
        frame.in_buffer(end, end.buffer.box, indices, dims, 0, touch, len(frame.counts), {})
        for end in (target, source)
    )
    queue_id = QueueId(stage.core, stage.context, "load")
    return PendingInstruction(
        queue_id, frame, frame.counts, layer, isa.Copy, {"dst": dst, "src": src}
    )
