"""Calibration, and the lowering of a float graph to an integer one."""
