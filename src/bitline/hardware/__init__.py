"""What the compiler and the virtual chip agree on: chips and their instruction set."""
