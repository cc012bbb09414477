"""The checker's rules for stages that go in step: joined loops, and buffers of blocks."""

from collections.abc import Iterator

from bitline.compiler.graph.nest import Index, box_shape
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import work
from bitline.compiler.plan.buffers import block_counts, by_tensor, target_buffers
from bitline.compiler.plan.plan import Buffer, Plan, Stage


def follows_blocks(stage: Stage, indices: tuple[Index, ...], buffer: Buffer) -> bool:
    """Tell whether each round of a stage's outermost loops touches the buffer's next block."""
    cut, loops = list(block_counts(buffer)), work.loops(stage)
    if len(indices) != len(buffer.box) or len(loops) < len(cut):
        return False
    return all(
        dict(indices[axis].terms).get(loop) == 1
        and indices[axis].bounds(stage.box) == buffer.box[axis]
        and box_shape(stage.box)[loop] == box_shape(buffer.box)[axis]
        and stage.tile[loop] == buffer.block[axis]
        for axis, (loop, _) in zip(cut, loops)
    )


def chain_problems(graph: Graph, plan: Plan) -> Iterator[str]:
    numbers = by_tensor(plan)
    for place, group in enumerate(plan.groups):
        counts: dict[tuple[int, int], list[int]] = {}
        for stage in group:
            name, node = f"a stage of {stage.layer} in group {place}", graph.by_name[stage.layer]
            nest = node.nests[stage.part]
            joined = work.loops(stage)[: stage.joined]
            shared = [count for axis, count in joined if nest.roles[axis] != "depth"]
            if len(shared) != stage.joined:
                yield f"{name} joins {stage.joined} loops, and has fewer over its outputs"
            elif counts.setdefault((stage.core, stage.context), shared) != shared:
                yield f"{name} must join the same loops as the others of its core and context"
            visits = [
                (number, access.indices if node.inputs[access.input].name == buffer.tensor else ())
                for access, number in zip(nest.operands, stage.sources)
                if number is not None and (buffer := plan.buffers[number]).block
            ]
            written = work.writing(node, stage).box
            visits += [
                (number, nest.output)
                for number in target_buffers(plan, numbers[stage.layer], written)
                if plan.buffers[number].block
            ]
            for number, indices in visits:
                if not follows_blocks(stage, indices, plan.buffers[number]):
                    yield f"{name} must go through the blocks of buffer {number} in its outer loops"
