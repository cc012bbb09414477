"""Timing a program as the Verilog core runs it: by words, beats and turns at the memories' ports.

`jobs` counts what each start of an engine demands, `phrases` lists what each sequencer must read,
and `timeline` plays them against each other.
"""
