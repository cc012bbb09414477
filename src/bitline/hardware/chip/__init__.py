"""Chip descriptions, presets and cost formulas."""
