"""Lowering of a Plan to instructions."""
