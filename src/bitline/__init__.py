"""Bitline: a compiler and virtual chip for compute-in-memory and NPU hardware."""

from bitline._program import Program, compile, load
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.chip.load import load_chip

__all__ = ["BitlineError", "BitlineWarning", "Program", "compile", "load", "load_chip"]
