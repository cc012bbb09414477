"""A development board: a RISC-V host that runs the C export beside the core, reached over SPI."""
