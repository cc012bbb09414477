"""A placer for the ECP5-85F that leaves room for wires.

nextpnr's placers pack logic tightly wherever that shortens nets, and its routers then find too few
wires there. They also scatter block RAMs and multipliers when nearly all their sites are taken.
"""
