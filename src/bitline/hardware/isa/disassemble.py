"""Code as text. A line is a mnemonic and `field=value` pairs, without fields at their default."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

from bitline.hardware.isa.codec import is_default, typed_fields
from bitline.hardware.isa.instructions import Code, End, Instruction, Loop, mnemonic
from bitline.hardware.isa.operands import Affine, Between, Choice, Rect, Signal, View, Wait


def disassemble(code: Code, layer_names: Sequence[str] = ()) -> str:
    """Return the code as assembly. `layer_names`, by tag, go into comments."""
    limits = ", ".join(f"p{number} < {limit}" for number, limit in enumerate(code.launch))
    lines = [f"LAUNCH {limits}"] if limits else []
    lines += [f"CHOICES {', '.join(map(str, code.choices))}"] if code.choices else []
    lines += [
        f"COUNTER c{i}, period={c.period}, start={c.start}" for i, c in enumerate(code.counters)
    ]
    for queue in code.queues:
        lines += ["", f"QUEUE core={queue.core}, context={queue.context}, engine={queue.engine!r}"]
        lines += _body(queue.body, layer_names)
    return "\n".join(lines) + "\n"


def _body(body: Sequence[Instruction], layer_names: Sequence[str]) -> Iterator[str]:
    """Yield a queue's lines, indented by loop, with a comment where a layer begins."""
    depth, layer = 1, None
    for step in body:
        if isinstance(step, End):
            depth -= 1
        if not isinstance(step, Loop | End) and step.layer != layer:
            layer = step.layer
            if 0 <= layer < len(layer_names):
                yield f"{'  ' * depth}# {layer_names[layer]!r}"
        yield "  " * depth + line(step)
        if isinstance(step, Loop):
            depth += 1


def line(step: Instruction) -> str:
    """Return one instruction as a line of assembly."""
    shared = [name for name, _, _ in typed_fields(Instruction)]
    declared = sorted(typed_fields(type(step)), key=lambda field: field[0] in shared)
    pairs = [
        f"{name}={_show(getattr(step, name))}"
        for name, _, default in declared
        if not is_default(getattr(step, name), default)
    ]
    return f"{mnemonic(type(step))} {', '.join(pairs)}".rstrip()


def _show(value: Any) -> str:
    match value:
        case View():
            return _view(value)
        case Affine():
            return _affine(value)
        case Wait():
            return f"c{value.counter} >= {_affine(value.value)}"
        case Signal():
            last = f", last=[{', '.join(f'i{loop}' for loop in value.last)}]" if value.last else ""
            return f"c{value.counter}({_affine(value.value)}{last})"
        case Between():
            return f"{value.low} <= p{value.parameter} <= {value.high}"
        case Choice():
            return f"choice({value.number}, {_view(value.flag)})"
        case Rect():
            plain = value.down == value.across == value.signs == 1
            return f"rect{astuple(value)[: -3 if plain else None]}"
        case tuple():
            return f"[{', '.join(_show(item) for item in value)}]"
    return repr(value)


def _affine(value: Affine, more: Sequence[tuple[str, int]] = ()) -> str:
    terms = [(f"p{number}", step) for number, step in enumerate(value.launch)]
    terms += [*((f"i{loop}", step) for loop, step in enumerate(value.steps)), *more]
    parts = [name if k == 1 else f"-{name}" if k == -1 else f"{k}*{name}" for name, k in terms if k]
    if value.constant or not parts:
        parts.append(str(value.constant))
    text = "+".join(parts).replace("+-", "-")
    text = text if value.floor is None else f"max({text}, {value.floor})"
    return text if value.cap is None else f"min({text}, {value.cap})"


def _view(view: View) -> str:
    coordinates = [
        _affine(start, [(f"d{i}", dim.step) for i, dim in enumerate(view.dims) if dim.axis == axis])
        for axis, start in enumerate(view.start)
    ]
    parts = [
        *([f"core={view.core}"] if view.scope != "global" else []),
        f"base={view.base}",
        f"shape={_show(view.shape)}",
        f"strides={_show(view.strides)}",
        f"at=[{', '.join(coordinates)}]",
        f"size={_show(tuple(dim.size for dim in view.dims))}",
        *([f"fill={view.fill!r}"] if view.fill is not None else []),
        *([f"ring={view.ring}", f"ring_axis={view.ring_axis}"] if view.ring else []),
        *([f"ring_start={view.ring_start}"] if view.ring_start else []),
        *([f"bits={view.bits}"] if view.is_packed else []),
    ]
    return f"{view.scope}.{view.dtype}({', '.join(parts)})"
