"""The timing pass, which gives the instructions their cycles and their energy."""
