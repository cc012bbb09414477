"""The errors of assembly: those of `bitline asm`, and the faults for which `run` refuses it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from bitline.errors import BitlineError
from bitline.hardware.isa import assemble
from bitline.hardware.isa.assemble import Assembly
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Code, Instruction
from bitline.hardware.isa.validate import Place, end_address, faults, views
from bitline.studio.language import stand_in
from bitline.studio.language.text import MAX_PROBLEMS, Document, Problem, Span
from bitline.studio.programs import Base, base_comment, base_of_code, named_base

_STEP = re.compile(r"((?:host|core \d+ \w+) queue -?\d+), instruction (\d+) \(\w+\)")
_QUEUE = re.compile(r"^(?:host|core -?\d+ \w+) queue -?\d+(?:, instruction \d+ \(\w+\))?: ")
_UNWRITTEN = "read of unwritten memory"
# An edit changes one line of thousands, so the others are parsed once.
_read_instruction = lru_cache(1 << 16)(assemble.read_instruction)


@lru_cache(4)
def parsed(document: Document) -> Assembly:
    return assemble.parse(document.text, MAX_PROBLEMS, _read_instruction)


def base_of(document: Document) -> Base | None:
    """Return the program that gives all but the code, as `--base` does."""
    named = named_base(document.path, document.text)
    return named or base_of_code(document.path, parsed(document).code)


def _syntax_span(document: Document, line: int, message: str) -> Span:
    """Return the word that a message quotes, or else the line."""
    quoted = re.search(r"'([^']+)'", message)
    pattern = rf"(?<!\w){re.escape(quoted[1])}(?!\w)" if quoted else None
    word = re.search(pattern, document.lines[line]) if pattern else None
    return Span(line, *word.span()) if word else document.whole(line)


def _line_of_whole(document: Document, binary: Binary, message: str) -> int:
    """Return the line, from 1, for a fault that names no instruction."""
    assembly = parsed(document)
    if counter := re.match(r"c(\d+) ", message):
        return assembly.counter_lines[int(counter[1])]
    if message.startswith("a counter"):
        for line, declared in zip(assembly.counter_lines, binary.code.counters):
            alone = replace(binary, code=Code((declared,), ()))
            if any(str(fault) == message for fault, _ in faults(alone)):
                return line
    word = "CHOICES" if "choice" in message else "LAUNCH"
    if re.search("choice|launch|parameter", message):
        for line, text in enumerate(document.lines, 1):
            if text.lstrip().upper().startswith(word):
                return line
    return assembly.queue_lines[0] if assembly.queue_lines else 1


def _named_lines(assembly: Assembly, message: str) -> tuple[list[int], str]:
    """Return the lines of the instructions that a fault names, and its words with those lines."""
    work = iter(assembly.work_lines())
    by_queue = {str(queue): [next(work) for _ in queue.nested()] for queue in assembly.code.queues}
    lines = [by_queue[queue][int(position)] for queue, position in _STEP.findall(message)]
    text = _STEP.sub(lambda x: f"line {by_queue[x[1]][int(x[2])]} ({x[1]})", message)
    return [*dict.fromkeys(lines)], text


def _marks(document: Document, binary: Binary, message: str) -> Iterator[Problem]:
    """Mark each instruction that a fault names. The first is the one that meets it."""
    lines, text = _named_lines(parsed(document), message)
    spans = [document.whole(n - 1) for n in lines or [_line_of_whole(document, binary, message)]]
    for span in spans:
        related = tuple((other, "This is part of the fault") for other in spans if other != span)
        yield Problem(span, text, related=related)


def _broken_rules(document: Document, binary: Binary, knows_arrays: bool) -> Iterator[Problem]:
    assembly = parsed(document)

    def line_of(place: Place) -> int:
        queue, *index = place
        return assembly.body_lines[queue][index[0]] if index else assembly.queue_lines[queue]

    for fault, place in faults(binary, knows_arrays=knows_arrays):
        if place:
            yield Problem(document.whole(line_of(place) - 1), _QUEUE.sub("", str(fault)))
        else:
            yield from _marks(document, binary, str(fault))


def _first_fault(binary: Binary, is_whole: bool = False) -> str:
    """Return the words of the fault that a check without data finds, or nothing."""
    from bitline.runtime.faults import check_faults  # Numba is slow to import
    from bitline.sim.chip import VirtualChip

    try:
        chip = VirtualChip(binary)
        if is_whole:
            check_faults(chip)
        else:
            chip.checked  # noqa: B018  # which raises the fault
    except BitlineError as fault:
        return str(fault)
    return ""


def _steps_by_line(assembly: Assembly, code: Code) -> dict[int, Instruction]:
    """Return the instructions that do work, of the assembly's own code or of a stand-in for it."""
    steps = (step for queue in code.queues for step, _ in queue.nested())
    return dict(zip(assembly.work_lines(), steps))


