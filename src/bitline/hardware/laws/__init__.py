"""Component laws, which give each energy, area and conversion time that a chip file leaves out.

They apply when a chip is loaded, in `derive.py`, so that a program holds plain numbers.
"""
