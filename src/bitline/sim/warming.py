"""Compile the interpreter ahead of its use, in a process beside the one that needs it.

`python -m bitline.sim.warming` does so by using it on a program that does next to nothing.
"""

import numpy as np

from bitline._base.collector import collect_rarely
from bitline.hardware.chip.load import load_chip
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary
from bitline.sim.decode.events import unroll
from bitline.sim.decode.tables import decode
from bitline.sim.hazards import Sharing
from bitline.sim.values.arrays import read_panels
from bitline.sim.values.batch import Batch, Loaded, load_constants

_PROGRAM = """
QUEUE engine='host'
  READ src=shared.int8(base=0, shape=[1], strides=[1], at=[0], size=[]), slot=0
"""


def interpreter() -> None:
    program = decode(Binary(load_chip("npu-edge"), assemble(_PROGRAM), (), ()))
    steps, views = (np.zeros(len(x), bool) for x in (program.steps, program.tables.views))
    panels, constants = read_panels(program, {}), load_constants(program)
    loaded = Loaded(program, unroll(program), Sharing(steps, views, {}), {}, panels, constants)
    list(Batch(loaded, np.zeros((1, 1), np.int64)).run(np.zeros(1, np.int64)))


if __name__ == "__main__":
    collect_rarely()
    interpreter()
