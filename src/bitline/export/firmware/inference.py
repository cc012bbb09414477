"""One inference as the body of a C function: the host's turns, in the order of the runtime."""

import re
from collections.abc import Sequence

import numpy as np

from bitline.compiler.frontend.onnx.listing import list_segment
from bitline.errors import BitlineError
from bitline.export.firmware.body import C_TYPES, Body, Tensor
from bitline.export.firmware.operators import translate
from bitline.hardware.isa import bus
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Port
from bitline.runtime.link import ProgramLink, sizes_of


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40].lower()


def arguments(ports: Sequence[Port], role: str) -> list[Tensor]:
    """Return the ports as C arguments. The role and the number keep their names unique in C."""
    if odd := [port for port in ports if port.dtype not in (*C_TYPES, "float16")]:
        raise BitlineError(f"'{odd[0].name}' holds {odd[0].dtype}, for which C has no type")
    return [
        Tensor(
            f"{role}{number}_{identifier(port.name)}".rstrip("_"),
            "float32" if port.dtype == "float16" else port.dtype,
            port.shape,
            scale=port.scale,
            zero=port.zero,
        )
        for number, port in enumerate(ports)
    ]


def _encoding(x: Tensor) -> str:
    """Return the C that says how a tensor's values are encoded."""
    return f"(encoding){{{C_TYPES[x.dtype][0]}, {float(x.scale or 0).hex()}, {x.zero}}}"


def _is_encoded_as(x: Tensor, dtype: str, scale: float | None, zero: int) -> bool:
    """Say whether converting would change no byte. A float32 rounds integers of 32 bits."""
    is_exact = scale is None or np.dtype(dtype).itemsize <= 2
    return is_exact and (x.dtype, x.scale, x.zero) == (dtype, scale, zero)


def _copy(body: Body, to: Tensor, source: Tensor) -> None:
    if _is_encoded_as(source, to.dtype, to.scale, to.zero):
        statement = f"memcpy({to.pointer}, {source.pointer}, {to.size_bytes});"
    else:
        body.converts = True
        statement = (
            f"convert({to.pointer}, {_encoding(to)},\n"
            f"        {source.pointer}, {_encoding(source)}, {to.count});"
        )
    body.add(statement, to, source)


def _encoded(
    body: Body, x: Tensor, dtype: str, scale: float | None = None, zero: int = 0
) -> Tensor:
    """Return a tensor with the values of `x` in this encoding, which may be `x` itself."""
    if _is_encoded_as(x, dtype, scale, zero):
        return x
    converted = body.tensor(dtype, x.shape, scale, zero)
    _copy(body, converted, x)
    return converted


def _call_driver(
    body: Body, call: str, address: int, *rest: object, used: Sequence[Tensor] = ()
) -> None:
    given = ", ".join(map(str, ("driver->context", f"UINT64_C({address:#x})", *rest)))
    body.add(f"TRY(driver->{call}({given}));", *used)


def _run_segment(body: Body, model: bytes, given: Sequence[Tensor]) -> list[Tensor]:
    return translate(list_segment(model), body, lambda n, dtype: _encoded(body, given[n], dtype))


def inference(link: ProgramLink) -> Body:
    """Return the statements that take a program's arguments through one inference.

    Inputs are converted before the launch and outputs after the end, so the chip waits for neither.
    """
    binary, body = link.chip.program.binary, Body()
    slots = {port.slot: x for port, x in zip(binary.inputs, arguments(binary.inputs, "in"))}
    turns = [turn for _, turn in link.chip.schedule(1, link.pace).turns]
    ready: dict[int, Tensor] = {}
    for turn in turns:
        if isinstance(step := link.step(turn).instruction, isa.Write) and step.slot in slots:
            ready[turn] = _encoded(body, slots[step.slot], step.dst.dtype, step.scale, step.zero)
    inputs = dict(slots)
    _call_driver(body, "launch", link.address)
    for turn in turns:
        _call_driver(body, "wait", link.address, turn)
        match step := link.step(turn).instruction:
            case isa.Write(dst, slot, scale, zero):
                if slots[slot] is inputs.get(slot):
                    x = ready[turn]
                else:
                    x = _encoded(body, slots[slot], dst.dtype, scale, zero)
                address = bus.tensor_address(step, link.base)
                _call_driver(body, "write", address, x.pointer, x.size_bytes, used=[x])
            case isa.Read(src, slot, scale, zero):
                x = slots[slot] = body.tensor(src.dtype, sizes_of(src), scale, zero)
                address = bus.tensor_address(step, link.base)
                _call_driver(body, "read", address, x.pointer, x.size_bytes, used=[x])
            case isa.Call(segment, taken, made):
                given = [slots[slot] for slot in taken]
                slots |= zip(made, _run_segment(body, binary.host_models[segment], given))
    _call_driver(body, "wait", link.address, bus.DONE)
    for port, output in zip(binary.outputs, arguments(binary.outputs, "out")):
        _copy(body, output, slots[port.slot])
    return body
