"""Analog arrays: the errors of their cells, and their converters."""
