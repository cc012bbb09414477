"""Operators that sort, which no engine of a chip does. Each becomes a small ONNX model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from bitline._base.types import Shape
from bitline.compiler.frontend.tflite.model import flex_options
from bitline.compiler.frontend.tflite.registry import Call, reads
from bitline.compiler.graph.host import Host, HostOp, Result
from bitline.compiler.graph.nodes import Node

_OPSET, _IR_VERSION = 18, 8
_MOST_RESULTS = 1 << 20


class _Segment:
    """This is an ONNX graph under construction. Its values are names; all else is a constant."""

    def __init__(self, c: Call, inputs: Sequence[Node]) -> None:
        self.c, self.sources = c, inputs
        self.inputs = [f"input{index}" for index in range(len(inputs))]
        self.nodes: list[NodeProto] = []

    def many(self, count: int, op: str, *args: Any, **attributes: Any) -> list[str]:
        """Add an ONNX node with `count` outputs, and return their names."""
        names = [
            a
            if isinstance(a, str)
            else self("Constant", value=numpy_helper.from_array(np.array(a)))
            for a in args
        ]
        outputs = [f"{op}{len(self.nodes)}.{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs

    def __call__(self, op: str, *args: Any, **attributes: Any) -> str:
        return self.many(1, op, *args, **attributes)[0]

    def cast(self, x: str, dtype: str) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def column(self, x: str, index: int) -> str:
        return self("Gather", x, index, axis=1)

    def length(self, x: str) -> str:
        return self("Shape", x, end=1)

    def filled(self, x: str, rows: int) -> str:
        """Return `x` with rows of zeros added to make `rows`."""
        pads = self("Concat", [0], self("Sub", [rows], self.length(x)), axis=0)
        return self("Pad", x, pads, "", [0])

    def suppress(self, boxes: str, scores: str, most: int, overlap: Any, least: Any) -> str:
        """Return rows of (0, class, box), for boxes [boxes, 4] and scores [classes, boxes].

        A box stays if it scores above `least`, and overlaps no better one by more than `overlap`.
        """
        batched = (self("Unsqueeze", x, [0]) for x in (boxes, scores))
        limits = np.array([[np.clip(overlap, 0, 1)], [least]], np.float32)
        return self("NonMaxSuppression", *batched, [most], *limits)

    def results(self, reason: str, *outputs: tuple[str, Shape, str]) -> list[Node]:
        """Finish the segment, and return a node for each output: a value, its shape and
        its type.
        """

        def declared(name: str, shape: Shape, dtype: str) -> Any:
            kind: TensorProto.DataType = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, shape)

        inputs = [declared(n, x.shape, x.dtype) for n, x in zip(self.inputs, self.sources)]
        ports = [
            declared(self.cast(self("Reshape", y, np.array(shape, np.int64)), dtype), shape, dtype)
            for y, shape, dtype in outputs
        ]
        model = helper.make_model(
            helper.make_graph(self.nodes, self.c.op.kind, inputs, ports),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        name = self.c.b.name
        op = Host(model.SerializeToString(), (HostOp(name, self.c.op.kind, reason),))
        host = Node(f"{name}/host", op, tuple(self.sources), ())
        return [
            Node(f"{name}:{index}", Result(index), (host,), shape, dtype)
            for index, (_, shape, dtype) in enumerate(outputs)
        ]


def _count(value: Any, what: str, most: int = _MOST_RESULTS) -> int:
    if not 0 < int(value) <= most:
        raise ValueError(f"{what} is {value}, and must be from 1 to {most}")
    return int(value)


def _just_below(value: float) -> np.float32:
    return np.float32(np.nextafter(np.float32(value), np.float32(-np.inf)))


@reads("TOPK_V2", host=True)
def top_k(c: Call) -> list[Node]:
    k = _count(c.ints(1)[0], "k", c.x.shape[-1])
    segment = _Segment(c, [c.x])
    values, indices = segment.many(2, "TopK", segment.cast(segment.inputs[0], "float64"), [k])
    shape, index_type = (*c.x.shape[:-1], k), c.op.outputs[1].dtype
    return segment.results(
        "sorts its input", (values, shape, c.x.dtype), (indices, shape, index_type)
    )


@reads(
    "NON_MAX_SUPPRESSION_V4",
    "NON_MAX_SUPPRESSION_V5",
    agreement="",
    note="constant limits; no soft suppression",
    host=True,
)
def non_max_suppression(c: Call) -> list[Node]:
    with_scores = c.op.kind.endswith("V5")
    if with_scores and c.data(5).item():
        raise ValueError("soft suppression (a sigma above 0) is not supported")
    most = _count(c.ints(2)[0], "the most boxes")
    s = _Segment(c, c.inputs[:2])
    boxes, scores = s.inputs
    overlap = _just_below(c.data(3).item())  # here an overlap equal to the limit suppresses too
    kept = s.column(
        s.suppress(boxes, s("Unsqueeze", scores, [0]), most, overlap, c.data(4).item()), 2
    )
    outputs: list[tuple[str, Shape, str]] = [(s.filled(kept, most), (most,), "int32")]
    if with_scores:
        outputs.append((s.filled(s("Gather", scores, kept), most), (most,), "float32"))
    return s.results("sorts and compares boxes", *outputs, (s.length(kept), (), "int32"))


@reads("TFLite_Detection_PostProcess", host=True, note="fast and regular suppression")
def detection_post_process(c: Call) -> list[Node]:
    """Read an SSD's last step: decoding the boxes, and keeping the best that do not overlap."""
    options = {"detections_per_class": 100, "use_regular_nms": False, **flex_options(c.op.custom)}
    batch, anchors, columns = c.input(1).shape
    if batch != 1 or c.x.shape[:2] != (1, anchors) or c.input(2).shape != (anchors, 4):
        raise ValueError("it takes one image, with a box and an anchor for each row of scores")
    classes = _count(options["num_classes"], "num_classes", columns)
    most = _count(options["max_detections"], "max_detections")
    classes_per_box = _count(
        options["max_classes_per_detection"], "max_classes_per_detection", 1 << 10
    )
    s = _Segment(c, c.inputs[:3])
    boxes = _decoded(s, s("Squeeze", s.inputs[0], [0]), s.inputs[2], options)
    scores = s("Slice", s("Squeeze", s.inputs[1], [0]), [columns - classes], [columns], [1])
    limits = (options["nms_iou_threshold"], _just_below(options["nms_score_threshold"]))
    if options["use_regular_nms"]:
        per_class = _count(options["detections_per_class"], "detections_per_class")
        survivors = s.suppress(boxes, s("Transpose", scores), per_class, *limits)
        survivors = s("Gather", survivors, [2, 1], axis=1)
        count = s("Min", s.length(survivors), [most])
        best, order = s.many(2, "TopK", s("GatherND", scores, survivors), count)
        rows, labels = (s.column(s("Gather", survivors, order), index) for index in (0, 1))
    else:
        k = min(classes_per_box, classes)
        tops, choices = s.many(2, "TopK", scores, [k])
        kept = s.column(s.suppress(boxes, s("Unsqueeze", s.column(tops, 0), [0]), most, *limits), 2)
        best, labels = (s("Reshape", s("Gather", x, kept), [-1]) for x in (tops, choices))
        rows = s("Reshape", s("Tile", s("Unsqueeze", kept, [1]), [1, k]), [-1])
        count = s.length(kept)
    slots = most * classes_per_box
    return s.results(
        "sorts and compares boxes",
        (s.filled(s("Gather", boxes, rows), slots), (1, slots, 4), "float32"),
        (s.filled(labels, slots), (1, slots), "float32"),
        (s.filled(best, slots), (1, slots), "float32"),
        (count, (1,), "float32"),
    )


def _decoded(s: _Segment, codes: str, anchors: str, options: Mapping[str, Any]) -> str:
    """Return boxes' corners from their offsets to anchors. Both are a centre and a size,
    y first.
    """

    def pair(x: str, start: int) -> str:
        return s("Slice", x, [start], [start + 2], [1])

    def offsets(start: int, *axes: str) -> str:
        return s(
            "Div", pair(codes, start), np.array([options[f"{a}_scale"] for a in axes], np.float32)
        )

    sizes = pair(anchors, 2)
    centres = s("Add", s("Mul", offsets(0, "y", "x"), sizes), pair(anchors, 0))
    halves = s("Mul", s("Mul", s("Exp", offsets(2, "h", "w")), sizes), np.float32(0.5))
    return s("Concat", s("Sub", centres, halves), s("Add", centres, halves), axis=1)
