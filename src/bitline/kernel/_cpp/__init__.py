"""Kernels in C++. Each runs as a process of its own, whose calls drive the Python builder."""
