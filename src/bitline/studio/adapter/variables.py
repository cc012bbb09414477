"""Counters, buffers and operands as trees of variables, whose branches are made when opened."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from bitline._base.types import Array
from bitline.debugger import memory
from bitline.debugger.commands import Debugger
from bitline.errors import BitlineError
from bitline.hardware.isa.operands import View
from bitline.studio.adapter.wire import Message

Branch = Callable[[slice], list[Message]]  # which gives some of its variables
_SHOWN_VALUES = 32  # beside a variable's name
# Finding what a buffer holds goes through all instructions, so only a short list shows values.
_MOST_PREVIEWS, _MOST_PREVIEWED_BYTES = 64, 1 << 16


def _number(value: object) -> str:
    """Return an element in the fewest digits that keep it, or -- if it is not written."""
    return "--" if value is np.ma.masked else str(value)


def _preview(values: Array) -> str:
    more = ", ..." if values.size > _SHOWN_VALUES else ""
    return f"[{', '.join(map(_number, values.ravel()[:_SHOWN_VALUES]))}{more}]"


def _leaf(name: str, value: object) -> Message:
    return {"name": name, "value": str(value), "variablesReference": 0}


class Variables:
    """These hold for one stop. The protocol knows a branch by its place in a list, from 1."""

    def __init__(self, debugger: Debugger) -> None:
        self._debugger, self._stepper = debugger, debugger.control.stepper
        self._branches: list[Branch] = []
        self._buffers = debugger.values.buffers
        copies = Counter(buffer.name for buffer in self._buffers)
        self._names = [
            x.name if copies[x.name] == 1 else f"{x.name} (b{number}, {x.place})"
            for number, x in enumerate(self._buffers)
        ]

    def _refer(self, branch: Branch) -> int:
        self._branches.append(branch)
        return len(self._branches)

    def children(self, reference: int, part: slice) -> list[Message]:
        if not 0 < reference <= len(self._branches):
            raise BitlineError("that variable is from an earlier stop")
        return self._branches[reference - 1](part)

    def _array(self, name: str, text: str, length: int, read: Callable[[], Array]) -> Message:
        def rows(part: slice) -> list[Message]:
            return [self._element(f"[{n}]", read()[n]) for n in range(length)[part]]

        return _leaf(name, text) | {
            "variablesReference": self._refer(rows),
            "indexedVariables": length,
        }

    def _element(self, name: str, values: Array) -> Message:
        if not np.ndim(values):
            return _leaf(name, _number(values))
        return self._array(name, _preview(values), len(values), lambda: values)

    def buffer(self, number: int, has_preview: bool = True) -> Message:
        buffer = self._buffers[number]
        read = cache(lambda: np.ma.atleast_1d(memory.buffer_values(self._stepper, buffer)))
        kind = f"{buffer.view.dtype}{list(buffer.shape)}"
        has_preview = has_preview and buffer.size_bytes <= _MOST_PREVIEWED_BYTES
        text = _preview(read()) if has_preview else f"{kind} in {buffer.place}"
        variable = self._array(self._names[number], text, (*buffer.shape, 1)[0], read)
        return variable | {"type": f"{kind} in {buffer.place}", "evaluateName": f"b{number}"}

    def number_of(self, name: str) -> int | None:
        """Return the buffer that a variable's name, or one such as b3, stands for."""
        numbered = [f"b{number}" for number in range(len(self._names))]
        return next((x.index(name) for x in (self._names, numbered) if name in x), None)

    def _some_buffers(self, numbers: Sequence[int], part: slice) -> list[Message]:
        return [self.buffer(n, len(numbers[part]) <= _MOST_PREVIEWS) for n in numbers[part]]

    def counters(self, part: slice = slice(None)) -> list[Message]:
        values = memory.counter_values(self._stepper)
        return [_leaf(f"c{number}", value) for number, value in enumerate(values)][part]

    def instruction(self, position: int, part: slice = slice(None)) -> list[Message]:
        """Return an instruction's operands as memory has them now, and its loops' rounds."""
        stepper = self._stepper
        step, rounds = stepper.at(position)
        found = [_leaf(f"i{loop}", index) for loop, index in enumerate(rounds)]
        found += [_leaf(f"p{number}", value) for number, value in enumerate(stepper.parameters)]
        for name, operand in memory.operands_of(step.instruction).items():
            if not isinstance(operand, View):
                found.append(_leaf(name, operand))
                continue
            values = np.atleast_1d(memory.operand_values(stepper, operand, position))
            found.append(
                self._element(name, values) | {"type": f"{operand.dtype}{list(values.shape)}"}
            )
        if stepper.start is not None:
            found.append(_leaf("cycle", stepper.start[stepper.order[position]]))
        return found[part]

    def _outputs(self, part: slice) -> list[Message]:
        slots, ports = self._stepper.slots, self._stepper.chip.program.binary.outputs
        return [
            self._element(x.name, slots[x.slot][0])
            if x.slot in slots
            else _leaf(x.name, "not read yet")
            for x in ports[part]
        ]

    def scopes(self, position: int | None) -> list[Message]:
        """Return the scopes of a queue, given the position of any next instruction."""
        tensors = [n for n, buffer in enumerate(self._buffers) if buffer.box is not None]
        others = [n for n, buffer in enumerate(self._buffers) if buffer.box is None]
        branches: dict[str, Branch] = {"Buffers": partial(self._some_buffers, tensors or others)}
        branches["Counters"] = self.counters
        if position is not None:
            branches["Instruction"] = partial(self.instruction, position)
        if tensors and others:
            branches["Tiles and constants"] = partial(self._some_buffers, others)
        branches["Outputs"] = self._outputs
        return [
            {"name": name, "variablesReference": self._refer(branch), "expensive": False}
            for name, branch in branches.items()
        ]
