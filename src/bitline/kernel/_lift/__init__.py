"""Lifting: from what a kernel does to its tiles, to the graph's primitives on whole tensors.

`record` lists the kernel's operations. `values` runs them on names in place of numbers, which tells
how each element of an output comes about, whatever the tiles were. `lifter` then makes one node for
all the elements that come about in the same way.
"""
