"""The instruction set as a real core takes it: fixed-width words, one instruction at a time.

`lowering` turns an instruction's views into a walk that address generators can follow, and
`encode` turns that into words. The Verilog core executes those words, and the timing pass counts
them.
"""
