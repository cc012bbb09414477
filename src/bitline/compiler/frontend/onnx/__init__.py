"""ONNX models, from opset 7 on."""

from bitline.compiler.frontend.onnx.reader import read_onnx
from bitline.compiler.frontend.onnx.source import source_values

__all__ = ["read_onnx", "source_values"]
