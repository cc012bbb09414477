"""Synthesis of the Verilog core: to the cells of a Liberty file, or to an FPGA's bitstream."""
