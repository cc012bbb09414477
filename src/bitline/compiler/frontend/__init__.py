"""Readers that turn model files into float graphs."""
