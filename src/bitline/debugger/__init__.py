"""`bitline debug`: one sample goes through the virtual chip, an instruction at a time."""
