"""Which lines of a program's assembly belong to which layer."""

from collections import defaultdict
from collections.abc import Sequence

from bitline.compiler.debug import Debug
from bitline.errors import BitlineError, nearest
from bitline.explore.buffers import layer_name
from bitline.hardware.isa.disassemble import disassemble
from bitline.hardware.isa.instructions import Code, End, Loop


def lines_by_layer(code: Code, lines: Sequence[str]) -> dict[int, list[int]]:
    """Return for each layer's tag the indices of its `lines`, which are the code's assembly.

    A layer has its instructions, and the heads of the queues and the loops that hold them.
    """
    steps = (step for queue in code.queues for step in queue.body)
    found = defaultdict[int, set[int]](set)
    around: list[tuple[int, set[int]]] = []  # the queue and each open loop, with the tags within
    comments: list[int] = []
    for index, line in enumerate(lines):
        if line.startswith("QUEUE"):
            around = [(index, set())]
        elif line.lstrip().startswith("#"):
            comments.append(index)
        elif line and around:
            step = next(steps)
            if isinstance(step, Loop):
                around.append((index, set()))
            elif isinstance(step, End):
                for tag in around.pop()[1]:
                    found[tag].add(index)
            else:
                found[step.layer].update([index, *comments], (head for head, _ in around))
                comments = []
                for _, tags in around:
                    tags.add(step.layer)
    return {tag: sorted(indices) for tag, indices in sorted(found.items())}


def layer_assembly(code: Code, debug: Debug, name: str) -> str:
    """Return the assembly of the layer with a name, as `profile` gives it."""
    lines = disassemble(code, debug.optional_facts.layer_names).split("\n")
    by_name = defaultdict[str, set[int]](set)
    for tag, indices in lines_by_layer(code, lines).items():
        by_name[layer_name(debug, tag)].update(indices)
    if name not in by_name:
        raise BitlineError(f"no layer '{name}' has instructions: {nearest(name, by_name)}")
    text = "".join(f"{lines[index]}\n" for index in sorted(by_name[name]))
    return text.replace("\nQUEUE", "\n\nQUEUE")
