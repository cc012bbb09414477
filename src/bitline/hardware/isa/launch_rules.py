"""The rules for instructions' conditions, and for the launch of a language model."""

from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Instruction, Queue
from bitline.hardware.isa.language import MAX_BATCH, Serving
from bitline.hardware.isa.operands import Between
from bitline.hardware.isa.spans import need
from bitline.hardware.words.scope import beyond_the_core

_MAX_CONDITIONS = 8
_MAX_SOURCE = 1 << 20


def check_conditions(binary: Binary, queue: Queue, step: Instruction) -> None:
    chip, code = binary.chip, binary.code
    is_able = not chip.single_issue and (chip.vector.floats or beyond_the_core(chip))
    need(is_able, "a single-issue core and the Verilog core take no conditions")
    need(len(step.when) <= _MAX_CONDITIONS, f"it takes at most {_MAX_CONDITIONS} conditions")
    for place, condition in enumerate(step.when, 1):
        if isinstance(condition, Between):
            number = condition.parameter
            need(0 <= number < len(code.launch), f"p{number} is not declared")
            continue
        flag = condition.flag
        need(0 <= condition.number < len(code.choices), "its choice is not declared")
        need(place == len(step.when), "a choice is the last of the conditions")
        is_local = flag.scope != "global" and flag.core == queue.core and queue.engine != "host"
        need(is_local, "a flag lies in the memory of the core that reads it")
        is_one = flag.dtype == "bool" and not flag.dims and flag.fill is None and not flag.ring
        is_fixed = not any(start.varies for start in flag.start)
        need(is_one and is_fixed, "a flag is one bool, at a fixed place")


def _is_possible(serving: Serving, tokens: int, vocabulary: int) -> bool:
    if not 1 <= serving.in_flight <= serving.batch <= MAX_BATCH:
        return False
    if not (encoder := serving.encoder):
        return serving.texts_at_once <= tokens
    named = *encoder.prompt, *(token for _, token in encoder.languages)
    are_tokens = encoder.prompt and all(0 <= token < vocabulary for token in named)
    sizes = encoder.length, *encoder.stages, *(vars(encoder.mel).values() if encoder.mel else ())
    are_sizes = encoder.stages and all(0 < size <= _MAX_SOURCE for size in sizes)
    return bool(serving.texts_at_once <= tokens and are_tokens and are_sizes)


def suits_language(binary: Binary) -> bool:
    """Tell whether the ports and the launch are what the runtime takes a language model's for."""
    assert binary.language
    serving, ranks = binary.language.serving, [len(port.shape) for port in binary.inputs]
    source = [] if not serving.encoder else [2] if serving.encoder.mel else [1]
    if ranks != [1, *source] or [len(port.shape) for port in binary.outputs] != [2, 1]:
        return False
    if not _is_possible(serving, binary.inputs[0].shape[0], binary.outputs[0].shape[1]):
        return False
    return binary.code.launch == binary.launches.limits
