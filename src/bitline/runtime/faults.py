"""Finding, without data, the faults that any run of a program would meet."""

from math import prod

from bitline.data.host import check_segment
from bitline.errors import Fault
from bitline.hardware.isa import instructions as isa
from bitline.runtime.link import ProgramLink, sizes_of
from bitline.sim.chip import ExecutionOrder, VirtualChip

Sizes = dict[int, int | None]  # the elements of each of the host's tensors, where they are known


def _need_tensor(sizes: Sizes, number: int, elements: int | None, who: object) -> None:
    if number not in sizes:
        raise Fault(f"{who} takes the host's tensor {number}, which nothing has made")
    if None not in (elements, sizes[number]) and elements != sizes[number]:
        raise Fault(f"{who} takes {elements:,} values, and the host's tensor has {sizes[number]:,}")


def _check_host(chip: VirtualChip) -> None:
    """Play the host's turns with the sizes of its tensors in place of their values."""
    binary, link = chip.program.binary, ProgramLink(chip, ExecutionOrder())

    def elements(shape: tuple[int, ...]) -> int | None:
        return None if binary.language or -1 in shape else prod(shape)

    sizes: Sizes = {port.slot: elements(port.shape) for port in binary.inputs}
    for _, turn in chip.schedule(1, link.pace).turns:
        step = link.step(turn)
        match step.instruction:
            case isa.Write(dst, number):
                _need_tensor(sizes, number, elements(sizes_of(dst)), step)
            case isa.Read(src, number):
                sizes[number] = elements(sizes_of(src))
            case isa.Call(segment, inputs, outputs):
                for number in inputs:
                    _need_tensor(sizes, number, None, step)
                results = check_segment(binary.host_models[segment], len(inputs))
                sizes |= dict.fromkeys(outputs[:results])
    for port in binary.outputs:
        _need_tensor(sizes, port.slot, elements(port.shape), f"the output '{port.name}'")


def check_faults(chip: VirtualChip) -> None:
    """Raise the program's first fault."""
    if not chip.program.binary.lacks_weights:  # whose every read of a weight is of unwritten memory
        chip.checked, chip.images  # noqa: B018  # each of which raises the faults that it meets
    _check_host(chip)
