"""The first compile, whose mapping and precisions training keeps."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline._program import Program, execute
from bitline.compiler.analog.passes import pass_number
from bitline.compiler.driver.advice import with_advice
from bitline.compiler.driver.confine import Compiled
from bitline.compiler.driver.finishing import compile_and_measure, measured, with_request
from bitline.compiler.driver.network import Network, is_random
from bitline.compiler.driver.request import Request, prepare
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.learned import Trained
from bitline.compiler.graph.nodes import Graph, Node, QuantParams
from bitline.compiler.plan.switches import by_source_name
from bitline.compiler.quant import Quantized
from bitline.compiler.quant.bits import weighted_layers
from bitline.compiler.quant.learned import learned_from
from bitline.compiler.quant.weights import Weights
from bitline.compiler.tuning import WrongPlan
from bitline.errors import BitlineError
from bitline.hardware.isa.container import pack


@dataclass(frozen=True, eq=False)
class Layer:
    """This is a layer of weights in the float graph, with what the quantizer has made of it."""

    node: Node
    stored: Weights | None  # None if it is computed in floats
    input_grid: QuantParams | None
    worths: dict[str, float]  # of each product of bytes by its name, as a share of the highest
    offsets: Array | None = None  # that a fit of few bits has added to the bias

    @property
    def shares(self) -> Array:
        """Return each input channel's step as a share of the largest, or a lone 1."""
        scales = np.array(self.input_grid.scale if self.input_grid else 1.0)
        return np.asarray(scales / scales.max()).reshape(-1)

    @property
    def is_wide(self) -> bool:
        return self.stored is not None and len(self.stored.bytes) > 1

    @property
    def bits(self) -> int:
        return self.stored.bytes[0][0].bits if self.stored else 8


@dataclass(frozen=True, eq=False)
class Start:
    request: Request
    calib: Any
    network: Network
    program: Program

    @property
    def quantized(self) -> Quantized:
        return self.network.quantized

    @property
    def graph(self) -> Graph:
        """Return the float graph as it was quantized. With `--stream`, it takes whole windows."""
        return self.quantized.ladder.graph

    @cached_property
    def layers(self) -> list[Layer]:
        passes = defaultdict[Node | None, list[Node]](list)
        for node in self.quantized.graph.nodes:
            if isinstance(node.op, Contract):
                passes[by_source_name(self.graph.by_name, node.name)].append(node)
        return [self._layer(x, passes[x]) for x in weighted_layers(self.graph)]

    def _layer(self, node: Node, passes: list[Node]) -> Layer:
        stored = self.quantized.ladder.stored(passes[0].inputs[1]) if passes else None
        if stored is None:
            return Layer(node, None, None, {})
        # The quantizer numbers the passes from the highest bytes down, and the last has no number.
        passes = sorted(passes, key=lambda x: (pass_number(x) is None, pass_number(x) or 0))
        inputs, weights = (list(dict.fromkeys(x.inputs[side] for x in passes)) for side in (0, 1))
        lower = {x.name: inputs.index(x.inputs[0]) + weights.index(x.inputs[1]) for x in passes}
        whole = inputs[0] if len(inputs) == 1 else inputs[0].inputs[0]
        worths = {name: 256.0**-count for name, count in lower.items()}
        fitting = self.quantized.ladder.fitted(self.quantized.steps)
        offsets = fitting.offsets.get(node) if node in fitting.weights else None
        return Layer(node, stored, whole.grid, worths, offsets)

    def untrained(self) -> Trained:
        """Return the model as it is, with the widths of the first compile."""
        first = self.quantized
        learned = learned_from(first.ladder, first.steps, first.graph, {})
        return Trained(self.graph, replace(learned, weight_bits={}))  # its weights are not rounded

    def compile(self, trained: Trained) -> Program:
        """Compile a trained model with the first Plan.

        That fails where the layers now have other constants, such as a bias that was all zeros.
        """
        bits = self.request.weight_bits
        request = replace(
            self.request, weight_bits=replace(bits, everywhere=bits.most, by_layer=())
        )
        options = replace(request.options, plan=self.program._debug.plan)
        planned = replace(request, options=options, max_error=inf)
        try:
            return Program(pack(*compile_and_measure(trained, self.calib, planned, execute)))
        except WrongPlan:
            request = replace(request, options=replace(options, plan=None))
            return Program(pack(*compile_and_measure(trained, self.calib, request, execute)))


def first_compile(model: Any, calib: Any, request: Request) -> Start:
    if calib is None or is_random(calib):
        raise BitlineError(
            "training takes its first ranges from samples of real inputs: give calib"
        )
    networks = []

    def compile_model(asked: Request) -> Compiled:
        networks.append(network := prepare(model, calib, asked))
        return with_request(measured(network, asked, execute), asked)

    program = Program(pack(*with_advice(compile_model, request)))
    assert isinstance(networks[0], Network)
    start = Start(request, calib, networks[0], program)
    if not start.layers:
        raise BitlineError("the model has no convolution or dense layer, and so nothing to train")
    return start
