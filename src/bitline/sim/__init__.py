"""The virtual chip. It receives a binary and nothing else."""
