"""CIM macros: a cell library, array assembly, verification and characterization."""
