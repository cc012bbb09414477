"""A real core: Verilog made from a chip file, which runs the same programs as the virtual chip.

`core` describes the hardware, and shares no arithmetic with `sim`, so each tests the other.
"""
