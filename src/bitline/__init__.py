"""Bitline: a compiler and virtual chip for compute-in-memory and NPU hardware."""
