"""Work that the chip cannot do, kept as ONNX for the host to run."""

from dataclasses import dataclass, field

from bitline._base.stored import stored_as
from bitline.compiler.graph.op import Op


@stored_as("HostOp")
@dataclass(frozen=True)
class HostOp:
    """This records one operator of the source model that runs on the host, and why."""

    node: str
    op: str
    reason: str


@stored_as("Host")
@dataclass(frozen=True)
class Host(Op):
    """The host runs `model` once for each sample, on the node's inputs in order.

    The node itself has no value: a Result node stands for each output of the model.
    """

    arity = 1 << 30  # every input
    model: bytes = field(repr=False)
    ops: tuple[HostOp, ...]
    macs: int = 0  # of its convolutions and matrix products


@stored_as("Result")
@dataclass(frozen=True)
class Result(Op):
    """A result is one output of a Host node.

    A length that depends on the data is -1 in the node's shape. Only the model's outputs may have
    one, so whatever uses such a tensor belongs in the same Host node.
    """

    index: int
