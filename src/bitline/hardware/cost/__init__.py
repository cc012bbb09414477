"""The cycles and the energy of each unit's work. Nothing else computes with a chip's rates.

Each section of a chip gives its object as `cost`, as in `chip.vector.cost.cycles(elements)`. The
planners and the timing pass both use these. Sizes may be arrays, so that a search or a whole trace
is costed in one call.
"""
