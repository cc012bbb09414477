"""Host segments: the parts of a model that the chip cannot run, as ONNX in ONNX Runtime."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineError, Fault


@lru_cache(maxsize=256)
def _session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Higher levels fuse integer kernels that saturate on processors without VNNI.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def check_segment(model: bytes, input_count: int) -> int:
    """Return how many outputs a segment has, if it can be run on that many inputs."""
    try:
        session = _session(model)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise BitlineError(f"ONNX Runtime failed on the host: {error}") from None
    if (needed := len(session.get_inputs())) > input_count:
        raise Fault(f"a segment on the host takes {needed} tensors, and is given {input_count}")
    return len(session.get_outputs())


def run_segment(model: bytes, inputs: Sequence[Array]) -> list[Array]:
    """Return a segment's outputs for one sample of its inputs, both in the segment's order."""
    try:
        session = _session(model)
        feed = {port.name: np.array(x, order="C") for port, x in zip(session.get_inputs(), inputs)}
        return list(session.run(None, feed))
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise BitlineError(f"ONNX Runtime failed on the host: {error}") from None


def stack_samples(samples: Sequence[Array]) -> Array:
    """Stack samples on a leading axis, in an array of objects if their shapes differ."""
    if len({sample.shape for sample in samples}) == 1:
        return np.stack(samples)
    ragged = np.empty(len(samples), object)
    for index, sample in enumerate(samples):
        ragged[index] = sample
    return ragged
