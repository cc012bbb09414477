"""The debugger's commands. Each takes its words, and gives lines of text."""

import re
import shlex
from collections.abc import Iterator

import numpy as np

from bitline.compiler.debug import Debug
from bitline.debugger import memory
from bitline.debugger.control import Breakpoint, Control
from bitline.debugger.listing import AssemblyLine, Listing
from bitline.debugger.stepper import Stepper
from bitline.debugger.values import FORMS, Index, Values, array_text, check_index, read_index
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.operands import View

Lines = Iterator[str | AssemblyLine]
HELP = {
    "break LAYER | LINE": "Stop before a layer's first work, or before a line of assembly",
    "watch BUFFER [INDEX]": "Stop after each write to those bytes, by any layer",
    "watch SCOPE [CORE] BYTE [COUNT]": "The same for an address. `global` takes no core",
    "breaks": "List the breakpoints",
    "delete [NUMBER]": "Remove one, or all",
    "continue": "Run to the next breakpoint, or to the end",
    "step [COUNT]": "Run one instruction, or so many",
    "finish [LAYER]": "Run until a layer is done; by default, the next instruction's",
    "restart": "Start the inference again, and keep the breakpoints",
    "where": "Show the next instruction",
    "list [LINE]": "Show the assembly around it, or around a line",
    "queues [CORE]": "Show each engine's next instruction, and what it waits for",
    "layers": "List the layers",
    "buffers [TEXT]": "List the buffers, or those with that text in their names",
    "print BUFFER [INDEX] [int | real | expected]": "Show a buffer, or the integer graph's values",
    "print .FIELD [INDEX]": "Show an operand of the next instruction, such as .src or .dst",
    "check BUFFER": "Compare a buffer with the integer graph",
    "outputs": "Show the outputs that the host has read",
    "help": "Show this",
    "quit": "Leave",
}
COMMANDS = list(dict.fromkeys(usage.split()[0] for usage in HELP))
_SHORT = {name[0]: name for name in ("break", "continue", "step", "print", "list", "quit", "help")}
_AROUND = 4  # lines
_MAX_WATCHED_BYTES = 1 << 28


def _number(word: str, what: str) -> int:
    """Read a decimal or hexadecimal number. `what` names it in the error."""
    if not re.fullmatch(r"[0-9]{1,18}|0x[0-9a-f]{1,15}", word.lower()):
        raise BitlineError(f"{what} is a whole number, not '{word}'")
    return int(word, 16 if "x" in word.lower() else 10)


def _split(line: str) -> list[str]:
    reader = shlex.shlex(line, posix=True)
    reader.whitespace_split = True
    reader.commenters = ""
    reader.escape = ""
    try:
        return list(reader)
    except ValueError:
        raise BitlineError("a quotation mark is not closed") from None


