"""TFLite models, read straight from the flatbuffer."""

from bitline.compiler.frontend.tflite.reader import read_tflite
from bitline.compiler.frontend.tflite.source import source_values

__all__ = ["read_tflite", "source_values"]
