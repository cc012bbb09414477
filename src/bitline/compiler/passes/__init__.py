"""Rewrites that keep a graph's values and simplify it."""

from bitline.compiler.passes.pipeline import simplify

__all__ = ["simplify"]