class Debugger:
    """The debugger runs command lines. A command NAME of `HELP` is its method `_NAME`."""

    def __init__(self, stepper: Stepper, debug: Debug) -> None:
        self._stepper = stepper
        self.listing = Listing(stepper, debug)
        self.values = Values(stepper, debug)
        self.control = Control(stepper, debug)
        self.is_over = False

    def execute(self, line: str) -> Lines:
        words = [] if line.lstrip().startswith("#") else _split(line)
        if not words:
            return
        name = _SHORT.get(words[0].lower(), words[0].lower())
        if name not in COMMANDS:
            raise BitlineError(f"there is no command '{words[0]}': {nearest(name, COMMANDS)}")
        usages = [usage for usage in HELP if usage.split()[0] == name]
        takes = usages[0].split()[1:]
        if (words[1:] and not takes) or (not words[1:] and takes and takes[0][0] != "["):
            raise BitlineError(f"write {', or '.join(usages)}")
        command = getattr(self, f"_{name}")
        yield from command(words[1:]) if takes else command()

    def _add(self, point: Breakpoint) -> Lines:
        yield f"breakpoint {self.control.add(point)}: {point.text}"

    def _break(self, words: list[str]) -> Lines:
        text = " ".join(words)
        is_layer = text in self.control.tag_of
        if is_layer or not (line := re.fullmatch(r"(line )?([0-9]{1,9})", text)):
            words = words[1:] if not is_layer and words[0] == "layer" else words
            return self._add(self.control.before_layer(" ".join(words)))
        if int(line[2]) not in self.listing.line_of:
            raise BitlineError(f"line {line[2]} is no instruction that does work: see `list`")
        step = self.listing.line_of.index(int(line[2]))
        return self._add(self.control.before_step(step, f"line {line[2]}"))

    def _subject(self, words: list[str]) -> tuple[str, Index]:
        """Split words into a name, which may hold spaces and brackets, and the index after it."""
        text = " ".join(words)
        known = any(buffer.name == text for buffer in self.values.buffers)
        if not known and (parts := re.fullmatch(r"(.+?) ?(\[[^\[\]]*\])", text)):
            return parts[1], read_index(parts[2])
        return text, ()

    def _address(self, scope: str, words: list[str]) -> memory.Bytes:
        """Read the words [CORE] BYTE [COUNT] as bytes of a memory."""
        chip = self._stepper.chip.program.binary.chip
        numbers = [0] if scope == "global" else []
        numbers += [_number(word, "a core, a byte or a count") for word in words]
        if len(numbers) not in (2, 3):
            core_word = "" if scope == "global" else "CORE "
            raise BitlineError(f"write watch {scope} {core_word}BYTE [COUNT]")
        core, first, count = [*numbers, 1][:3]
        size = chip.memory[scope].size
        if core >= chip.cores or not 0 < count <= min(size - first, _MAX_WATCHED_BYTES):
            raise BitlineError(f"the chip has {chip.cores} cores, and {size:,} bytes of {scope}")
        return memory.Bytes(scope, core, first, np.ones(count, bool))

    def _watch(self, words: list[str]) -> Lines:
        if words[0] in SCOPES and words[1:]:
            targets = [(" ".join(words), self._address(words[0], words[1:]))]
        else:
            name, index = self._subject(words)
            targets = []
            for number in self.values.named(name):
                buffer = self.values.buffers[number]
                check_index(buffer.view.shape, index)
                some = "part of " if index else ""
                targets.append((f"{some}b{number} '{buffer.name}'", memory.bytes_of(buffer, index)))
        for text, watched in targets:
            yield from self._add(self.control.after_writes(watched, text))

    def _breaks(self) -> Lines:
        yield from (
            f"breakpoint {n}: {point.text}" for n, point in self.control.breakpoints.items()
        )
        if not self.control.breakpoints:
            yield "there are no breakpoints"

    def _delete(self, words: list[str]) -> Lines:
        for number in [_number(word, "a breakpoint") for word in words] or [
            *self.control.breakpoints
        ]:
            if not self.control.breakpoints.pop(number, None):
                raise BitlineError(f"there is no breakpoint {number}")
            yield f"breakpoint {number} is gone"

    def _run_to(self, limit: int) -> Lines:
        for number in self.control.run_to(limit):
            point = self.control.breakpoints[number]
            yield f"breakpoint {number}: {point.text}"
            if point.watched:
                yield f"written by {self.listing.place(self._stepper.position - 1)}"
        yield from self._where()

    def _continue(self) -> Lines:
        return self._run_to(len(self._stepper.order))

    def _step(self, words: list[str]) -> Lines:
        count = _number(" ".join(words), "a count") if words else 1
        return self._run_to(self._stepper.position + count)

    def _current(self) -> int:
        if self._stepper.position >= len(self._stepper.order):
            raise BitlineError("no instruction is next: `restart` starts again")
        return self._stepper.position

    def _finish(self, words: list[str]) -> Lines:
        control = self.control
        tag = control.tag(" ".join(words)) if words else control.tags[self._current()]
        return self._run_to(control.end_of_layer(tag))

    def _restart(self) -> Lines:
        self.control.restart()
        return self._where()

    def _where(self) -> Lines:
        stepper = self._stepper
        if stepper.position < len(stepper.order):
            yield f"next: {self.listing.place(stepper.position)}"
            line = self.listing.line_of[stepper.steps[stepper.position]]
            yield AssemblyLine("    ", self.listing.lines[line - 1].strip())
        elif stepper.is_stuck:
            yield "deadlock: no engine can go on, and `queues` shows what each waits for"
        else:
            yield f"the inference is done, after {len(stepper.order):,} instructions"

    def _list(self, words: list[str]) -> Lines:
        stepper, lines = self._stepper, self.listing.lines
        ahead = stepper.steps[stepper.position :]
        current = self.listing.line_of[ahead[0]] if len(ahead) else 0
        middle = _number(" ".join(words), "a line") if words else current
        if middle > len(lines):
            raise BitlineError(f"the assembly has {len(lines):,} lines")
        for n in range(max(middle - _AROUND, 1), min(middle + _AROUND, len(lines)) + 1):
            yield AssemblyLine(f"{'>' if n == current else ' '}{n:5} ", lines[n - 1])

    def _queues(self, words: list[str]) -> Lines:
        return self.listing.queues(_number(" ".join(words), "a core") if words else None)

    def _layers(self) -> Lines:
        total = np.bincount(self.control.tags)
        done = np.bincount(self.control.tags[: self._stepper.position], minlength=len(total))
        for name, tag in self.control.tag_of.items():
            yield f"'{name}': {done[tag]:,} of {total[tag]:,} instructions done"

    def _buffers(self, words: list[str]) -> Lines:
        numbers = [n for n, x in enumerate(self.values.buffers) if " ".join(words) in x.name]
        yield from (
            map(self.values.heading, numbers) if numbers else ["no buffer has that in its name"]
        )

    def _operand(self, field: str, index: Index) -> Lines:
        operands = memory.operands_of(self._stepper.at(self._current())[0].instruction)
        known = [f".{name}" for name in operands]
        if field not in known:
            raise BitlineError(
                f"the next instruction has the operands {', '.join(known) or 'none'}"
            )
        if isinstance(operand := operands[field[1:]], View):
            values = memory.operand_values(self._stepper, operand, self._stepper.position)
            yield from (f"{field}: {operand.dtype}{list(values.shape)}", array_text(values, index))
        else:
            yield f"{field}: {operand}"

    def _print(self, words: list[str]) -> Lines:
        form = words.pop() if words[1:] and words[-1] in FORMS else "int"
        name, index = self._subject(words)
        if name.startswith(".") and all(buffer.name != name for buffer in self.values.buffers):
            if form != "int":
                raise BitlineError(f"an operand has no {form} values: print its buffer")
            return self._operand(name, index)
        return self.values.shown(name, index, form)

    def _check(self, words: list[str]) -> Lines:
        return self.values.compared(" ".join(words))

    def _outputs(self) -> Lines:
        for port in self._stepper.chip.program.binary.outputs:
            values = self._stepper.slots.get(port.slot)
            text = "not read yet" if values is None else array_text(values[0, ...])
            yield f"'{port.name}': {text}"

    def _help(self) -> Lines:
        width = max(map(len, HELP))
        return (f"{usage:{width}}  {meaning}" for usage, meaning in HELP.items())

    def _quit(self) -> Lines:
        self.is_over = True
        return iter(())