def _writer(assembly: Assembly, reader: int, fault: str) -> int | None:
    """Return the line that fills the buffer in which a fault's byte is read.

    Other buffers may use the same bytes at other times, and a race may name their writer.
    """
    by_line = _steps_by_line(assembly, assembly.code)
    if (byte := re.search(r"byte (\d+) of (?:core \d+'s )?(\w+)", fault)) is None:
        return None
    read = {
        (view.scope, view.core, view.base, view.dtype, end_address(view))
        for view in views(by_line[reader])
        if view.scope == byte[2] and view.base <= int(byte[1]) < end_address(view)
    }
    for line, step in by_line.items():
        dst = step.writes if line != reader else None
        if dst and (dst.scope, dst.core, dst.base, dst.dtype, end_address(dst)) in read:
            return line
    return None


def _first_race(binary: Binary) -> str:
    fault = _first_fault(stand_in.all_written(binary))
    return fault if fault.startswith("race") else ""


def _is_race(assembly: Assembly, binary: Binary, lines: tuple[int, int]) -> bool:
    """Tell whether two lines race, even if the check would come upon another race first."""
    by_line = _steps_by_line(assembly, binary.code)
    return bool(_first_race(stand_in.only_work_of(binary, [by_line[n] for n in lines])))


def _missed_writer(
    assembly: Assembly, binary: Binary, reader: int, fault: str, race: str
) -> int | None:
    """Return the line for which a reader of unwritten memory fails to wait, if there is one."""
    writer, racers = _writer(assembly, reader, fault), _named_lines(assembly, race)[0]
    if len(racers) == 2 and reader in racers:
        return writer or next(line for line in racers if line != reader)
    return writer if writer and _is_race(assembly, binary, (reader, writer)) else None


def _hazards(document: Document, binary: Binary, has_base: bool) -> Iterator[Problem]:
    fault = _first_fault(binary, has_base)
    if not fault.startswith(_UNWRITTEN):
        yield from _marks(document, binary, fault) if fault else ()
        return
    # A reader that lacks its wait runs first, and so shows as this. With all memory written, the
    # same mistake shows as a race, which names the writer too.
    assembly, race = parsed(document), _first_race(binary)
    readers, text = _named_lines(assembly, fault)
    if race and readers and (writer := _missed_writer(assembly, binary, readers[0], fault, race)):
        message = f"race with line {writer}, for which this does not wait; it shows as a {text}"
        related = ((document.whole(writer - 1), "This writes those bytes"),)
        yield Problem(document.whole(readers[0] - 1), message, related=related)
        return
    if has_base:  # without one, those bytes may be constants or state
        yield from _marks(document, binary, fault)
    yield from _marks(document, binary, race) if race else ()


def problems(document: Document) -> list[Problem]:
    assembly = parsed(document)
    code = assembly.code
    found = [Problem(_syntax_span(document, n - 1, x), x) for n, x in assembly.errors.items()]
    try:
        base = base_of(document)
    except BitlineError as error:
        line, _ = base_comment(document.text) or (0, "")
        found.append(Problem(document.whole(line), str(error)))
        base = None
    # Without a wrong LOOP or QUEUE, the lines around it would seem wrong too.
    is_shaped = all(re.search(r"\b(dst|src)=", document.lines[n - 1]) for n in assembly.errors)
    if not code.queues or not is_shaped:
        return found
    binary = replace(base.binary, code=code, flow=()) if base else stand_in.for_rules(code)
    broken = [*_broken_rules(document, binary, knows_arrays=bool(base))]
    if assembly.errors:
        broken = [x for x in broken if x.message != "a loop is empty"]
    elif not broken and base:
        broken = [*_hazards(document, binary, has_base=True)]
    elif not broken and stand_in.is_small(code):
        broken = [*_hazards(document, stand_in.for_hazards(code), has_base=False)]
    against = f" (against {base.path.name})" if base else ""
    return found + [replace(x, message=x.message + against) for x in broken[:MAX_PROBLEMS]]
