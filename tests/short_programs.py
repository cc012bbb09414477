"""Programs of a few lines of assembly, with their buffers and samples."""

from math import prod

import numpy as np

import bitline
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.container import pack

SAMPLES = 5
SPACING_BYTES = 1024  # between the buffers of a program


class Tensor:
    """A dense buffer in a core's memory, which prints as a view of all of it."""

    def __init__(self, number, dtype, *shape, scope="shared"):
        self.base, self.dtype, self.shape, self.scope = number * SPACING_BYTES, dtype, shape, scope

    def view(self, at, size, more=""):
        item_bytes = np.dtype(self.dtype).itemsize
        strides = [item_bytes * prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        buffer = f"base={self.base}, shape={list(self.shape)}, strides={strides}"
        return f"{self.scope}.{self.dtype}({buffer}, at=[{at}], size=[{size}]{more})"

    def __str__(self):
        dims = ", ".join(f"d{axis}" for axis in range(len(self.shape)))
        return self.view(dims, ", ".join(map(str, self.shape)))


def run(engine, lines, inputs, output):
    """Write the inputs, run the lines on one engine, and read the output.

    `inputs` maps each Tensor to its samples. The last instruction signals the host, in the last
    round of the loop if there is one.
    """
    writes = [
        f"WRITE dst={tensor}, slot={slot}, waits=[c2 >= 0], signals=[c0({slot + 1})]"
        for slot, tensor in enumerate(inputs)
    ]
    body = [
        line if line.startswith(("LOOP", "END")) else f"{line}, waits=[c0 >= {len(inputs)}]"
        for line in lines
    ]
    if body[-1] == "END":
        body[-2] += ", signals=[c1(1, last=[i0])]"
    else:
        body[-1] += ", signals=[c1(1)]"
    text = [
        f"COUNTER c0, period={len(inputs)}",
        "COUNTER c1, period=1",
        "COUNTER c2, period=1",
        "QUEUE engine='host'",
        *writes,
        f"READ src={output}, slot={len(inputs)}, waits=[c1 >= 1], signals=[c2(1)]",
        f"QUEUE engine='{engine}'",
        *body,
    ]
    given = tuple(Port(f"x{n}", tensor.shape, tensor.dtype, n) for n, tensor in enumerate(inputs))
    wanted = (Port("y", output.shape, output.dtype, len(inputs)),)
    binary = Binary(bitline.load_chip("npu-edge"), assemble("\n".join(text)), given, wanted)
    data = {port.name: samples for port, samples in zip(given, inputs.values())}
    return bitline.Program(pack(binary, [])).run(data)["y"]


def integers(tensor, low, high):
    """Return random samples for a tensor, from `low` to `high` inclusive."""
    random = np.random.default_rng(tensor.base)
    return random.integers(low, high, (SAMPLES, *tensor.shape), tensor.dtype, endpoint=True)
