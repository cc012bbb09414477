"""Rewrites that keep a graph's values and simplify it."""
