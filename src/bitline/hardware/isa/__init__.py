"""The instruction set, its binary and text forms, and the .blp container."""
