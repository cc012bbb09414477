"""How hard the matrix units work: the levels in their cells, and the inputs that drive them."""
